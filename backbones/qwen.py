"""Qwen2.5-VL, the paper's backbone: how an image becomes visual tokens, and which positions they get."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from torchvision.transforms.v2.functional import pil_to_tensor, resize
from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import apply_rotary_pos_emb_vision
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

from backbones.family import AS_BYTES, Family, Parts
from corpus.images import Grid, Size


class Qwen25VL(Family):
    """An image keeps its shape, and gets more tokens the larger it is."""

    name, model_type = "Qwen2.5-VL", "qwen2_5_vl"

    def take_apart(self, stock: Any) -> Parts:
        for block in stock.model.visual.blocks:
            block.attn = WindowAttention(block.attn)
        return Parts(stock.model.language_model, stock.model.visual, None)

    def token_side(self, processor: Any) -> int:
        """In pixels: 28, or 32 in the later Qwens."""
        return processor.image_processor.patch_size * processor.image_processor.merge_size

    def set_up(self, processor: Any, least: int, most: int) -> None:
        size, area = processor.image_processor.size, self.token_side(processor) ** 2
        size.shortest_edge, size.longest_edge = least * area, most * area  # despite their names, these are areas

    def grid(self, processor: Any, size: Size, least: int, most: int) -> Grid:
        side = self.token_side(processor)
        height, width = smart_resize(size[1], size[0], side, least * side**2, most * side**2)
        return height // side, width // side

    def pixels(self, processor: Any, image: Image.Image, grid: Grid) -> Tensor:
        images = processor.image_processor
        resized = resize(pil_to_tensor(image), [cells * self.token_side(processor) for cells in grid], images.resample)
        patches = images([resized], do_resize=False, **AS_BYTES).pixel_values
        # Qwen takes an image as a video of identical frames. One is kept here, and `encode` repeats it.
        frames = patches.unflatten(1, (3, images.temporal_patch_size, -1))
        return frames[:, :, :1].clone()  # (patches, colours, 1, a patch's pixels)

    def encode(self, encoder: Any, projector: Any, pixels: Sequence[Tensor], grids: Sequence[Grid]) -> Sequence[Tensor]:
        video = torch.cat(list(pixels)).expand(-1, -1, encoder.config.temporal_patch_size, -1).flatten(1)
        patches = [(1, 2 * rows, 2 * columns) for rows, columns in grids]  # a token is 2 x 2 patches
        output = encoder(video, grid_thw=torch.tensor(patches, device=video.device))
        tokens = torch.cat([output.pooler_output, *output.get("deepstack_features", ())], dim=1)  # see Qwen3VL
        return tokens.split([math.prod(grid) for grid in grids])

    def positions(self, length: int, images: Sequence[tuple[int, int, int]]) -> np.ndarray:
        """An image's tokens lie on a grid, and the text goes on from the largest position that they used."""
        positions = super().positions(length, images)
        for first, rows, columns in images:
            end = first + rows * columns
            positions[:, first:end] = positions[0, first] + np.indices((1, rows, columns)).reshape(3, -1)
            positions[:, end:] -= rows * columns - max(rows, columns)
        return positions

    def rotary_input(self, positions: Tensor) -> Tensor:
        return positions


class WindowAttention(nn.Module):
    """The tower's attention, over the stock weights. P is the patches of all the images.

    The stock module calls attention once for each window of 8 x 8 patches: thousands of calls a batch, each too small
    to keep a GPU busy. Here the W windows of one length share a call.
    """

    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.qkv, self.proj, self.num_heads = stock.qkv, stock.proj, stock.num_heads

    def forward(self, h: Tensor, cu_seqlens: Tensor, position_embeddings: tuple[Tensor, Tensor], **_: Any) -> Tensor:
        """(P, width) -> (P, width). The stock tower gives the windows' boundaries, and the rotary angles."""
        q, k, v = self.qkv(h).view(len(h), 3, self.num_heads, -1).unbind(1)  # each (P, heads, a head's width)
        q, k = apply_rotary_pos_emb_vision(q, k, *position_embeddings)
        read = v.new_empty(v.shape)
        for patches in windows(cu_seqlens):
            query, key, value = (x[patches].transpose(1, 2) for x in (q, k, v))  # (W, heads, length, a head's width)
            read[patches] = F.scaled_dot_product_attention(query, key, value).transpose(1, 2)
        return self.proj(read.flatten(1))


@lru_cache(maxsize=2)  # every block is given one of the same two tensors: the windows' boundaries, or the images'
def windows(boundaries: Tensor) -> list[Tensor]:
    """For each length of window, the indices of their patches, (W, length)."""
    starts = defaultdict(list)
    for start, end in pairwise(boundaries.tolist()):
        starts[end - start].append(start)
    indices = (torch.tensor(firsts)[:, None] + torch.arange(length) for length, firsts in starts.items())
    return [patches.to(boundaries.device) for patches in indices]
