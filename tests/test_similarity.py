"""--head similarity and --visual-layer."""

import numpy as np
import pytest
import torch

import runs
import train
from backbones.backbone import Backbone
from backbones.weights import load_stock
from common.console import UserError
from model import ReGuLaR
from test_regular import question_batch, stock_inputs
from tests.fixtures import make_loader, make_model, tiny_flags
from tests.launching import (
    call,
)
from variants import SimilarityReGFormer


@pytest.mark.parametrize("d_r", [8, 16])
def test_the_head_starts_at_the_cosine_of_step_and_centred_token(d_r):
    torch.manual_seed(0)
    head, counts = SimilarityReGFormer(d=8, relations=3, d_r=d_r).requires_grad_(False), [5, 3, 0]
    head.gate.zero_()
    mask = torch.arange(5) < torch.tensor(counts)[:, None]
    z, v = 3 * torch.randn(3, 2, 8), (20 * torch.randn(3, 5, 8) + 50) * mask[..., None]
    facts = head(z, v, mask)
    assert facts.log_p.isfinite().all()  # with no image too
    for b, n in enumerate(counts[:2]):
        steps, tokens = z[b].numpy(), v[b, :n].numpy() - v[b, :n].numpy().mean(0)
        cosine = steps @ tokens.T / np.outer(np.linalg.norm(steps, axis=1), np.linalg.norm(tokens, axis=1))
        weights = np.exp(8 * cosine / np.sqrt(d_r))  # vectors of RMS 1 are √8 long
        for log_alpha in facts[:2]:
            np.testing.assert_allclose(log_alpha[b, :, :n].exp(), weights / weights.sum(1, keepdims=True), atol=1e-5)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_v_and_its_gradient_are_those_of_the_stock_models_states(base, examples, checkpointing):
    loader, model = make_loader(base, examples), make_model(base, 4, checkpointing, head="similarity", visual_layer=1)
    backbone, seen = model.backbone, []
    (micro,) = loader.micro_batches(range(4), loader.config.latent_steps, "")
    with model.regformer.register_forward_pre_hook(lambda _, given: seen.append(given[1])):
        model(micro.batch)
    first, second = backbone.stock.get_decoder().layers[:2]
    for b, i in enumerate(micro.examples):
        inputs = stock_inputs(loader, i)
        backbone.stock.model.rope_deltas = None
        with second.register_forward_pre_hook(lambda _, given: seen.append(given[0])):
            backbone.stock(**inputs)
        both = seen[0][b, micro.batch.is_visual[b]], seen[-1][inputs.input_ids == loader.prompter.image_token]
        torch.testing.assert_close(*both, atol=1e-4, rtol=1e-4)
        gradients = (torch.autograd.grad(v.square().sum(), first.mlp.up_proj.weight, retain_graph=True) for v in both)
        torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)
    assert not seen[0][~micro.batch.is_visual].any()


def test_a_run_is_loaded_and_continued_with_its_own_head(qwen, examples, tmp_path):
    flags, first = tiny_flags(qwen, examples), tmp_path / "first"
    call(train, *flags, "--head", "similarity", "--visual-layer", 2, "--out", first)
    call(train, *flags, "--model", first, "--out", tmp_path / "second")
    model, batch = runs.load(str(tmp_path / "second"), probe=True)[0], question_batch(make_loader(qwen, examples), [0])
    assert isinstance(model.regformer, SimilarityReGFormer)
    twin = ReGuLaR(Backbone(load_stock(tmp_path / "second", torch.float32), model.prompter, visual_layer=2), 4)
    torch.testing.assert_close(model.generate(batch, 1).v, twin.generate(batch, 1).v)
    assert not torch.allclose(model.generate(batch, 1).v[0], model.tower(batch.images)[0], atol=1e-3)
    for other, message in ((["--head", "paper"], "own --head similarity"), (["--visual-layer", 0], "layer 2")):
        with pytest.raises(UserError, match=message):
            call(train, *flags, "--model", first, *other, "--out", tmp_path / "third")
    with pytest.raises(UserError, match="has only 2 layers"):
        call(train, *flags, "--visual-layer", 3, "--out", tmp_path / "third")
