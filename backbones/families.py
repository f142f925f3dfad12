"""The families of models that can be the backbone. A family's class holds all that is particular to it.

To add one, write its class and list it in FAMILIES; docs/method.md has an example.

Shapes: B examples, S positions, n visual tokens of one image, d the language model's width.
"""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from torchvision.transforms.v2.functional import pil_to_tensor, resize
from transformers import AttentionInterface, AutoConfig, AutoProcessor, PreTrainedConfig
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

from common.console import UserError, blaming
from data import Grid, Size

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


class Qwen3VL(Family):
    """An image keeps its shape, and gets more tokens the larger it is. The other Qwens differ from this in details."""

    name, model_type = "Qwen3-VL", "qwen3_vl"

    def take_apart(self, stock: Any) -> Parts:
        return Parts(stock.model.language_model, stock.model.visual, None)

    def token_side(self, processor: Any) -> int:
        """In pixels: 32, or 28 in Qwen2.5-VL."""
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
        tokens = torch.cat([output.pooler_output, *output.get("deepstack_features", ())], dim=1)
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


class Qwen25VL(Qwen3VL):
    """The paper's backbone. Its vision tower attends within windows."""

    name, model_type = "Qwen2.5-VL", "qwen2_5_vl"

    def take_apart(self, stock: Any) -> Parts:
        batch_windows(stock)
        return super().take_apart(stock)


class Qwen35(Qwen3VL):
    """Its template may open a passage of reasoning. decoder.py carries the past of its linear-attention layers."""

    name, model_type = "Qwen3.5", "qwen3_5"
    lora_targets = r"model\.language_model\.layers\..*_proj(_qkv|_z)?"

    def set_up(self, processor: Any, least: int, most: int) -> None:
        super().set_up(processor, least, most)
        no_thinking = "{%- set enable_thinking = false -%}"  # in the template, so that it is saved with the model
        processor.chat_template = no_thinking + (processor.chat_template or "").removeprefix(no_thinking)


class SmolVLM(Family):
    """Every image is stretched to one square, and gets the same number of tokens."""

    name, model_type = "SmolVLM", "idefics3"

    def take_apart(self, stock: Any) -> Parts:
        return Parts(stock.model.text_model, stock.model.vision_model, stock.model.connector)

    def set_up(self, processor: Any, least: int, most: int) -> None:
        processor.image_processor.do_image_splitting = False  # so that a box is one patch of tokens

    def grid(self, processor: Any, size: Size, least: int, most: int) -> Grid:
        side = math.isqrt(processor.image_seq_len)
        return side, side

    def pixels(self, processor: Any, image: Image.Image, grid: Grid) -> Tensor:
        return processor.image_processor([image], **AS_BYTES).pixel_values[0].byte()  # (1, colours, height, width)

    def encode(self, encoder: Any, projector: Any, pixels: Sequence[Tensor], grids: Sequence[Grid]) -> Sequence[Tensor]:
        return [projector(encoder(image).last_hidden_state)[0] for image in pixels]

    def mark_images(self, chat: str) -> str:
        return chat.replace("<image>", "<fake_token_around_image><global-img><image><fake_token_around_image>")


class SmolVLM2(SmolVLM):
    name, model_type = "SmolVLM2", "smolvlm"


FAMILIES = Qwen25VL(), Qwen3VL(), Qwen35(), SmolVLM(), SmolVLM2()


def family_of(model_type: str, name: str = "the model") -> Family:
    for family in FAMILIES:
        if family.model_type == model_type:
            return family
    raise UserError(f"{name}: a {model_type} model; the backbones are {', '.join(f.name for f in FAMILIES)}")


def load_config(name: str) -> Any:
    """A supported model's configuration, as that of a stock model. No code in its folder is ever run."""
    with blaming(f"{name}: its config.json cannot be read"):
        model_type = PreTrainedConfig.get_config_dict(name)[0].get("model_type")
        if model_type is None:
            raise UserError(f"{name}: holds no model (config.json is missing or names no model_type)")
        family_of(model_type, name)
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    vars(config).pop("auto_map", None)
    if "hidden_act" in getattr(config, "regular", {}):  # Backbone.save put a guard in its place
        config.text_config.hidden_act = config.regular["hidden_act"]
    return config


def load_processor(folder: str, config: Any) -> Any:
    """The tokenizer, the image processor and the chat template."""
    if not any((Path(folder) / name).exists() for name in ("tokenizer.json", "vocab.json", "tokenizer.model")):
        raise UserError(f"{folder}: holds no tokenizer; copy the original model's tokenizer files into it")
    with blaming(f"{folder}: its processor cannot be loaded; copy the original model's processor files into it"):
        processor = AutoProcessor.from_pretrained(folder, trust_remote_code=False)
        image_token = processor.tokenizer.convert_tokens_to_ids(str(processor.image_token))
    if image_token != config.image_token_id:
        raise UserError(f"{folder}: its tokenizer is another model's; its image token is not the one in config.json")
    processor.chat_template = processor.chat_template or processor.tokenizer.chat_template
    return processor


# Qwen2.5-VL's stock tower calls attention once for each window of 8 x 8 patches: thousands of calls a batch, each too
# small to keep a GPU busy. Here the W windows of one length share a call. P is the patches of all the images.


def batch_windows(qwen: Any) -> None:
    """Through two public hooks: transformers' for an attention function, and torch's for a module's arguments."""
    AttentionInterface.register("by_windows", attend)
    qwen.set_attn_implementation({"vision_config": "by_windows"})
    for block in qwen.model.visual.blocks:
        block.attn.register_forward_pre_hook(pass_windows_on, with_kwargs=True)


def pass_windows_on(_: nn.Module, args: tuple, options: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    """The stock layer is told of one large window, and hands the real boundaries on to `attend`."""
    boundaries = options.get("boundaries") or options["cu_seqlens"].tolist()  # a model may have been wrapped twice
    return args, options | {"cu_seqlens": torch.tensor([0, boundaries[-1]]), "boundaries": boundaries}


def attend(_: nn.Module, q: Tensor, k: Tensor, v: Tensor, boundaries: list[int], **options: Any) -> tuple[Tensor, None]:
    """Three times (1, heads, P, width) -> (1, P, heads, width)."""
    starts = defaultdict(list)
    for start, end in pairwise(boundaries):
        starts[end - start].append(start)
    output = torch.empty_like(q[0])
    for length, firsts in starts.items():
        patches = (torch.tensor(firsts)[:, None] + torch.arange(length)).to(q.device, non_blocking=True)  # (W, length)
        query, key, value = (x[0][:, patches].transpose(0, 1) for x in (q, k, v))  # (W, heads, length, width)
        output[:, patches] = F.scaled_dot_product_attention(query, key, value, scale=options["scaling"]).transpose(0, 1)
    return output.transpose(0, 1)[None], None
