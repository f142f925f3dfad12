"""ablate.py: when a run stops, which runs it makes, its report, and one real run."""

import json

import pytest
from PIL import Image

import ablate
import eval as evaluate
from common.console import UserError
from common.machine import choose_machine
from config import Config, given_settings, make_config, make_parser
from experiments import study
from tests.fixtures import metrics_of
from tests.launching import call
from toy.scenes import kind_of


def curve_of(*scores):
    return {100 * i: score for i, score in enumerate(scores, 1)}


@pytest.mark.parametrize(
    ("scores", "is_over"),
    [
        ([], False),
        ([50, 99.5], False),
        ([50, 99.5, 99], True),
        ([33] * 29, False),  # a run that has not started is never given up for that
        ([33] * 30, True),
    ],
)
def test_when_a_run_ends(scores, is_over):
    assert study.is_over(curve_of(*scores), 3000) == is_over


def test_the_best_rate_goes_on_to_every_seed_and_the_report_by_hand(tmp_path, monkeypatch, capsys):
    def learn(self, trial):
        if trial.name == "ReGuLaR":  # the lower rate reaches the goal sooner, though it ends lower
            return curve_of(50, 95, 96) if trial.rate < 5e-4 and trial.seed == 0 else curve_of(50, 94, 99)
        return curve_of(40, 50, 70) if trial.rate == 5e-4 else curve_of(45, 50, 60)

    def score(self, trial):
        figures = {"accuracy": 80 - trial.seed, "by_hops": [90 - hops for hops in range(9)], "tokens": 7}
        return {"trial": trial, "curve": learn(self, trial)} | figures | ({"swap": 30} if "ReG" in trial.name else {})

    for name, method in {"prepare": lambda self, seed: None, "learn": learn, "score": score}.items():
        monkeypatch.setattr(study.Study, name, method)
    call(ablate, "--out", tmp_path, "--seeds", 2, "--steps", 300)
    report = (tmp_path / "ablations.md").read_text(encoding="utf-8")
    by_hops = "80, 79 | 89, 89 | 86, 86 | 82, 82"
    assert {
        f"| ReGuLaR | 0.00025 | 6, 10 | {by_hops} | 30, 30 | 7, 7 |",  # 200 and 300 steps of 32 examples
        f"| ReGuLaR without ReGFormer | 0.0005 | never, never | {by_hops} | 30, 30 | 7, 7 |",
        f"| plain fine-tuning | 0.0005 | never, never | {by_hops} |  | 7, 7 |",
        "| ReGuLaR | 0.0005 | 10 | 99 |",
        f"| ordered targets alone | 0.0005 | never, never | {by_hops} |  | 7, 7 |",
        "| ReGuLaR without ReGFormer | 0.00025 | never | 60 |",
    } <= set(report.splitlines())
    assert report in capsys.readouterr().out and Image.open(tmp_path / "ablations.png").width > 500


def test_the_charts_floor_is_the_best_shortcut():
    floor = study.best_shortcut(seeds=[0])
    assert floor[0] == 100 and floor[1] > 80  # the nearest shape
    assert all(100 / 3 < accuracy <= 52 for accuracy in floor[4:]) and floor[8] >= 50


def test_a_folder_is_taken_up_only_by_the_same_study_and_code(tmp_path, monkeypatch):
    ablate.claim(tmp_path, 4000)
    with pytest.raises(UserError, match="holds runs of --steps 4000"):
        call(ablate, "--out", tmp_path, "--steps", 500)
    monkeypatch.setattr(ablate, "STUDIED_CODE", ["losses.py"])  # as if a file had been edited
    with pytest.raises(UserError, match="holds runs of other code"):
        call(ablate, "--out", tmp_path)
    with pytest.raises(UserError, match="holds other files"):
        call(ablate, "--out", tmp_path.parent)


@pytest.mark.slow
def test_a_real_run_starts_on_short_trails_goes_on_after_a_stop_and_is_scored_as_eval_py_would(
    tmp_path, capsys, monkeypatch
):
    ours, trial = study.Study(tmp_path, 400, choose_machine("cpu")), study.Trial("plain fine-tuning", 1e-3, seed=0)
    ours.prepare(0)
    with monkeypatch.context() as patch:
        patch.setattr(study, "is_over", lambda curve, steps: max(curve, default=0) >= min(steps, 200))
        first = ours.learn(trial)
    result, (short, full) = ours.score(trial), ours.stages(trial)
    assert list(first) == [100, 200] and list(result["curve"]) == [100, 200, 300, 400]
    assert first.items() <= result["curve"].items()
    assert [len(metrics_of(stage.folder)) for stage in (short, full)] == [100, 300]
    assert {json.loads(line)["kind"] for line in short.data.read_text().splitlines()} == {"easy", "1 hop"}

    def scored(use):
        flags = "--checkpoint", full.kept(400), "--max-new-tokens", 3, "--batch-size", 256, "--out", tmp_path, "--json"
        call(evaluate, *flags, "--data", ours.inputs(0) / use / "examples.jsonl")
        return json.loads(capsys.readouterr().out)

    validation, test = scored("validation"), scored("test")
    assert validation["accuracy"] == pytest.approx(result["curve"][400], abs=1e-3) and validation["trained_on"] == []
    assert [test["subsets"][kind_of(hops)] for hops in range(9)] == pytest.approx(result["by_hops"], abs=1e-3)
    assert result["curve"][400] > 15  # or two scores of 0 would agree


def test_regular_has_the_papers_settings_and_its_neighbours_change_only_what_their_names_say(tmp_path):
    def changes(name):
        shared = study.Study(tmp_path, 4000, choose_machine("cpu")).train_flags(tmp_path, seed=0, steps=4000)
        flags = [*map(str, shared), *study.RECIPES[name].flags.split()]
        config = make_config(given_settings(make_parser().parse_args(flags)))
        assert config.trained_latent_steps == range(10, 11) and config.lambda_ans == Config.lambda_ans
        return {key for key in ("assign", "lambda_rel", "lambda_attn") if vars(config)[key] != vars(Config())[key]}

    weights = {"lambda_rel", "lambda_attn"}
    assert changes("ReGuLaR") == set() and changes("ordered targets, reweighted losses") == {"assign", *weights}
    assert changes("ordered targets alone") == {"assign"}
    assert study.RECIPES["ReGuLaR without ReGFormer"].rates == study.RECIPES["ReGuLaR"].rates
    assert len(study.RECIPES["plain fine-tuning"].rates) >= len(study.RECIPES["ReGuLaR"].rates)
