"""The frozen vision tower, which turns an image's pixels into visual tokens, and keeps those for the next time.

Shapes: n visual tokens of one image, d the language model's width.
"""

import hashlib
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor, nn

from backbones.families import Family
from common.console import UserError
from common.files import cache_folder, code_digest, replacing
from data import Grid


class Pixels(NamedTuple):
    """An image for the tower. It stays in bytes, which are quick to send, until it is on the GPU."""

    pixels: Tensor  # from 0 to 255; for Qwen, patch by patch
    grid: Grid  # its visual tokens run over this, row by row
    mean: Tensor  # what the processor would subtract from them,
    std: Tensor  # and divide them by
    digest: str = ""  # of its file, if its tokens are to be kept in the cache

    def normalized(self, like: Tensor) -> Tensor:
        pixels, mean, std = (x.to(like.device) for x in (self.pixels, self.mean, self.std))
        return ((pixels - mean) / std).to(like.dtype)


class Encoded(NamedTuple):
    """An image that has been through the tower."""

    tokens: Tensor  # (n, d); in Qwen3-VL, with d more columns for each level of deepstack
    grid: Grid


class Tower(nn.Module):
    """The frozen vision encoder and projector.

    It is called for every batch, even one without images. ZeRO-3 gathers its weights on that call, and hangs unless
    every rank makes it.
    """

    def __init__(self, family: Family, encoder: Any, projector: nn.Module | None, width: int) -> None:
        super().__init__()
        self.family, self.width = family, width
        self.encoder, self.projector = encoder, projector
        self.requires_grad_(False)
        self.cache: TokenCache | None = None

    def open_cache(self, preprocessing: str) -> "TokenCache":
        """From here on, keep the tokens of images that come with a digest. The weights must be whole, not sharded."""
        self.cache = TokenCache(self.parameters(), f"{self.encoder.config.to_json_string()} {preprocessing}")
        return self.cache

    def forward(self, images: Sequence[Pixels | Encoded]) -> tuple[Tensor, Sequence[Tensor]]:
        """The images' visual tokens end to end, (tokens, d).

        With them comes Qwen3-VL's deepstack: more features of that shape, added after each of the first layers.
        """
        weight = next(self.parameters())  # for its device and dtype
        images = [self.through_cache(image) for image in images]
        new = iter(self.encode([image for image in images if isinstance(image, Pixels)]))
        each = [next(new) if isinstance(image, Pixels) else image.tokens.to(weight) for image in images]
        visual, *deepstack = torch.cat(each or [weight.new_zeros(0, self.width)]).split(self.width, dim=1)
        return visual, deepstack

    def through_cache(self, image: Pixels | Encoded) -> Pixels | Encoded:
        """An image for the cache is encoded alone, since its neighbours in a batch could change its rounding."""
        if not (self.cache and isinstance(image, Pixels) and image.digest):
            return image
        if (tokens := self.cache.read(image.digest, image.grid)) is None:
            (tokens,) = self.encode([image])
            self.cache.write(image.digest, image.grid, tokens)
        return Encoded(tokens, image.grid)

    @torch.no_grad()
    def encode(self, images: Sequence[Pixels]) -> Sequence[Tensor]:
        weight = next(self.parameters())
        pixels, grids = [image.normalized(weight) for image in images], [image.grid for image in images]
        return self.family.encode(self.encoder, self.projector, pixels, grids) if images else []


LIMIT, DEFAULT_GB = "REGULAR_CACHE_GB", 10  # the environment variable that sets the most that the folder holds
ENCODING_CODE = ("common/images.py", "backbones/families.py", "backbones/prompt.py", "backbones/tower.py")


def limit_in_bytes() -> float:
    with suppress(ValueError):
        if (gigabytes := float(os.environ.get(LIMIT) or DEFAULT_GB)) >= 0:
            return gigabytes * 1e9
    raise UserError(f"{LIMIT} is {os.environ[LIMIT]!r}; it must be a number of gigabytes, or 0 to keep nothing")


class TokenCache:
    """Visual tokens on disk, so that a photo is encoded once by all commands together.

    A file is named by a digest of all that decides its contents, and takes that name only once it is complete. So any
    number of commands may share the folder, and it may be deleted at any time: what is missing is encoded again.
    """

    def __init__(self, weights: Iterable[Tensor], settings: str) -> None:
        """For a tower with these weights. The settings are those of the tower and of the preprocessing."""
        digest = hashlib.sha256(f"{settings} {code_digest(*ENCODING_CODE)}".encode())
        for weight in weights:
            digest.update(weight.detach().cpu().flatten().view(torch.uint8).numpy().data)
        digest.update(f"{weight.dtype} {weight.device.type} {torch.__version__} {transformers.__version__}".encode())
        self.tower, self.folder, self.limit = digest.hexdigest()[:24], cache_folder() / "tokens", limit_in_bytes()
        self.room = 0.0  # the bytes that may still be written before the folder is measured again

    def path_of(self, digest: str, grid: Grid) -> Path:
        return self.folder / f"{self.tower}-{digest}-{grid[0]}x{grid[1]}.safetensors"

    def read(self, digest: str, grid: Grid) -> Tensor | None:
        with suppress(OSError, SafetensorError):
            tokens = load((path := self.path_of(digest, grid)).read_bytes())["tokens"]
            os.utime(path)  # to mark it as used
            return tokens
        return None

    def write(self, digest: str, grid: Grid, tokens: Tensor) -> None:
        """A full disk costs only time."""
        contents = save({"tokens": tokens.cpu().contiguous()})
        if len(contents) > self.limit / 10:
            return
        with suppress(OSError):
            self.folder.mkdir(parents=True, exist_ok=True)
            if len(contents) > self.room:
                self.make_room()
            self.room -= len(contents)
            with replacing(self.path_of(digest, grid), binary=True) as file:
                file.write(contents)

    def make_room(self) -> None:
        """Remove the files that were used longest ago, until two commands may each add a tenth of the limit."""
        files = []
        for path in self.folder.iterdir():
            with suppress(FileNotFoundError):  # another command has just removed it
                files.append((path.stat().st_mtime_ns, path.stat().st_size, path))
        size = sum(size for _, size, _ in files)
        for _, freed, path in sorted(files):
            if size > 0.8 * self.limit:
                path.unlink(missing_ok=True)
                size -= freed
        self.room = self.limit / 10
