"""--assign, and the ablations' report."""

import itertools
import json
import random
from collections import Counter

import numpy as np
import pytest
import torch

import ablate
from common.errors import UserError
from data import NO_TARGET, choose
from evaluation.interventions import INTERVENTIONS
from experiments import ablation_report
from losses import attention_loss, relation_loss
from tests.fixtures import make_loader, make_model
from tests.launching import (
    call,
)
from variants.matching import cheapest, match


def test_ordered_goes_through_the_targets_and_starts_over():
    assert [choose("abc", T, "ordered", random.Random(0)) for T in (2, 4)] == [list("ab"), list("abca")]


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
    (micro,) = loader.micro_batches([0, 1, 2, 5], "")  # with 1, 2, 0 and 3 targets
    facts = make_model(qwen, T=2)(micro.batch).facts

    def loss(beta_s, beta_o, y):
        return 2 * relation_loss(facts.log_p, y) + 0.5 * attention_loss(*facts[:2], beta_s, beta_o)

    ours = loss(*match(facts, micro.targets, {"rel": 2, "attn": 0.5}))
    for b, K in enumerate((micro.targets.y != NO_TARGET).sum(-1).tolist()):
        tried = [loss(*(t[:, list(picks)] for t in micro.targets))[b] for picks in fair_assignments(2, max(K, 1))]
        torch.testing.assert_close(ours[b], min(tried))


def seed(score):
    kinds = {"attribute": 100, "relation": score, "two-hop": score, "crowded": 50, "three-hop": 10}
    kinds |= {f"{kind} triplet_recall": value for kind, value in kinds.items()}
    row = dict.fromkeys(("grounding", "grounding_swapped", "grounding_fixed"), 1)
    row["subsets"] = kinds | {"counts": dict.fromkeys(kinds, 10)}
    names = [*(f"4 {how}" for how in INTERVENTIONS), "1 none", "8 none", "16 none"]
    return {"rate": 0.001, "losses": {200: 1.0, 400: 0.01}, "conditions": dict.fromkeys(names, row)}


def test_the_study_tunes_each_mode_alike_and_goes_on_where_it_stopped(tmp_path, monkeypatch):
    """With stand-ins for train.py and eval.py. Plain fine-tuning does best at the highest rate, the rest lowest."""
    trained, resumed, failures = [], [], [UserError("killed")]

    def script(name, *flags):
        given = dict(zip(flags, flags[1:], strict=False))
        if name == "eval.py":
            rows = [(*key.split(), row) for key, row in seed(50)["conditions"].items()]
            return json.dumps({"conditions": [row | {"latent_steps": T, "intervene": how} for T, how, row in rows]})
        (folder := given["--out"]).mkdir(exist_ok=True)
        (folder / "run.json").write_text('{"finished": false}')
        if len(trained) == 20 and failures:
            raise failures.pop()
        loss = given.get("--lr", 0) * (-1 if given.get("--mode") == "sft" else 1)
        (folder / "metrics.jsonl").write_text(json.dumps({"step": given["--steps"], "val_ans": loss}))
        (folder / "run.json").write_text('{"finished": true}')
        trained.append(given)
        resumed.append("--resume" in flags)

    monkeypatch.setattr(ablate, "script", script)
    monkeypatch.setattr(ablate.scenes, "write_test", lambda *_: None)
    with pytest.raises(UserError, match="killed"):
        call(ablate, "--out", tmp_path, "--jobs", 1)
    call(ablate, "--out", tmp_path, "--jobs", 1)
    runs = trained[3:]  # after each seed's inputs
    assert len(runs) == len({run["--out"] for run in runs}) == 44 and sum(resumed) == 1
    assert Counter(run["--lr"] for run in runs[:12]) == dict.fromkeys(ablate.RATES, 4)
    assert all(run["--lr"] == (max if run.get("--mode") == "sft" else min)(ablate.RATES) for run in runs[12:])
    with pytest.raises(UserError, match="holds runs of --steps 1600"):
        call(ablate, "--out", tmp_path, "--steps", 5)
    monkeypatch.setattr(ablate, "STUDIED_CODE", ["losses.py"])  # as if a file had been edited
    with pytest.raises(UserError, match="holds runs of other code"):
        call(ablate, "--out", tmp_path)
    with pytest.raises(UserError, match="holds other files"):
        call(ablate, "--out", runs[0]["--out"])


def test_the_report_by_hand(tmp_path):
    results = {name: [seed(70), seed(85), seed(100)] for name in ablate.MODES | ablate.VARIANTS}
    ablation_report.write_tables(results, tmp_path / "table.md")
    ablation_report.draw_ablations(results, tmp_path / "picture.png")
    # The seeds score 80, 90 and 100, and t(2) is 4.303: the half-width is 4.303 x 10 / sqrt(3).
    assert (
        "| ReGuLaR | 90.0 ± 24.8 | 50.0 ± 0.0 | 10.0 ± 0.0 | 0.001 | 400, 400, 400 |"
        in (tmp_path / "table.md").read_text()
    )
