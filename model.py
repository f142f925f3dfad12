"""Qwen2.5-VL with latent steps (§3.1). The other backbones of backbones/families.py fit in its place.

    image tokens, question, <latent>,  z_1 ... z_T,  </latent>, answer
    '----------- prompt -----------'   '- steps -'   '---- reply ----'

A latent step is never decoded into a word: the last hidden state is fed back as the next input embedding. z_1 is the
state at <latent>, and reading z_t gives z_{t+1}. Gradients flow through the whole chain. With T = 0 this is the
stock model, which is all that the two baselines need.

Shapes: B examples, L prompt positions, T latent steps, A reply positions, n visual tokens, d the model's width,
N answer tokens in the whole batch, V words.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from backbones.backbone import Backbone
from backbones.batch import Batch
from backbones.decoder import Decoder, Past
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
    """Prompt, steps, reply: T + 1 passes through the decoder, each over new positions only.

    This is a module of its own so that ZeRO-3 can gather the decoder's weights once for all the passes.
    """

    def __init__(self, decoder: Decoder, d: int) -> None:
        super().__init__()
        self.decoder, self.feedback = decoder, Feedback(d)

    def forward(self, prompt: Tensor, reply: Tensor, past: Past, T: int) -> tuple[Tensor, Tensor]:
        """Returns z (B, T, d), and the states (B, 1 + A, d) from just before the reply to its end."""
        h = self.decoder.read_prompt(prompt, past)  # (B, 1, d), the state at the prompt's last token
        return self.after_prompt(h, reply, past, T)

    def after_prompt(self, h: Tensor, reply: Tensor, past: Past, T: int) -> tuple[Tensor, Tensor]:
        if T > 0:
            z = self.feedback.steps(h, lambda step: self.decoder(step, past), T)
            states = self.decoder(torch.cat([z[-1], reply], dim=1), past)  # z_T shares its pass with the reply
            return torch.cat(z, dim=1), states
        return h[:, :0], torch.cat([h, self.decoder(reply, past)], dim=1) if reply.shape[1] else h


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
        z, states = self.loop(prompt, reply, past, self.T if T is None else T)
        logits = self.lm_head(states[batch.is_answer])  # answer positions only: at all of them, logits take gigabytes
        facts = self.regformer(z, past.v, batch.is_visual) if self.regformer else None  # v: the visual tokens (B, n, d)
        return Output(logits, z, facts)

    @torch.no_grad()
    def generate(self, batch: Batch, max_new_tokens: int) -> Generation:
        """Inference: the batch's reply holds only the closing marker, and the model goes on from there."""
        prompt, marker, past = self.inputs(batch, batch.reply)
        z, states = self.loop(prompt, marker, past, self.T)
        return Generation(self.decode_greedily(states, past, batch.end_of_turn, max_new_tokens), z, past.v)

    def decode_greedily(self, states: Tensor, past: Past, end_of_turn: int, max_new_tokens: int) -> list[list[int]]:
        answers: list[list[int]] = [[] for _ in states]
        unfinished, stop_tokens = set(range(len(answers))), {end_of_turn, *self.backbone.stop_tokens}
        for length in range(1, max_new_tokens + 1):
            token = self.lm_head(states[:, -1]).argmax(-1)  # (B,)
            chosen = token.tolist()
            unfinished = {row for row in unfinished if chosen[row] not in stop_tokens}
            for row in unfinished:
                answers[row].append(chosen[row])
            if not unfinished or length == max_new_tokens:
                break
            states = self.loop.decoder(self.embed(token[:, None]), past)
        return answers

    def inputs(self, batch: Batch, reply: Tensor) -> tuple[Tensor, Tensor, Past]:
        """The prompt (B, L, d) with its visual tokens in place, the reply (B, A, d), and a past that holds only v."""
        visual, deepstack = self.tower(batch.images)  # every example's, end to end; deepstack is Qwen3-VL's alone
        words = self.embed(torch.cat([batch.prompt, reply], dim=1))
        if torch.is_grad_enabled():
            words.requires_grad_()  # ZeRO-3 collects the loop's gradients when they reach its input, even a frozen one
        prompt, reply = words.split([batch.prompt.shape[1], reply.shape[1]], dim=1)
        return prompt.masked_scatter(batch.is_image[..., None], visual), reply, Past(batch, visual, deepstack)
