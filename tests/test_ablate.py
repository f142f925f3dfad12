"""ablate.py: when a run stops, how rates are tuned, its tables, and one real run."""

import json
import math

import pytest

import ablate
import eval as evaluate
from common.console import UserError
from common.machine import choose_machine
from evaluation.loop import INTERVENTIONS
from experiments import study
from tests.launching import call
from toy.scenes import kind_of

CPU = choose_machine("cpu")


def curve_of(*scores):
    return {100 * i: score for i, score in enumerate(scores, 1)}


@pytest.mark.parametrize(
    ("scores", "to_beat", "is_over"),
    [
        ([], math.inf, False),
        ([50, 99.5], math.inf, False),
        ([50, 99.5, 99], math.inf, True),
        ([33] * 29, math.inf, False),  # a run that has not started is never given up for that
        ([33] * 30, math.inf, True),
        ([33] * 3, 400, False),
        ([33] * 4, 400, True),
        ([33, 96], 400, True),
        ([33, 96], math.inf, False),
    ],
)
def test_when_a_run_ends(scores, to_beat, is_over):
    assert study.is_over(curve_of(*scores), 3000, to_beat) == is_over


@pytest.mark.parametrize("factor", [1 / 8, 1, 4])
@pytest.mark.parametrize("top", [100, 80], ids=["learns", "never learns"])
def test_tuning_ends_with_a_worse_rate_on_each_side(tmp_path, monkeypatch, factor, top):
    def learn(self, trial, to_beat):
        distance = round(abs(math.log2(trial.rate / best)))
        return curve_of(*[0] * distance, top - distance)

    best = factor * study.TOY["lr"]
    monkeypatch.setattr(study.Study, "learn", learn)
    tried = list(study.Study(tmp_path, CPU).tune("ReGuLaR", 700))
    assert tried[0] == best and {best / 2, best * 2} < set(tried)


def test_a_baseline_gets_ten_times_regulars_need_on_seed_0_and_three_times_on_others(tmp_path, monkeypatch):
    monkeypatch.setattr(study.Study, "learn", lambda *_: curve_of(30, 60, 90, 96, 100))
    trials = (study.Trial("ReGuLaR", 1e-3, seed, 700) for seed in range(3))
    assert list(map(study.Study(tmp_path, CPU).allowance, trials)) == [4000, 1200, 1200]


def seed(curve, score):
    kinds = {kind_of(hops): {"accuracy": score - hops, "tokens": 3 * hops} for hops in range(13)}
    interventions = {how: {"accuracy": score - i, "triplet_recall": 7} for i, how in enumerate(INTERVENTIONS)}
    figures = {"by_T": {str(T): kinds for T in study.TRIED_T}, "T": 16, "interventions": interventions}
    return {"trial": study.Trial("", 0.001, 0, 300), "curve": curve} | figures


def test_the_report_by_hand(tmp_path):
    results = dict.fromkeys(study.MODES, [seed(curve_of(50, 95, 99), 80), seed(curve_of(9, 94, 70), 60)])
    tuned = dict.fromkeys(study.MODES, {0.001: curve_of(50, 95), 0.002: curve_of(40, 30)})
    study.write_tables(results, tuned, tmp_path / "tables.md")
    study.draw_picture(results, tmp_path / "picture.png")
    assert {
        "| ReGuLaR | 0.001 | 6, never | 10, 10 | 16 | 24, 24 |",  # 200 and 300 steps of 32 examples
        "| ReGuLaR | 80, 60 | 79, 59 | 78, 58 | 76, 56 | 72, 52 | 70, 50 | 68, 48 |",
        "| ReGuLaR | 80, 60 | 79, 59 | 78, 58 | 77, 57 | 76, 56 | 75, 55 | 7, 7 |",
        "| ReGuLaR | 0.001: 6; 0.002: 30% after 6 |",
    } <= set((tmp_path / "tables.md").read_text().splitlines())


def test_a_folder_is_taken_up_only_by_the_same_study_and_code(tmp_path, monkeypatch):
    ablate.claim(tmp_path, study.TOY["steps"])
    with pytest.raises(UserError, match=f"holds runs of --steps {study.TOY['steps']}"):
        call(ablate, "--out", tmp_path, "--steps", 500)
    monkeypatch.setattr(ablate, "STUDIED_CODE", ["losses.py"])  # as if a file had been edited
    with pytest.raises(UserError, match="holds runs of other code"):
        call(ablate, "--out", tmp_path)
    with pytest.raises(UserError, match="holds other files"):
        call(ablate, "--out", tmp_path.parent)


@pytest.mark.slow
def test_a_real_run_goes_on_after_it_was_given_up_and_is_scored_as_eval_py_would(tmp_path, capsys):
    ours, trial = study.Study(tmp_path, CPU), study.Trial(study.SHORT_FIRST, 1e-3, 0, 300)
    ours.prepare(0)
    first = ours.learn(trial, to_beat=200)
    result, model = ours.score(trial), ours.kept(trial, 300)
    assert list(result["curve"]) == [200, 300] and first == {200: result["curve"][200]}
    flags = "--checkpoint", model, "--max-new-tokens", 3, "--batch-size", 256, "--out", tmp_path, "--json"
    call(evaluate, *flags)
    held_out = json.loads(capsys.readouterr().out)
    assert held_out["accuracy"] == pytest.approx(result["curve"][300], abs=1e-3) and held_out["trained_on"] == []
    call(evaluate, *flags, "--data", ours.inputs(0) / "test/examples.jsonl")
    assert json.loads(capsys.readouterr().out)["subsets"]["12 hops"] == pytest.approx(
        result["by_T"]["0"]["12 hops"]["accuracy"]
    )
    assert result["curve"][300] > 15  # or two scores of 0 would agree
