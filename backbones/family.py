"""What the rest of the code needs to know about a family of backbones. qwen.py has the paper's, families.py the others.

Shapes: B examples, S positions, n visual tokens of one image, d the language model's width.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from torch import Tensor, nn

from corpus.images import Grid, Size

AS_BYTES = {"do_rescale": False, "do_normalize": False, "return_tensors": "pt"}  # options of an image processor


class Parts(NamedTuple):
    text_model: Any  # it has embed_tokens, layers, norm and rotary_emb
    encoder: nn.Module
    projector: nn.Module | None  # None if it is inside the encoder


class Family(ABC):
    """The defaults suit a decoder like Llama's."""

    name: str
    model_type: str  # as config.json has it
    lora_targets = r"model\.(language|text)_model\.layers\..*_proj"

    @abstractmethod
    def take_apart(self, stock: Any) -> Parts:
        """The pieces of a loaded model."""

    @abstractmethod
    def set_up(self, processor: Any, least: int, most: int) -> None:
        """Make the processor give each image one grid of visual tokens, if it can between these numbers of them."""

    @abstractmethod
    def grid(self, processor: Any, size: Size, least: int, most: int) -> Grid:
        """The rows and columns of visual tokens for an image of this size."""

    @abstractmethod
    def pixels(self, processor: Any, image: Image.Image, grid: Grid) -> Tensor:
        """An image as the encoder takes it, but in bytes. Its colours are the third axis from the end."""

    @abstractmethod
    def encode(self, encoder: Any, projector: Any, pixels: Sequence[Tensor], grids: Sequence[Grid]) -> Sequence[Tensor]:
        """Each image's visual tokens (n, d), row by row, from its normalised pixels."""

    def mark_images(self, chat: str) -> str:
        """Add what the processor, and not the chat template, puts around an image."""
        return chat

    def positions(self, length: int, images: Sequence[tuple[int, int, int]]) -> np.ndarray:
        """A prompt's time, row and column (3, length), given each image's first token, rows and columns."""
        return np.tile(np.arange(length), (3, 1))

    def rotary_input(self, positions: Tensor) -> Tensor:
        """What the rotary embedding takes of the positions (3, B, S)."""
        return positions[0]
