"""Opening an image file as a viewer shows it."""

from io import BytesIO
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageCms, ImageOps

from common.errors import UserError
from common.files import digest, stamp

MAX_PIXELS = 80_000_000
MAX_ASPECT = 200  # Qwen's processor takes no thinner image
MAX_IMAGES = 16  # an example's


class ImageFile(NamedTuple):
    name: str
    width: int
    height: int
    digest: str
    stamp: str


def inspect_image(path: Path, name: str) -> ImageFile:
    return ImageFile(name, *open_image(path).size, digest(path), stamp(path))


def check_size(path: object, size: tuple[int, int]) -> None:
    width, height = size
    if width * height > MAX_PIXELS:
        raise UserError(f"{path}: {width} x {height} pixels; the limit is {MAX_PIXELS:,} in all")
    if max(size) > MAX_ASPECT * min(size):
        raise UserError(f"{path}: {width} x {height} pixels; a side may be {MAX_ASPECT} times the other at most")


def open_image(path: Path | BytesIO) -> Image.Image:
    """8-bit RGB, turned upright, with white behind whatever is transparent."""
    try:
        with Image.open(path) as stored:
            check_size(path, stored.size)
            image = ImageOps.exif_transpose(stored)
    except FileNotFoundError:
        raise UserError(f"{path}: no such image") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UserError(f"{path}: not a readable image ({error})") from None

    if image.mode.startswith("I"):  # 16-bit grey, which convert() would clip to white
        image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
    if image.mode == "CMYK" and image.info.get("icc_profile"):  # it says what colour each ink is
        try:
            profile, screen = BytesIO(image.info["icc_profile"]), ImageCms.createProfile("sRGB")
            return ImageCms.buildTransform(profile, screen, "CMYK", "RGB").apply(image)
        except ImageCms.PyCMSError as error:
            raise UserError(f"{path}: its colour profile is damaged ({error})") from None
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
