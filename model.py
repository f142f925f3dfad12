"""Qwen2.5-VL, or another backbone, with latent steps (§3.1): loading it, its training pass, answering and saving.

    image tokens, question, <latent>,  z_1 ... z_T,  </latent>, answer
    '----------- prompt -----------'   '- steps -'   '---- reply ----'

A latent step is never decoded into a word: the last hidden state is fed back as the next input embedding. z_1 is the
state at <latent>, and reading z_t gives z_{t+1}. Gradients flow through the whole chain. With T = 0 this is the
stock model, which is all that the two baselines need. v stands for the image's visual tokens, as in Eq. 1.

Shapes: B examples, L prompt positions, T latent steps, A reply positions, n visual tokens, d the model's width,
N answer tokens in the whole batch, V words.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import variants
from backbones.backbone import Backbone
from backbones.checks import check_parts, check_pass
from backbones.decoder import Decoder, Past
from backbones.prompt import Batch
from backbones.weights import load_stock
from regformer import Facts, ReGFormer
from saving.pretrained import Pretrained, find_pretrained, load_trained
from saving.run import Run
from saving.write import save_model


def plain_loop(language_model: Callable[[Tensor], Tensor], prompt: Tensor, T: int) -> Tensor:
    """The method in three lines. The language model maps embeddings to last hidden states, both (B, any length, d).

    Each step reads everything again, so this is slow. LatentLoop gives the same z and the same gradients.
    """
    x = prompt
    for _ in range(T):
        x = torch.cat([x, language_model(x)[:, -1:]], dim=1)
    return x  # (B, L + T, d): the prompt, and then z_1 to z_T


class Feedback(nn.Module):
    """The rule of a latent step: h -> z_t -> the next input. In embedding feedback, all three are the same vector.

    To change the rule, edit this class. Any weights that you give it are trained, saved and exported with the rest.
    """

    def __init__(self, d: int) -> None:
        super().__init__()

    def forward(self, h: Tensor) -> Tensor:
        """From a last hidden state to z_t, both (B, 1, d). z_t goes two ways: to ReGFormer, and to `as_input`."""
        return h

    def as_input(self, z: Tensor) -> Tensor:
        """From z_t to the embedding that the model reads next. Every vector that is fed back passes through here."""
        return z


class LatentLoop(nn.Module):
    """The fast loop. Each pass through the decoder reads only new positions, and adds their keys and values to `past`.

    Training, asking and eval.py all go through it. It is a module of its own so that ZeRO-3 can gather the decoder's
    weights once for all T + 1 passes.
    """

    def __init__(self, decoder: Decoder, feedback: Feedback | None) -> None:
        super().__init__()
        self.decoder = decoder
        if feedback:  # a baseline takes no steps
            self.feedback = feedback

    def forward(self, prompt: Tensor, reply: Tensor, past: Past, T: int) -> tuple[Tensor, Tensor, Tensor]:
        """Returns z (B, T, d), v (B, n, d), and the states (B, 1 + A, d) from just before the reply to its end."""
        h, v = self.decoder.read_prompt(prompt, past)  # h (B, 1, d) is the state at <latent>
        z = []
        for t in range(1, T + 1):
            z.append(self.feedback(h))
            x = self.feedback.as_input(z[-1])
            if t == T:  # the reply is known already, so it can share the last pass
                x = torch.cat([x, reply], dim=1)
            h = self.decoder(x, past)

        if T == 0:  # z is empty, and the reply follows the prompt
            return h[:, :0], v, torch.cat([h, self.decoder(reply, past)], dim=1)
        return torch.cat(z, dim=1), v, h


class Output(NamedTuple):
    logits: Tensor  # (N, V), one row for each answer token
    z: Tensor  # (B, T, d)
    facts: Facts | None  # None without ReGFormer


class Generation(NamedTuple):
    tokens: list[list[int]]  # each example's answer, without its end-of-turn token
    z: Tensor  # (B, T, d)
    v: Tensor  # (B, n, d); with z, all that ReGFormer needs to show where the steps looked


class ReGuLaR(nn.Module):
    """Make one with `from_pretrained`."""

    def __init__(
        self, backbone: Backbone, latent_steps: int, regformer: ReGFormer | None = None, relations: Sequence[str] = ()
    ) -> None:
        super().__init__()
        check_parts(backbone, latent_steps, regformer, relations)
        self.backbone, self.T = backbone, latent_steps
        self.prompter = backbone.prompter  # from images and text to tokens, with the markers <latent> and </latent>
        self.relations = list(relations)  # the names of ReGFormer's labels
        feedback = Feedback(backbone.width) if self.prompter.has_latent_markers else None

        self.tower = backbone.tower.requires_grad_(False)  # the vision encoder and projector, frozen (Appendix A.1)
        self.embed = backbone.embed  # the language model: its word embeddings,
        self.loop = LatentLoop(backbone.decoder, feedback)  # its decoder layers,
        self.lm_head = backbone.lm_head  # and its map from a state to logits
        self.regformer = regformer

    @classmethod
    def from_pretrained(
        cls, name: str | Path | Pretrained, relations: Sequence[str] = (), regformer: bool = True, **settings: Any
    ) -> "ReGuLaR":
        """A model to train, from a stock model such as "Qwen/Qwen2.5-VL-7B-Instruct", an earlier run, or "starter".

        `relations` are those that ReGFormer has to tell apart. The settings are config.py's, such as latent_steps=4 or
        lora=8. An earlier run hands down its own relations and settings. The model is on the CPU, and in float32
        unless `dtype` says otherwise, since a plain optimiser would lose its small updates in bfloat16.
        """
        pretrained = find_pretrained(name, settings)
        config, relations = pretrained.config, pretrained.relations_with(relations)

        qwen = load_stock(pretrained.base, getattr(torch, config.dtype))
        backbone = Backbone(qwen, pretrained.prompter, config.checkpointing, config.visual_layer)
        if config.lora:
            backbone.add_lora(config.lora, pretrained.lora_options)

        head = None
        if regformer and config.mode == "regular":
            head_class = variants.OTHER_HEADS.get(config.head, ReGFormer)
            head = head_class(backbone.width, len(relations), config.regformer_width).to(qwen.dtype)

        model = cls(backbone, config.latent_steps, head, relations)
        load_trained(model, pretrained)  # what an earlier run has learned
        return model.train()

    def forward(self, batch: Batch, T: int | None = None) -> Output:
        """The training pass: the true reply is fed in, and each state predicts the token after it."""
        T = self.T if T is None else T
        check_pass(self, batch, T)
        prompt, reply, past = self.inputs(batch, batch.reply[:, :-1])
        z, v, states = self.loop(prompt, reply, past, T)
        logits = self.lm_head(states[batch.is_answer])  # answer positions only: at all of them, logits take gigabytes
        facts = self.regformer(z, v, batch.is_visual) if self.regformer else None
        return Output(logits, z, facts)

    @torch.no_grad()
    def generate(self, batch: Batch, max_new_tokens: int, T: int | None = None) -> Generation:
        """Inference: the model reads the reply only as far as </latent>, and goes on from there with no ReGFormer."""
        T = self.T if T is None else T
        check_pass(self, batch, T)
        prompt, marker, past = self.inputs(batch, batch.reply[:, : len(self.prompter.closing)])
        z, v, states = self.loop(prompt, marker, past, T)
        return Generation(self.backbone.decode_greedily(states, past, batch.end_of_turn, max_new_tokens), z, v)

    def inputs(self, batch: Batch, reply: Tensor) -> tuple[Tensor, Tensor, Past]:
        """The prompt (B, L, d) and the reply (B, A, d) as embeddings, and a past in which nothing has been read yet."""
        visual, deepstack = self.tower(batch.images)  # the visual tokens of all examples; only Qwen3-VL has deepstack
        words, reply = self.backbone.embed_words(batch.prompt, reply)
        prompt = words.masked_scatter(batch.is_image[..., None], visual.to(words))  # in place of their placeholders
        return prompt, reply, Past(batch, deepstack)

    def save_pretrained(self, folder: str | Path, run: Run | None = None) -> None:
        """Write a folder that `from_pretrained`, infer.py and eval.py open. Under ZeRO-3, every rank must call this.

        train.py gives the record of its run. Without one the folder must be new, and it does not know which photos the
        model was trained on.
        """
        save_model(self, Path(folder), run)
