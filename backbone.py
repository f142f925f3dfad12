"""All that knows the insides of Hugging Face's models: loading one, and calling its parts one by one.

Shapes: B examples, L prompt positions, S new positions, K positions so far, n visual tokens, d the model's width.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AutoModelForImageTextToText
from transformers.core_model_loading import revert_weight_conversion

from data import Batch
from errors import UserError
from prompt import Picture, is_qwen, load_config

KV = tuple[Tensor, Tensor]  # one pass's keys and values in one layer, each (B, heads, S, head width)


class Past:
    """What the decoder has read so far. Prompts are padded on the right, and the padding stays as a masked hole."""

    def __init__(self, batch: Batch, visual: Tensor, deepstack: Sequence[Tensor]) -> None:
        self.is_image, self.is_visual, self.deepstack = batch.is_image, batch.is_visual, deepstack
        self.visual = visual  # (tokens, d), every example's end to end
        self.is_real, self.padded = batch.is_prompt, not batch.is_prompt.all()  # (B, K)
        self.positions = batch.positions  # (3, B, K): time, row and column, all equal for text; 0 on padding
        self.chunks: dict[int, tuple[KV, ...]] = {}  # for each layer, what each pass added

    @property
    def v(self) -> Tensor:
        """The visual tokens (B, n, d), 0 on padding: the tower's, or their states after the decoder's visual_layer."""
        zeros = self.visual.new_zeros(*self.is_visual.shape, self.visual.shape[-1])
        return zeros.masked_scatter(self.is_visual[..., None], self.visual)


class LayerCache:
    """Stands in for Hugging Face's cache during one call of one layer.

    The stock cache is changed in place, so it cannot be checkpointed. Here the past goes in as an argument and the new
    keys and values come out as results. They are joined inside the checkpoint, so that no joined copy is kept for the
    backward pass and memory does not grow with the number of steps.
    """

    def __init__(self, chunks: tuple[KV, ...]) -> None:
        self.chunks = chunks

    def update(self, key: Tensor, value: Tensor, *_: Any, **__: Any) -> KV:
        self.new = self.joined = key, value
        if self.chunks:
            keys, values = zip(*self.chunks, self.new, strict=True)
            self.joined = torch.cat(keys, dim=2), torch.cat(values, dim=2)
        return self.joined


def call_layer(
    layer: nn.Module, h: Tensor, rotary: KV, mask: Tensor | None, chunks: tuple[KV, ...]
) -> tuple[Tensor, tuple[KV, ...]]:
    cache = LayerCache(chunks)
    h = layer(h, attention_mask=mask, position_embeddings=rotary, cache=cache)
    return h, (*chunks, cache.new) if torch.is_grad_enabled() else (cache.joined,)


class Decoder(nn.Module):
    """The stock decoder layers and final norm, with a past that gradients flow through."""

    def __init__(self, text_model: Any, three_axes: bool, checkpointing: bool, visual_layer: int) -> None:
        super().__init__()
        self.layers, self.norm, self.rotary = text_model.layers, text_model.norm, text_model.rotary_emb
        self.three_axes, self.checkpointing, self.visual_layer = three_axes, checkpointing, visual_layer

    def read_prompt(self, prompt: Tensor, past: Past) -> Tensor:
        """(B, L, d) -> (B, 1, d), the state at each row's last real token."""
        h = self.run_layers(prompt, past.positions, None, past)  # no mask means causal, and padding comes last
        return self.norm(h[torch.arange(len(h)), past.is_real.sum(-1) - 1, None])

    def forward(self, h: Tensor, past: Past) -> Tensor:
        """(B, S, d) -> (B, S, d): read S more positions after `past`, and add them to it."""
        B, S, K = len(h), h.shape[1], past.is_real.shape[1]
        positions = (past.positions.amax((0, 2))[:, None] + 1 + torch.arange(S, device=h.device)).expand(3, B, S)
        past.positions = torch.cat([past.positions, positions], dim=2)
        past.is_real = torch.cat([past.is_real, past.is_real.new_ones(B, S)], dim=1)
        mask = past.is_real[:, None, None, :] & past.is_real.new_ones(S, K + S).tril(K)  # (B, 1, S, K + S)
        needed = S > 1 or past.padded  # given a mask, attention copies the keys and values for every query head
        return self.norm(self.run_layers(h, positions, mask if needed else None, past))

    def run_layers(self, h: Tensor, positions: Tensor, mask: Tensor | None, past: Past) -> Tensor:
        rotary = self.rotary(h, positions if self.three_axes else positions[0])
        first_pass = not past.chunks  # the prompt's, which alone has images
        for i, layer in enumerate(self.layers):
            arguments = layer, h, rotary, mask, past.chunks.get(i, ())
            if self.checkpointing and torch.is_grad_enabled():
                h, past.chunks[i] = checkpoint(call_layer, *arguments, use_reentrant=False)
            else:
                h, past.chunks[i] = call_layer(*arguments)
            if first_pass and i < len(past.deepstack):
                h = h.index_put((past.is_image,), h[past.is_image] + past.deepstack[i])
            if first_pass and i + 1 == self.visual_layer:
                past.visual = h[past.is_image]
        return h


class Tower(nn.Module):
    """The frozen vision encoder and projector.

    It is called for every batch, even one without images. ZeRO-3 gathers its weights on that call, so all ranks stay
    in step whatever their examples hold.
    """

    def __init__(self, encoder: nn.Module, projector: nn.Module | None, width: int) -> None:
        super().__init__()
        self.width = width
        self.encoder, self.projector = encoder, projector  # Qwen's encoder has its projector inside
        self.requires_grad_(False)

    def forward(self, pictures: Sequence[Picture]) -> tuple[Tensor, Sequence[Tensor]]:
        """The pictures' visual tokens end to end, (tokens, d). One that occurs twice is encoded once.

        With them comes Qwen3-VL's deepstack: more features of that shape, added after each of the first layers.
        """
        raw = list(dict.fromkeys(picture for picture in pictures if not picture.encoded))
        tokens = dict(zip(raw, self.encode(raw), strict=True))
        like = next(self.parameters())
        each = [tokens.get(picture, picture.values).to(like) for picture in pictures]
        visual, *deepstack = torch.cat(each or [like.new_zeros(0, self.width)]).split(self.width, dim=1)
        return visual, deepstack

    @torch.no_grad()
    def encode(self, pictures: Sequence[Picture]) -> Sequence[Tensor]:
        like = next(self.parameters())
        if self.projector:
            return [self.projector(self.encoder(p.values.to(like)).last_hidden_state)[0] for p in pictures]
        if not pictures:
            return []
        patches = torch.tensor([(1, 2 * p.rows, 2 * p.columns) for p in pictures], device=like.device)  # 2 x 2 a token
        output = self.encoder(torch.cat([p.values for p in pictures]).to(like), grid_thw=patches)
        tokens = torch.cat([output.pooler_output, *output.get("deepstack_features", ())], dim=1)
        return tokens.split([p.rows * p.columns for p in pictures])

    def to_keep(self, pictures: dict[str, Picture]) -> dict[str, Picture]:
        """The same pictures with visual tokens in place of pixels, on the CPU."""
        tokens = zip(pictures.items(), self.encode(list(pictures.values())), strict=True)
        return {key: Picture(v.to("cpu", copy=True), *picture.grid, encoded=True) for (key, picture), v in tokens}


class Backbone:
    """A stock model taken apart. The parts share its weights, so saving `stock` saves what they learned."""

    def __init__(self, stock: Any, checkpointing: bool = False, visual_layer: int = 0) -> None:
        self.stock = stock
        self.adapter: Any = None  # with LoRA, peft's wrapper around `stock`
        inner, qwen = stock.model, is_qwen(stock.config)
        text_model = inner.language_model if qwen else inner.text_model
        self.width: int = text_model.config.hidden_size
        encoder, projector = (inner.visual, None) if qwen else (inner.vision_model, inner.connector)
        self.tower = Tower(encoder, projector, self.width)
        self.embed, self.lm_head = text_model.embed_tokens, stock.lm_head
        self.decoder = Decoder(text_model, three_axes=qwen, checkpointing=checkpointing, visual_layer=visual_layer)
        stop = stock.generation_config.eos_token_id
        self.stop_tokens = set(stop) if isinstance(stop, list) else {stop}

    @classmethod
    def load(cls, name: str, dtype: torch.dtype, checkpointing: bool = False, visual_layer: int = 0) -> "Backbone":
        # Decoder's boolean masks are sdpa's. Eager attention would add them to the scores, without an error.
        options = {"config": load_config(name), "attn_implementation": "sdpa", "output_loading_info": True}
        try:
            stock, report = AutoModelForImageTextToText.from_pretrained(name, dtype=dtype, **options)
        except SafetensorError as error:
            raise UserError(f"{name}: its weights are damaged ({error})") from None
        if report["missing_keys"]:  # transformers would go on with random ones
            raise UserError(f"{name}: weights are missing, such as {min(report['missing_keys'])}")
        return cls(stock, checkpointing, visual_layer)

    def add_lora(self, rank: int) -> None:
        """Freeze the model, and give every linear map in the decoder a trainable update of this rank."""
        from peft import LoraConfig, get_peft_model

        targets = r"model\.(language|text)_model\.layers\..*_proj"
        config = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=targets)
        self.adapter = get_peft_model(self.stock, config, autocast_adapter_dtype=False)

    def load_lora(self, folder: Path) -> None:
        from peft import PeftModel

        self.adapter = PeftModel.from_pretrained(self.stock, folder, is_trainable=True, autocast_adapter_dtype=False)

    def trained_parameters(self) -> dict[str, nn.Parameter]:
        """What `save` needs, by name: the adapter's parameters, or else all."""
        if self.adapter:
            return {name: p for name, p in self.adapter.named_parameters() if p.requires_grad}
        return dict(self.stock.named_parameters())

    def save(self, folder: Path, weights: dict[str, Tensor]) -> None:
        if self.adapter:
            self.adapter.save_pretrained(folder, state_dict=weights, save_embedding_layers=False)
            return
        # What save_pretrained does, which would import DeepSpeed. An empty twin knows the base checkpoint's key names;
        # a model that was loaded in shards does not.
        with torch.device("meta"):
            twin = AutoModelForImageTextToText.from_config(self.stock.config)
        twin.config.architectures = [type(twin).__name__]
        twin.config.save_pretrained(folder)
        self.stock.generation_config.save_pretrained(folder)
        save_file(revert_weight_conversion(twin, weights), folder / "model.safetensors", {"format": "pt"})
