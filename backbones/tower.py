"""The vision tower, which turns an image's pixels into visual tokens, and a cache of what it gave.

Shapes: n visual tokens of one image, d the language model's width.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from backbones.families import Family
from data import Grid


class Pixels(NamedTuple):
    """An image for the tower. It stays in bytes, which are quick to send, until it is on the GPU."""

    pixels: Tensor  # from 0 to 255; for Qwen, patch by patch
    grid: Grid  # its visual tokens run over this, row by row
    mean: Tensor  # what the processor would subtract from them,
    std: Tensor  # and divide them by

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

    def __init__(self, family: Family, encoder: nn.Module, projector: nn.Module | None, width: int) -> None:
        super().__init__()
        self.family, self.width = family, width
        self.encoder, self.projector = encoder, projector
        self.requires_grad_(False)

    def forward(self, images: Sequence[Pixels | Encoded]) -> tuple[Tensor, Sequence[Tensor]]:
        """The images' visual tokens end to end, (tokens, d).

        With them comes Qwen3-VL's deepstack: more features of that shape, added after each of the first layers.
        """
        weight = next(self.parameters())  # for its device and dtype
        new = iter(self.encode([image for image in images if isinstance(image, Pixels)]))
        each = [next(new) if isinstance(image, Pixels) else image.tokens.to(weight) for image in images]
        visual, *deepstack = torch.cat(each or [weight.new_zeros(0, self.width)]).split(self.width, dim=1)
        return visual, deepstack

    @torch.no_grad()
    def encode(self, images: Sequence[Pixels]) -> Sequence[Tensor]:
        weight = next(self.parameters())
        pixels, grids = [image.normalized(weight) for image in images], [image.grid for image in images]
        return self.family.encode(self.encoder, self.projector, pixels, grids) if images else []


class ImageCache:
    """Visual tokens by their image's digest, on the CPU, so that an image goes through the tower once."""

    def __init__(self) -> None:
        self.images: dict[str, Encoded] = {}

    def add(self, tower: Tower, images: Mapping[str, Pixels]) -> None:
        for (digest, image), tokens in zip(images.items(), tower.encode(list(images.values())), strict=True):
            self.images[digest] = Encoded(tokens.to("cpu", copy=True), image.grid)

    def shrink(self, most_bytes: float, keep: Collection[str]) -> None:
        """Forget the latest images first, since a second pass over the same questions starts with the earliest."""
        size = sum(image.tokens.nbytes for image in self.images.values())
        for digest in reversed([digest for digest in self.images if digest not in keep]):
            if size > most_bytes:
                size -= self.images.pop(digest).tokens.nbytes
