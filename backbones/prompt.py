"""From images and questions to the tensors that the model takes, and from a reply back to text.

Training and asking share this one path. It needs no weights, so data can be measured before the model loads, and
prepared in worker processes.

Shapes: B examples, L prompt positions, A reply positions, n visual tokens.
"""

import hashlib
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import PIL
import torch
from PIL import Image
from tokenizers import Tokenizer
from torch import Tensor

from backbones.families import family_of, load_config, load_processor
from backbones.token_cache import TokenCache
from backbones.tower import Encoded, Pixels
from common.console import UserError, blaming
from corpus.examples import Example
from corpus.images import Grid, ImageFile, Size, open_image

MAX_TOKENS = 32_768  # an example's, with its images; four times the paper's largest image
SLOT = "\x00"  # marks where the user's text goes in the chat template

# What ends the prompt and what starts the reply. They are plain text, found by position: no token is added.
MARKERS = {"regular": ("<latent>", "</latent>"), "sft": ("", ""), "text": ("<think>", "")}
END_OF_RATIONALE = "</think>"


class Tokens(NamedTuple):
    prompt: list[int]
    positions: np.ndarray  # (3, len(prompt)): time, row and column
    reply: list[int]  # the closing marker; in training, then the answer and the end of the turn
    grids: Sequence[Grid]  # of each image

    @property
    def visual_tokens(self) -> int:
        return sum(map(math.prod, self.grids))


@dataclass
class Batch:
    """All padding is on the right."""

    prompt: Tensor  # (B, L) token ids
    positions: Tensor  # (3, B, L)
    is_prompt: Tensor  # (B, L) False on padding
    is_image: Tensor  # (B, L) where the visual tokens go
    images: Sequence[Pixels | Encoded]  # every example's, in order
    is_visual: Tensor  # (B, n) False on padding
    reply: Tensor  # (B, A) token ids
    is_answer: Tensor  # (B, A) False on the closing marker and on padding
    end_of_turn: int  # the token that ends an answer
    mode: str  # whose markers it has
    readings: list | None = None  # see Backbone.to_read_once

    def to(self, device: torch.device | str, non_blocking: bool = False) -> "Batch":
        """The images stay where they are, and the tower moves each when it needs it."""
        tensors = {name: x for name, x in vars(self).items() if isinstance(x, Tensor)}
        moved: dict[str, Any] = {name: x.to(device, non_blocking=non_blocking) for name, x in tensors.items()}
        return replace(self, **moved)


class Prompter:
    """A backbone's tokenizer, chat template and image processor, with the markers of one way of training."""

    def __init__(
        self,
        name: str,
        mode: str,
        min_visual_tokens: int,
        max_visual_tokens: int,
        total_visual_tokens: int = 0,
        base: str = "",
    ) -> None:
        """From the processor in the folder `name`. An adapter's folder has no config.json, so its base gives that."""
        config = load_config(base or name)
        self.mode, self.family = mode, family_of(config.model_type)
        self.max_tokens = min(MAX_TOKENS, config.text_config.max_position_embeddings)
        self.image_token: int = config.image_token_id
        self.processor = load_processor(name, config)
        self.min_visual_tokens, self.max_visual_tokens = min_visual_tokens, max_visual_tokens
        self.family.set_up(self.processor, min_visual_tokens, max_visual_tokens)
        self.total_visual_tokens = total_visual_tokens  # of an example in training; 0 means no limit
        self.cache: TokenCache | None = None  # see Backbone.cache_images

        self.control: dict[str, int] = self.processor.tokenizer.get_added_vocab()  # such as <|im_end|>
        self.plain = without_control_tokens(self.processor.tokenizer.backend_tokenizer)
        self.opening, self.closing = (self.words(marker) for marker in MARKERS[mode])
        self.templates: dict[int, list[str]] = {}  # by the number of images
        self.answer_form, self.end_of_turn = self.read_template(name)

    @property
    def has_latent_markers(self) -> bool:
        return self.mode == "regular"

    # From an example to a batch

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
        positions = self.family.positions(len(prompt), images)

        reply = list(self.closing)
        if rationale is not None:
            reply += self.words(rationale) + self.words(END_OF_RATIONALE)
        if answer is not None:
            reply += [*self.words(self.answer_form.replace(SLOT, answer)), self.end_of_turn]
        return Tokens(prompt, positions, reply, grids)

    def tokenize(self, example: Example, T: int, where: str = "") -> Tokens:
        """An example to train on. The text baseline's reply begins with its targets, written out."""
        grids = self.grids([file.size for file in example.files], self.total_visual_tokens)
        rationale = example.rationale() if self.mode == "text" else None
        tokens = self.encode(example.question, grids, example.answer, rationale)
        self.check_length(tokens, T, where or f"example {example.id!r}")
        return tokens

    def make_batch(self, rows: Sequence[Tokens], files: Sequence[Sequence[ImageFile]]) -> Batch:
        """From each example's tokens and image files. An image that several share is decoded once."""
        shown = [pair for row, own in zip(rows, files, strict=True) for pair in zip(own, row.grids, strict=True)]
        images = {pair: self.image(*pair) for pair in dict.fromkeys(shown)}
        return self.join(rows, [images[pair] for pair in shown])

    def join(self, rows: Sequence[Tokens], images: Sequence[Pixels | Encoded]) -> Batch:
        prompt, is_prompt = pad([row.prompt for row in rows])
        reply, is_reply = pad([row.reply for row in rows])
        positions = torch.stack([pad([row.positions[axis] for row in rows])[0] for axis in range(3)])
        is_image = (prompt == self.image_token) & is_prompt
        counts = is_image.sum(-1)
        is_visual = torch.arange(max(1, int(counts.max()))) < counts[:, None]
        is_answer = is_reply & (torch.arange(reply.shape[1]) >= len(self.closing))
        return Batch(
            prompt, positions, is_prompt, is_image, images, is_visual, reply, is_answer, self.end_of_turn, self.mode
        )

    def check_length(self, tokens: Tokens, latent_steps: int, where: str) -> None:
        length = len(tokens.prompt) + latent_steps + len(tokens.reply)
        if length > self.max_tokens:
            count = f"over {2 * self.max_tokens:,}" if length > 2 * self.max_tokens else f"{length:,}"
            raise UserError(f"{where}: {count} tokens with its images; the limit is {self.max_tokens:,}")

    # Images

    def grid(self, size: Size, most: int | None = None) -> Grid:
        """The rows and columns of visual tokens for an image of this size, if need be with fewer than usual."""
        return self.family.grid(self.processor, size, self.min_visual_tokens, most or self.max_visual_tokens)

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
        images, grid = self.processor.image_processor, grid or self.grid(image.size)
        mean, std = (torch.tensor(x) * (1 / images.rescale_factor) for x in (images.image_mean, images.image_std))
        return Pixels(self.family.pixels(self.processor, image, grid), grid, mean[:, None, None], std[:, None, None])

    def image(self, file: ImageFile, grid: Grid) -> Pixels | Encoded:
        """An image file's tokens if the cache has them, and otherwise its pixels."""
        try:
            if self.cache and (tokens := self.cache.read(file.digest, grid)) is not None:
                return Encoded(tokens, grid)
            return self.pixels(open_image(Path(file.path)), grid)._replace(digest=file.digest)
        finally:
            file.check_unchanged()  # after decoding, so that no other photo's tokens can be kept under its digest

    def preprocessing(self) -> str:
        """Known by what it does to a fixed pattern, since a saved processor spells the same settings another way."""
        pattern = Image.fromarray(np.random.default_rng(0).integers(0, 256, (45, 70, 3), dtype=np.uint8))
        pixels = self.pixels(pattern, (2, 3)).normalized(torch.ones(1))
        return f"{hashlib.sha256(pixels.numpy().tobytes()).hexdigest()} {PIL.__version__}"

    # Text, and the chat template

    def words(self, text: str) -> list[int]:
        """A text that is far past the limit is not tokenized to its end, since `check_length` will refuse it."""
        size = 2 * self.max_tokens
        while len(ids := self.plain.encode(text[:size]).ids) <= 2 * self.max_tokens and size < len(text):
            size *= 2
        return ids

    def render(self, images: int, reply: list[dict[str, Any]]) -> str:
        asked = {"role": "user", "content": [*[{"type": "image"}] * images, {"type": "text", "text": SLOT}]}
        text = self.processor.apply_chat_template([asked, *reply], tokenize=False, add_generation_prompt=not reply)
        return self.family.mark_images(text)

    def split(self, template: str) -> list[str]:
        """Control tokens, and the stretches of text between them."""
        return [piece for piece in re.split(f"({'|'.join(map(re.escape, self.control))})", template) if piece]

    def read_template(self, name: str) -> tuple[str, int]:
        """How the template writes an answer, which stands as SLOT, and the token with which it ends the turn."""
        with blaming(f"{name}: its chat template cannot be used for a question about an image"):
            answered = self.render(0, [{"role": "assistant", "content": [{"type": "text", "text": SLOT}]}])
            answer_form, end_of_turn, *_ = self.split(answered.removeprefix(self.render(0, [])))
            asked = self.split(self.render(1, []))
        if answer_form.strip() != SLOT:
            raise UserError(f"{name}: its chat template puts more than the answer in a reply; use an Instruct model")
        if [self.control.get(piece) for piece in asked].count(self.image_token) != 1:
            raise UserError(f"{name}: its chat template has no place for an image; copy the original model's over it")
        return answer_form, self.control[end_of_turn]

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


def without_control_tokens(full: Tokenizer) -> Tokenizer:
    """The same tokenizer, but a question that spells a control token stays text."""
    plain = Tokenizer(full.model)
    plain.normalizer, plain.pre_tokenizer = full.normalizer, full.pre_tokenizer
    return plain


def pad(rows: Sequence[Sequence[int] | np.ndarray]) -> tuple[Tensor, Tensor]:
    """The rows with zeros after them, and where they are not padding."""
    lengths = np.array([len(row) for row in rows])
    is_real = np.arange(lengths.max()) < lengths[:, None]
    padded = np.zeros(is_real.shape, dtype=np.int64)
    padded[is_real] = np.concatenate(rows)
    return torch.from_numpy(padded), torch.from_numpy(is_real)
