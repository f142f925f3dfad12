"""What the latent steps keep for the backward pass."""

import gc

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from backbones.decoder import KEPT_COPIES
from corpus.examples import Example
from data import collate
from tests.fixtures import make_loader, make_model


def bytes_kept_by(job):
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        result = job()
    del result
    return sum(event.nbytes() for event in profile.kineto_results.events() if event.name() == "[memory]")


@pytest.mark.parametrize("backbone", ["qwen", "qwen3", "smol"])
def test_only_the_first_steps_keep_a_copy_of_the_prompts_keys_and_values(request, backbone):
    """Such copies would grow with the prompt's length times T."""
    model = make_model(request.getfixturevalue(backbone), T=4, checkpointing=True)

    def kept(words, T):
        examples = [Example(str(i), [], " now" * (words + i), "red blue", {}, []) for i in range(2)]
        batch, _ = collate(examples, model.prompter, model.relations, T)
        return bytes_kept_by(lambda: model(batch, T))

    def for_a_longer_prompt(T):
        return kept(600, T) - kept(100, T)

    few, many = for_a_longer_prompt(KEPT_COPIES), for_a_longer_prompt(16)
    model.loop.decoder.kept_positions = 0  # so that every pass is recomputed
    recomputed = for_a_longer_prompt(KEPT_COPIES)
    one_copy = 2 * 500 * sum(2 * 4 * layer.self_attn.k_proj.out_features for layer in model.loop.decoder.layers)
    assert few - recomputed < 1.05 * KEPT_COPIES * one_copy
    assert many - few < 0.15 * (16 - KEPT_COPIES) * one_copy  # a later step keeps little more than its mask


@pytest.mark.parametrize("kept_positions", [400, 9, 0])
def test_what_is_recomputed_does_not_change_the_gradient(base, examples, kept_positions):
    """With nothing kept, weights that ZeRO-3 releases are freed too. It gives the parameter other data, as here."""
    T, gradients = KEPT_COPIES + 2, []
    (micro,) = make_loader(base, examples).micro_batches(range(4), T, "")
    for checkpointing in (False, True):
        model = make_model(base, T, checkpointing)
        model.loop.decoder.kept_positions = kept_positions
        for p in model.loop.parameters():
            p.data = p.data.clone()  # so that each has a storage of its own
        loss = model(micro.batch).logits.square().sum()
        gathered = [StorageWeakRef(p.untyped_storage()) for p in model.loop.parameters() if p.ndim == 2]
        for p in model.loop.parameters():
            p.data = p.data.clone()
        assert all(storage.expired() for storage in gathered) == (checkpointing and not kept_positions)
        gradients.append(torch.autograd.grad(loss, list(model.loop.parameters())))
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_pass_that_is_never_backpropagated_is_freed(base, examples, checkpointing):
    model = make_model(base, KEPT_COPIES + 1, checkpointing)
    (micro,) = make_loader(base, examples).micro_batches(range(4), model.T, "")

    def forward_only():
        model(micro.batch)
        gc.collect()

    bytes_kept_by(forward_only)
    assert bytes_kept_by(forward_only) < 0.001 * bytes_kept_by(lambda: model(micro.batch))
