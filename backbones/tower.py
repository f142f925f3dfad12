"""The frozen vision tower, which turns an image's pixels into visual tokens.

Shapes: n visual tokens of one image, d the language model's width.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from backbones.family import Family
from backbones.token_cache import TokenCache
from corpus.images import Grid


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
        self.cache: TokenCache | None = None

    def open_cache(self, preprocessing: str) -> TokenCache:
        """From here on, keep the tokens of images that come with a digest. The weights must be whole, not sharded."""
        self.cache = TokenCache(self.parameters(), f"{self.encoder.config.to_json_string()} {preprocessing}")
        return self.cache

    def forward(self, images: Sequence[Pixels | Encoded]) -> tuple[Tensor, Sequence[Tensor]]:
        """The images' visual tokens end to end, (tokens, d).

        With them comes Qwen3-VL's deepstack: more features of that shape, added after each of the first layers.
        """
        weight = next(self.parameters())  # for its device and dtype
        each = [image.tokens.to(weight) for image in self.encoded(images)]
        visual, *deepstack = torch.cat(each or [weight.new_zeros(0, self.width)]).split(self.width, dim=1)
        return visual, deepstack

    def encoded(self, images: Sequence[Pixels | Encoded]) -> list[Encoded]:
        images = [self.through_cache(image) for image in images]
        new = iter(self.encode([image for image in images if isinstance(image, Pixels)]))
        return [Encoded(next(new), image.grid) if isinstance(image, Pixels) else image for image in images]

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
