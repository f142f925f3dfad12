"""Images and a question to the backbone's tokens, and a reply back to text: one path for training and for asking.

It needs no weights, so data can be measured before the model loads and prepared in worker processes.
"""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from tokenizers import Tokenizer
from torchvision.transforms.v2.functional import pil_to_tensor, resize
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

from backbones.families import is_qwen, load_config, load_processor
from backbones.tower import Pixels
from common.errors import UserError, blaming
from data import Grid, Size

MAX_TOKENS = 32_768  # an example's, with its images; four times the paper's largest image
SLOT = "\x00"  # marks where the user's text goes in the chat template

# What ends the prompt and what starts the reply. They are plain text, found by position: no token is added.
MARKERS = {"regular": ("<latent>", "</latent>"), "sft": ("", ""), "text": ("<think>", "")}
END_OF_RATIONALE = "</think>"


class Tokens(NamedTuple):
    prompt: list[int]
    positions: np.ndarray  # (3, len(prompt)): time, row and column
    reply: list[int]  # the closing marker; in training, then the answer and the end of the turn


class Prompter:
    def __init__(self, name: str, mode: str, min_visual_tokens: int, max_visual_tokens: int, base: str = "") -> None:
        """From the processor in the folder `name`. An adapter's folder has no config.json, so its base gives that."""
        config = load_config(base or name)
        self.mode, self.qwen = mode, is_qwen(config)
        self.max_tokens = min(MAX_TOKENS, config.text_config.max_position_embeddings)
        self.image_token: int = config.image_token_id
        self.processor = load_processor(name, config)
        images = self.processor.image_processor
        self.min_visual_tokens, self.max_visual_tokens = min_visual_tokens, max_visual_tokens
        if self.qwen:
            self.token_side: int = images.patch_size * images.merge_size  # pixels: 28, or 32 in Qwen3-VL
            images.size.shortest_edge = min_visual_tokens * self.token_side**2  # despite their names, these are areas
            images.size.longest_edge = max_visual_tokens * self.token_side**2
        else:
            images.do_image_splitting = False  # one grid an image, so that a box is one patch of tokens

        # The same tokenizer without its control tokens: a question that spells one stays text.
        full = self.processor.tokenizer.backend_tokenizer
        self.plain = Tokenizer(full.model)
        self.plain.normalizer, self.plain.pre_tokenizer = full.normalizer, full.pre_tokenizer
        self.control: dict[str, int] = self.processor.tokenizer.get_added_vocab()
        self.templates: dict[int, list[str]] = {}

        self.opening, self.closing = (self.words(marker) for marker in MARKERS[mode])
        with blaming(f"{name}: its chat template cannot be used for a question about an image"):
            answered = self.render(0, [{"role": "assistant", "content": [{"type": "text", "text": SLOT}]}])
            self.answer_form, end_of_turn, *_ = self.split(answered.removeprefix(self.render(0, [])))
            asked = self.split(self.render(1, []))
        if self.answer_form.strip() != SLOT:
            raise UserError(f"{name}: its chat template puts more than the answer in a reply; use an Instruct model")
        if [self.control.get(piece) for piece in asked].count(self.image_token) != 1:
            raise UserError(f"{name}: its chat template has no place for an image; copy the original model's over it")
        self.end_of_turn = self.control[end_of_turn]

    def words(self, text: str) -> list[int]:
        return self.plain.encode(text).ids

    def render(self, images: int, reply: list[dict[str, Any]]) -> str:
        asked = {"role": "user", "content": [*[{"type": "image"}] * images, {"type": "text", "text": SLOT}]}
        text = self.processor.apply_chat_template([asked, *reply], tokenize=False, add_generation_prompt=not reply)
        if self.qwen:
            return text
        edge = "<fake_token_around_image>"  # SmolVLM's processor, not its template, puts these around an image
        return text.replace("<image>", f"{edge}<global-img><image>{edge}")

    def split(self, template: str) -> list[str]:
        """Control tokens, and the stretches of text between them."""
        return [piece for piece in re.split(f"({'|'.join(map(re.escape, self.control))})", template) if piece]

    def grid(self, size: Size, most: int | None = None) -> Grid:
        """The rows and columns of visual tokens for an image of this size, if need be with fewer than usual."""
        if not self.qwen:
            side = round(self.processor.image_seq_len**0.5)
            return side, side
        areas = (tokens * self.token_side**2 for tokens in (self.min_visual_tokens, most or self.max_visual_tokens))
        height, width = smart_resize(size[1], size[0], self.token_side, *areas)
        return height // self.token_side, width // self.token_side

    def grids(self, sizes: Sequence[Size], total: int = 0) -> list[Grid]:
        """For an example's images. To keep to a total of visual tokens, the largest are shrunk to an equal size."""
        grids = [self.grid(size) for size in sizes]
        counts = sorted(map(math.prod, grids))
        if not total or sum(counts) <= total:
            return grids
        # The smallest images keep their size, and the others share what is left. Try each number of kept ones.
        most = max((total - sum(counts[:kept])) // (len(counts) - kept) for kept in range(len(counts)))
        most = max(most, self.min_visual_tokens)
        return [
            self.grid(size, most) if math.prod(grid) > most else grid for size, grid in zip(sizes, grids, strict=True)
        ]

    def pixels(self, image: Image.Image, grid: Grid | None = None) -> Pixels:
        images, (rows, columns) = self.processor.image_processor, grid or self.grid(image.size)
        as_bytes = {"do_rescale": False, "do_normalize": False, "return_tensors": "pt"}
        mean, std = (torch.tensor(x) * (1 / images.rescale_factor) for x in (images.image_mean, images.image_std))
        if not self.qwen:
            pixels = images([image], **as_bytes).pixel_values[0]  # (1, 3, height, width)
            return Pixels(pixels.byte(), (rows, columns), mean[:, None, None], std[:, None, None])
        resized = resize(pil_to_tensor(image), [rows * self.token_side, columns * self.token_side], images.resample)
        patches = images([resized], do_resize=False, **as_bytes).pixel_values
        # Qwen takes an image as a video of identical frames. One is kept, and subtracting the mean repeats it.
        frames = images.temporal_patch_size
        pixels = patches.unflatten(1, (3, frames, -1))[:, :, :1].clone()  # (patches, colours, 1, a patch's pixels)
        return Pixels(pixels, (rows, columns), mean[:, None, None].repeat(1, frames, 1), std[:, None, None])

    def encode(
        self, question: str, grids: Sequence[Grid], answer: str | None = None, rationale: str | None = None
    ) -> Tokens:
        """The chat template around some images and a question, the markers, and what to train on, if anything."""
        if len(grids) not in self.templates:
            self.templates[len(grids)] = self.split(self.render(len(grids), []))
        prompt: list[int] = []
        images: list[tuple[int, int, int]] = []  # each one's first token, rows and columns
        for piece in self.templates[len(grids)]:
            if self.control.get(piece) == self.image_token:
                rows, columns = grids[len(images)]
                images.append((len(prompt), rows, columns))
                prompt += [self.image_token] * (rows * columns)
            elif piece in self.control:
                prompt.append(self.control[piece])
            else:
                prompt += self.words(piece.replace(SLOT, question))
        prompt += self.opening
        positions = self.positions(len(prompt), images)

        reply = list(self.closing)
        if rationale is not None:
            reply += self.words(rationale) + self.words(END_OF_RATIONALE)
        if answer is not None:
            reply += [*self.words(self.answer_form.replace(SLOT, answer)), self.end_of_turn]
        return Tokens(prompt, positions, reply)

    def positions(self, length: int, images: Sequence[tuple[int, int, int]]) -> np.ndarray:
        """(3, length). Qwen places an image's tokens on a grid, and goes on from the largest position that it used."""
        positions = np.tile(np.arange(length), (3, 1))
        if self.qwen:
            for first, rows, columns in images:
                end = first + rows * columns
                positions[:, first:end] = positions[0, first] + np.indices((1, rows, columns)).reshape(3, -1)
                positions[:, end:] -= rows * columns - max(rows, columns)
        return positions

    def check_length(self, tokens: Tokens, latent_steps: int, where: str) -> None:
        length = len(tokens.prompt) + latent_steps + len(tokens.reply)
        if length > self.max_tokens:
            raise UserError(f"{where}: {length:,} tokens with its images; the limit is {self.max_tokens:,}")

    def text(self, tokens: list[int]) -> str:
        """A generated reply as it stands. In text mode it starts at the marker that the prompt ended with."""
        text = self.processor.tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return MARKERS["text"][0] + text if self.mode == "text" else text

    def decode(self, tokens: list[int]) -> tuple[str, str | None]:
        """A generated reply's answer and, in text mode, the rationale before it."""
        if self.mode != "text":
            return self.text(tokens).strip(), None
        rationale, _, answer = self.text(tokens).removeprefix(MARKERS["text"][0]).partition(END_OF_RATIONALE)
        return answer.strip(), rationale.strip()

    def save(self, folder: Path) -> None:
        self.processor.save_pretrained(folder)
