"""The images that `mix --exclude` keeps out, from folders and from the tables and archives that benchmarks come in."""

import base64
import zipfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO
from itertools import islice
from pathlib import Path

import numpy as np

from common.errors import UserError
from common.images import open_image
from common.photos import stack, thumbnail
from common.progress import progress
from common.records import items, parquet, table

SUFFIXES = {".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".heic", ".heif", ".avif"}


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


def thumbnails_in(places: Sequence[Path]) -> np.ndarray:
    """Of every image in these files and under these folders. An unreadable one is an error: its copies would get in."""
    found: list[np.ndarray] = []
    with ThreadPoolExecutor(4) as pool, progress(None, "reading images to exclude") as bar:
        for place in places:
            before, paths = len(found), sorted(place.rglob("*")) if place.is_dir() else [place]
            for path in (path for path in paths if path.is_file() and not path.name.startswith("._")):
                try:
                    images = stored_images(path)
                    while chunk := list(islice(images, 8)):
                        found += pool.map(lambda source: thumbnail(open_image(source)), chunk)
                        bar.update(len(chunk))
                except (UserError, ValueError, zipfile.BadZipFile) as error:
                    raise UserError(str(error) if str(path) in str(error) else f"{path}: {error}") from None
            if len(found) == before:
                raise UserError(f"{place}: holds no image to exclude")
    return stack(found)
