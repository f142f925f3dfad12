"""Which target each latent step is taught (--assign), and how many steps there are (--vary-latent-steps)."""

import itertools
import random
from collections import Counter
from dataclasses import astuple

import numpy as np
import pytest
import torch

import eval as evaluate
import infer
import runs
import train
from common.console import UserError
from config import PRESETS, make_config
from losses import NO_TARGET, attention_loss, relation_loss
from tests.fixtures import calls_of, make_loader, make_model, tiny_flags
from tests.launching import (
    call,
)
from variants import as_a_chain, cheapest, draw_latent_steps, in_order, match_targets


def test_ordered_goes_through_the_targets_and_starts_over():
    assert [in_order("abc", T, random.Random(0)) for T in (2, 4)] == [list("ab"), list("abca")]


def test_a_chain_stays_on_its_last_target():
    assert [as_a_chain(list("abc"), T, random.Random(0)) for T in (2, 5)] == [list("ab"), list("abccc")]
    assert as_a_chain([], 3, random.Random(0)) == []


def fair_assignments(T, K):
    return [picks for picks in itertools.product(range(K), repeat=T) if np.ptp(np.bincount(picks, minlength=K)) <= 1]


@pytest.mark.parametrize(("T", "K"), [*itertools.product(range(1, 6), repeat=2)])
def test_matching_finds_what_trying_everything_finds(T, K):
    for cost in np.random.default_rng(0).exponential(size=(5, T, K)) ** 3:
        fair, picks = fair_assignments(T, K), cheapest(cost)
        assert tuple(picks) in fair
        assert cost[range(T), picks].sum() == pytest.approx(min(cost[range(T), other].sum() for other in fair))


def test_matched_targets_have_the_least_loss(qwen, examples):
    loader = make_loader(qwen, examples, assign="matched", latent_steps=2)
    (micro,) = loader.micro_batches([0, 1, 2, 5], loader.config.latent_steps, "")  # with 1, 2, 0 and 3 targets
    facts = make_model(qwen, T=2)(micro.batch).facts

    def loss(beta_s, beta_o, y):
        return 2 * relation_loss(facts.log_p, y) + 0.5 * attention_loss(*facts[:2], beta_s, beta_o)

    ours = loss(*astuple(match_targets(facts, micro.targets, {"rel": 2, "attn": 0.5})))
    for b, K in enumerate((micro.targets.y != NO_TARGET).sum(-1).tolist()):
        tried = [
            loss(*(t[:, list(picks)] for t in astuple(micro.targets)))[b] for picks in fair_assignments(2, max(K, 1))
        ]
        torch.testing.assert_close(ours[b], min(tried))


def test_t_is_drawn_from_the_seed_and_the_step_alone(qwen, examples):
    def drawn(**settings):
        loader = make_loader(qwen, examples, vary_latent_steps=True, **settings)
        return [draw_latent_steps(loader.config, step) for step in range(1, 200)]

    assert drawn() == drawn(batch_size=3, latent_steps=2) != drawn(seed=1)
    assert (min(drawn()), Counter(drawn()).most_common(1)[0][0], max(drawn())) == (1, 4, 16)


def test_training_takes_the_drawn_t_but_validation_and_answering_do_not(qwen, examples, tmp_path):
    flags = *tiny_flags(qwen, examples), "--vary-latent-steps", "--latent-steps", 7, "--steps", 6, "--out", tmp_path
    with calls_of("ReGuLaR") as calls:
        call(train, *flags)
    taken = [output.z.shape[1] for _, output in calls]
    drawn = [draw_latent_steps(make_config({"vary_latent_steps": True}), step) for step in range(1, 7)]
    assert taken == [*drawn, 7] and len(set(drawn)) > 2 and runs.load(str(tmp_path))[0].T == 7


def test_t_varies_only_on_the_toy_or_if_asked_and_only_with_latent_steps():
    assert [name for name in PRESETS if make_config({"preset": name}).vary_latent_steps] == ["toy"]
    earlier = make_config({"preset": "toy", "vary_latent_steps": True})
    assert [make_config(given, earlier).vary_latent_steps for given in ({}, {"mode": "sft"})] == [True, False]
    with pytest.raises(UserError, match="no --vary-latent-steps"):
        make_config({"mode": "text", "vary_latent_steps": True})


def test_a_t_that_was_not_trained_at_is_refused_or_told(run, qwen, examples, tmp_path, capsys):
    with pytest.raises(UserError, match="cannot be 32"):
        make_config({"vary_latent_steps": True, "latent_steps": 32})
    call(train, *tiny_flags(qwen, examples), "--vary-latent-steps", "--steps", 1, "--out", varied := tmp_path / "run")
    for folder, T, is_told in ((run, 4, 0), (run, 5, 1), (run, 0, 1), (varied, 7, 0), (varied, 17, 1)):
        for script, *flags in ((infer, "--question", "?"), (evaluate, "--limit", 1, "--out", tmp_path)):
            capsys.readouterr()
            call(script, *flags, "--checkpoint", folder, "--latent-steps", T, "--max-new-tokens", 1)
            assert capsys.readouterr().err.count("may be worse") == is_told
