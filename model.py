"""Qwen2.5-VL, or another backbone of backbones/families.py, with latent steps (§3.1).

    image tokens, question, <latent>,  z_1 ... z_T,  </latent>, answer
    '----------- prompt -----------'   '- steps -'   '---- reply ----'

A latent step is never decoded into a word: the last hidden state is fed back as the next input embedding. z_1 is the
state at <latent>, and reading z_t gives z_{t+1}. Gradients flow through the whole chain. With T = 0 this is the
stock model, which is all that the two baselines need. v stands for the image's visual tokens, as in Eq. 1.

Shapes: B examples, L prompt positions, T latent steps, A reply positions, n visual tokens, d the model's width,
N answer tokens in the whole batch, V words.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from backbones.backbone import Backbone
from backbones.decoder import Decoder, Past
from backbones.prompt import Batch
from regformer import Facts, ReGFormer


class Feedback(nn.Module):
    """The latent steps. Training, answering and the exported model all take them here, and nowhere else.

    To change the rule, edit this class. Any weights that you give it are trained, saved and exported with the rest.
    """

    def __init__(self, d: int) -> None:
        super().__init__()

    def forward(self, h: Tensor) -> Tensor:
        """From a last hidden state to the next input, both (B, 1, d). Embedding feedback leaves it as it is."""
        return h

    def steps(self, h: Tensor, read: Callable[[Tensor], Tensor], T: int) -> list[Tensor]:
        """z_1 to z_T, from the state h at <latent>. `read` gives the model one more input, and returns its state."""
        z = [self(h)]
        for _ in range(T - 1):
            z.append(self(read(z[-1])))
        return z


class LatentLoop(nn.Module):
    """Prompt, steps, reply: T + 1 passes through the decoder. Each reads only new positions, and adds them to `past`.

    This is a module of its own so that ZeRO-3 can gather the decoder's weights once for all the passes.
    """

    def __init__(self, decoder: Decoder, d: int) -> None:
        super().__init__()
        self.decoder, self.feedback = decoder, Feedback(d)

    def forward(self, prompt: Tensor, reply: Tensor, past: Past, T: int) -> tuple[Tensor, Tensor, Tensor]:
        """Returns z (B, T, d), v (B, n, d), and the states (B, 1 + A, d) from just before the reply to its end."""
        h, v = self.decoder.read_prompt(prompt, past)  # h (B, 1, d) is the state at <latent>
        z, states = self.with_steps(h, reply, past, T) if T else self.without_steps(h, reply, past)
        return z, v, states

    def with_steps(self, h: Tensor, reply: Tensor, past: Past, T: int) -> tuple[Tensor, Tensor]:
        z = self.feedback.steps(h, lambda step: self.decoder(step, past), T)
        states = self.decoder(torch.cat([z[-1], reply], dim=1), past)  # z_T shares its pass with the reply
        return torch.cat(z, dim=1), states

    def without_steps(self, h: Tensor, reply: Tensor, past: Past) -> tuple[Tensor, Tensor]:
        """The baselines: z is empty, and the reply, if there is one yet, follows the prompt."""
        states = torch.cat([h, self.decoder(reply, past)], dim=1) if reply.shape[1] else h
        return h[:, :0], states


class Output(NamedTuple):
    logits: Tensor  # (N, V), one row for each answer token
    z: Tensor  # (B, T, d)
    facts: Facts | None  # None without ReGFormer


class Generation(NamedTuple):
    tokens: list[list[int]]  # each example's answer, without its end-of-turn token
    z: Tensor  # (B, T, d)
    v: Tensor  # (B, n, d); with z, all that ReGFormer needs to show where the steps looked


class ReGuLaR(nn.Module):
    def __init__(self, backbone: Backbone, latent_steps: int, regformer: ReGFormer | None = None) -> None:
        super().__init__()
        self.backbone, self.T = backbone, latent_steps
        self.tower = backbone.tower  # Qwen's vision encoder and projector, frozen
        self.embed = backbone.embed  # its language model: the word embeddings,
        self.loop = LatentLoop(backbone.decoder, backbone.width)  # the decoder layers,
        self.lm_head = backbone.lm_head  # and the map from a state to logits
        self.regformer = regformer

    def forward(self, batch: Batch, T: int | None = None) -> Output:
        """The training pass: the true reply is fed in, and each state predicts the token after it."""
        prompt, reply, past = self.inputs(batch, batch.reply[:, :-1])
        z, v, states = self.loop(prompt, reply, past, self.T if T is None else T)
        logits = self.lm_head(states[batch.is_answer])  # answer positions only: at all of them, logits take gigabytes
        facts = self.regformer(z, v, batch.is_visual) if self.regformer else None
        return Output(logits, z, facts)

    @torch.no_grad()
    def generate(self, batch: Batch, max_new_tokens: int) -> Generation:
        """Inference: the batch's reply holds only </latent>, and the model goes on from there, with no ReGFormer."""
        prompt, marker, past = self.inputs(batch, batch.reply)
        z, v, states = self.loop(prompt, marker, past, self.T)
        return Generation(self.backbone.decode_greedily(states, past, batch.end_of_turn, max_new_tokens), z, v)

    def inputs(self, batch: Batch, reply: Tensor) -> tuple[Tensor, Tensor, Past]:
        """The prompt (B, L, d) and the reply (B, A, d) as embeddings, and a past in which nothing has been read yet."""
        visual, deepstack = self.tower(batch.images)  # the visual tokens of all examples; only Qwen3-VL has deepstack
        words, reply = self.backbone.embed_words(batch.prompt, reply)
        prompt = words.masked_scatter(batch.is_image[..., None], visual)  # visual tokens replace their placeholders
        return prompt, reply, Past(batch, deepstack)
