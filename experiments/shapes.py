"""The sizes of the models and prompts that bench.py times."""

from typing import NamedTuple

QUESTION, MARKER, ANSWER = 50, 3, 4  # tokens; the rest of a prompt is visual


class Shape(NamedTuple):
    width: int
    mlp: int
    layers: int
    heads: int
    key_value_heads: int
    words: int
    regformer_width: int  # as in the preset that trains this backbone
    tied: bool = False


SHAPES = {
    "256M": Shape(576, 1536, 30, 9, 3, 49_280, 256),
    "3B": Shape(2048, 11_008, 36, 16, 2, 151_936, 1024, tied=True),
    "7B": Shape(3584, 18_944, 28, 28, 4, 152_064, 1024),
    "tiny": Shape(112, 592, 28, 7, 1, 4752, 32),  # the 7B with every width divided by 32
}
