"""Finding the same picture in other bytes: resized, stretched or compressed again. A crop is not found."""

import base64
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import Image

from common.errors import UserError
from common.images import open_image
from common.progress import progress
from common.records import items, parquet, table

SIDE, SAME = 16, 0.97  # of a grey thumbnail; the correlation from which two count as one picture
SUFFIXES = {".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"}


def signature(source: Path | BytesIO) -> np.ndarray:
    """A unit vector; the dot product of two is their correlation."""
    grey = np.asarray(open_image(source).convert("L").resize((SIDE, SIDE), Image.Resampling.BOX), np.float32).ravel()
    grey -= grey.mean()
    return grey / max(float(np.linalg.norm(grey)), 1e-6)


def stack(signatures: Iterable[np.ndarray]) -> np.ndarray:
    return np.array(list(signatures), np.float32).reshape(-1, SIDE * SIDE)


def copies(these: np.ndarray, those: np.ndarray) -> Iterator[tuple[int, int]]:
    for first in range(0, len(these), 512):
        for i, j in np.argwhere(these[first : first + 512] @ those.T >= SAME):
            yield first + i, j


def stored_images(path: Path) -> Iterator[Path | BytesIO]:
    """The file if it is an image; else those inside it, if it is one of the forms that benchmarks come in."""
    if path.suffix.lower() in SUFFIXES:
        yield path
    elif path.suffix == ".zip":
        with zipfile.ZipFile(path) as archive:
            names = (name for name in archive.namelist() if is_picture(Path(name)))
            yield from (BytesIO(archive.read(name)) for name in names)
    elif path.suffix in (".tsv", ".parquet"):
        for row in table(path) if path.suffix == ".tsv" else parquet(path):
            yield from (BytesIO(cell["bytes"]) for cell in row.values() if isinstance(cell, dict) and cell.get("bytes"))
            if isinstance(row.get("image"), str) and len(row["image"]) > 64:
                yield from (BytesIO(base64.b64decode(text)) for text in items(row, "image"))


def is_picture(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES and not path.name.startswith("._")


def signatures_in(places: Sequence[Path]) -> np.ndarray:
    """Of every image in these files and under these folders. An unreadable one is an error: its copies would get in."""
    found: list[np.ndarray] = []
    with ThreadPoolExecutor(4) as pool, progress(None, "reading images to exclude") as bar:
        for place in places:
            before, paths = len(found), sorted(place.rglob("*")) if place.is_dir() else [place]
            for path in (path for path in paths if path.is_file() and not path.name.startswith("._")):
                try:
                    images = stored_images(path)
                    while chunk := list(islice(images, 8)):
                        found += pool.map(signature, chunk)
                        bar.update(len(chunk))
                except (UserError, ValueError, zipfile.BadZipFile) as error:
                    raise UserError(str(error) if str(path) in str(error) else f"{path}: {error}") from None
            if len(found) == before:
                raise UserError(f"{place}: holds no image to exclude")
    return stack(found)
