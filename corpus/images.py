"""Opening an image file as a viewer shows it."""

import os
import re
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageCms
from pillow_heif import register_heif_opener

from common.console import UserError, blaming
from common.files import digest, stamp

MAX_PIXELS = 120_000_000  # room for a phone's 108 megapixels
MAX_ASPECT = 200  # Qwen's processor takes no thinner image
MAX_IMAGES = 16  # an example's
SIDE = 16  # of a thumbnail, in pixels
THREADS = 8  # that decode images; each may hold one of MAX_PIXELS
TURNS = {  # what each EXIF orientation asks of a viewer
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
QUARTER_TURNS = {TURNS[orientation] for orientation in (5, 6, 7, 8)}  # these exchange its width and its height


register_heif_opener()  # an iPhone's photos


Size = tuple[int, int]  # an image's width and height
Grid = tuple[int, int]  # the rows and columns of its visual tokens


class ImageFile(NamedTuple):
    """An image that has been checked."""

    path: str  # absolute
    width: int
    height: int
    digest: str
    stamp: str

    @property
    def size(self) -> Size:
        return self.width, self.height

    def check_unchanged(self) -> None:
        if not os.path.exists(self.path) or digest(Path(self.path)) != self.digest:
            raise UserError(f"{self.path}: the image changed or went missing after it was checked")


def check_size(path: object, size: tuple[int, int]) -> None:
    width, height = size
    if width * height > MAX_PIXELS:
        raise UserError(f"{path}: {width} x {height} pixels; the limit is {MAX_PIXELS:,} in all")
    if max(size) > MAX_ASPECT * min(size):
        raise UserError(f"{path}: {width} x {height} pixels; a side may be {MAX_ASPECT} times the other at most")


def turn_of(image: Image.Image) -> Image.Transpose | None:
    """Only this one tag is used: Pillow's exif_transpose also writes the others back, and fails on a mistyped one."""
    try:
        return TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except (SyntaxError, ValueError, TypeError, struct.error):  # a viewer shows the pixels behind broken EXIF
        return None


def to_eight_bits(image: Image.Image, path: object) -> Image.Image:
    """A grey image of 16 or 32 bits, which convert() would clip. Only 16-bit files say which value is white."""
    values = np.asarray(image)
    whites = {"F": (1, 255), "I": (255, 65_535)}.get(image.mode, (65_535,))
    white = next((white for white in whites if values.min() >= 0 and values.max() <= white), None)
    if white is None:
        raise UserError(f"{path}: its values run from {values.min():g} to {values.max():g}; save it with 8 or 16 bits")
    return Image.fromarray((values / white * 255).round().astype(np.uint8))


@contextmanager
def stored_image(path: Path | BytesIO) -> Iterator[Image.Image]:
    """The image before it is decoded or turned. Whatever goes wrong with it is reported under its path."""
    if isinstance(path, Path) and not os.path.exists(path):
        if address := re.search(r"\b(https?:/|s3:/|gs:/|data:image/).*", path.as_posix()):
            raise UserError(f"{address[0]:.100}: a URL; save the image as a file, and give that file's path")
        hint = "; write its path with / and not with \\" if "\\" in str(path) else ""
        raise UserError(f"{path!s:.500}: no such image{hint}")
    with blaming(f"{path}: not a readable image"):
        try:
            with Image.open(path) as stored:
                check_size(path, stored.size)
                yield stored
        except Image.DecompressionBombError:  # Pillow's own limit, which is a little higher
            raise UserError(f"{path}: too many pixels; the limit is {MAX_PIXELS:,} in all") from None


def open_image(path: Path | BytesIO) -> Image.Image:
    with stored_image(path) as stored:
        return as_shown(stored, path)


def as_shown(stored: Image.Image, path: object) -> Image.Image:
    """8-bit RGB, turned upright, with white behind whatever is transparent."""
    check_size(path, stored.size)
    stored.load()
    turn = turn_of(stored)
    shown = to_rgb(stored if turn is None else stored.transpose(turn), path)
    shown.info.clear()  # or its orientation tag would turn it a second time
    return shown


def to_rgb(image: Image.Image, path: object) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = to_eight_bits(image, path)
    if image.mode == "CMYK" and image.info.get("icc_profile"):  # it says what colour each ink is
        try:
            profile, screen = BytesIO(image.info["icc_profile"]), ImageCms.createProfile("sRGB")
            return ImageCms.buildTransform(profile, screen, "CMYK", "RGB").apply(image)
        except ImageCms.PyCMSError as error:
            raise UserError(f"{path}: its colour profile is damaged ({error})") from None
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def thumbnail(image: Image.Image) -> np.ndarray:
    return np.asarray(image.resize((SIDE, SIDE), Image.Resampling.BOX))


def stack(thumbnails: Iterable[np.ndarray]) -> np.ndarray:
    return np.array(list(thumbnails), np.uint8).reshape(-1, SIDE, SIDE, 3)


Inspected = tuple[ImageFile, np.ndarray]  # an image's description, and its thumbnail


def inspect_image(path: Path) -> Inspected:
    with stored_image(path) as stored:
        stamped, image = stamp(path), as_shown(stored, path)
    file = ImageFile(str(path.absolute()), *image.size, digest(path), stamped)
    if stamp(path) != stamped:
        raise UserError(f"{path}: the image changed while it was read")
    return file, thumbnail(image)


def inspect_images(paths: Sequence[Path], known: Mapping[str, Inspected] = {}) -> Iterator[Inspected | UserError]:
    """Several at a time, unless they are known and unchanged. For a bad image, gives what is wrong with it."""

    def inspect(path: Path) -> Inspected | UserError:
        if (earlier := known.get(str(path.absolute()))) and earlier[0].stamp == stamp(path):
            return earlier
        try:
            return inspect_image(path)
        except UserError as error:
            return UserError(str(error))  # without the traceback, which would keep the pixels alive

    with ThreadPoolExecutor(THREADS) as pool:
        yield from pool.map(inspect, paths)
