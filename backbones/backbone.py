"""A Hugging Face model, taken apart into the pieces that model.py calls, and its LoRA adapter."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from backbones.decoder import Decoder, Past
from backbones.families import family_of
from backbones.prompt import Batch, Prompter
from backbones.tower import Tower
from common.machine import gathered, whole_shape


class Backbone:
    """The pieces share the stock model's modules, so saving `stock` saves what they learned."""

    def __init__(self, stock: Any, prompter: Prompter, checkpointing: bool = False, visual_layer: int = 0) -> None:
        self.stock, self.prompter, self.family = stock, prompter, family_of(stock.config.model_type)
        self.folder = Path(stock.name_or_path).absolute()  # that it was loaded from
        self.identity: dict[str, str] = {}  # with LoRA, digests of what that folder held then
        self.shapes = {name: whole_shape(p) for name, p in stock.named_parameters(remove_duplicate=False)}
        self.adapter: Any = None  # with LoRA, peft's wrapper around `stock`
        fuse_norms(stock)
        text_model, encoder, projector = self.family.take_apart(stock)
        self.width: int = text_model.config.hidden_size
        # cuDNN's attention, torch's first choice on an H100, can give NaN gradients at some lengths (pytorch 196678).
        torch.backends.cuda.enable_cudnn_sdp(False)
        self.tower = Tower(self.family, encoder, projector, self.width)
        self.embed, self.lm_head = text_model.embed_tokens, stock.lm_head
        self.decoder = Decoder(text_model, self.family, checkpointing, visual_layer)
        stop = stock.generation_config.eos_token_id
        self.stop_tokens = set(stop) if isinstance(stop, list) else {stop}

    def cache_images(self, device: torch.device) -> None:
        """From here on, the tower keeps each image's tokens on disk, and the prompter looks there before it decodes."""
        with gathered(self.tower.to(device).parameters()):
            self.prompter.cache = self.tower.open_cache(self.prompter.preprocessing())

    def to_read_once(self, batch: Batch) -> Batch:
        """For a batch that is answered several times: its images are encoded now, and its prompts read only once."""
        return replace(batch, images=self.tower.encoded(batch.images), readings=[])

    def embed_words(self, prompt: Tensor, reply: Tensor) -> tuple[Tensor, ...]:
        """The embeddings of both. They share a call, so that ZeRO-3 gathers the table once."""
        words = self.embed(torch.cat([prompt, reply], dim=1))
        if torch.is_grad_enabled():
            words.requires_grad_()  # ZeRO-3 collects the loop's gradients when they reach its input, even a frozen one
        return words.split([prompt.shape[1], reply.shape[1]], dim=1)

    def decode_greedily(self, states: Tensor, past: Past, end_of_turn: int, max_new_tokens: int) -> list[list[int]]:
        """Each row's answer, going on from the last of its states, without the token that ends it."""
        answers: list[list[int]] = [[] for _ in states]
        unfinished, stop_tokens = set(range(len(answers))), {end_of_turn, *self.stop_tokens}
        for length in range(1, max_new_tokens + 1):
            token = self.lm_head(states[:, -1]).argmax(-1)
            chosen = token.tolist()
            unfinished = {row for row in unfinished if chosen[row] not in stop_tokens}
            for row in unfinished:
                answers[row].append(chosen[row])
            if not unfinished or length == max_new_tokens:
                break
            states = self.decoder(self.embed(token[:, None]), past)
        return answers

    def add_lora(self, rank: int, options: dict[str, Any] | None = None) -> None:
        """Freeze the model, and give every linear map in the decoder a trainable update. The options are peft's."""
        from peft import LoraConfig, get_peft_model

        ours = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank, "target_modules": self.family.lora_targets}
        config = LoraConfig.from_peft_type(**ours | (options or {}))
        self.adapter = get_peft_model(self.stock, config, autocast_adapter_dtype=False)

    @property
    def lora_rank(self) -> int:
        return self.adapter.active_peft_config.r if self.adapter else 0

    def lora_weights(self) -> dict[str, Tensor]:
        return {name: p for name, p in self.adapter.named_parameters() if ".lora_" in name} if self.adapter else {}

    def stock_weights(self) -> dict[str, Tensor]:
        """The pretrained model's weights as they are now, by the names that they had before LoRA wrapped them."""
        weights = self.stock.named_parameters(remove_duplicate=False)
        unwrapped = {name.replace(".base_layer.", "."): p for name, p in weights}
        return {name: p for name, p in unwrapped.items() if name in self.shapes}


def fuse_norms(stock: nn.Module) -> None:
    """Put torch's RMS norm, which is one kernel, in place of each stock one, which is eight. It takes the same weight.

    Qwen3.5's have no `variance_epsilon`, and stay: they scale by 1 + weight, a sum that bfloat16 would round.
    """
    norm: Any
    for name, norm in list(stock.named_modules()):
        if type(norm).__name__.endswith("RMSNorm") and hasattr(norm, "variance_epsilon"):
            fused = nn.RMSNorm(whole_shape(norm.weight), norm.variance_epsilon, device="meta")
            fused.weight = norm.weight
            stock.set_submodule(name, fused)
