"""ablate.py: when a run stops, how rates are tuned, its tables, and one real run."""

import json
import math

import pytest

import ablate
import eval as evaluate
from common.errors import UserError
from evaluation.interventions import INTERVENTIONS
from experiments import ablation_report, study
from tests.fixtures import read_lines
from tests.launching import call


@pytest.mark.parametrize(
    ("curve", "ending"),
    [
        ([], None),
        ([50, 99.5], None),
        ([50, 99.5, 99], "learned"),
        ([60, *[60.9] * 19], None),
        ([60, *[60.9] * 20], "stopped improving"),
        ([60, 61, *[50] * 19], None),
        (list(range(30)), "out of steps"),
    ],
)
def test_when_a_run_ends(curve, ending):
    assert study.ending(curve, limit=3000) == ending


@pytest.mark.parametrize("best", [7.5e-4 / 8, 7.5e-4, 7.5e-4 * 4])
@pytest.mark.parametrize("top", [100, 80], ids=["learns", "never learns"])
def test_tuning_ends_with_a_worse_rate_on_each_side(tmp_path, monkeypatch, best, top):
    def learn(self, name, rate, seed, to_beat):
        distance = round(abs(math.log2(rate / best)))
        return [0] * distance + [top - distance]

    monkeypatch.setattr(study.Study, "learn", learn)
    tried = list(study.Study(tmp_path, 8000).tune("ReGuLaR"))
    assert tried[0] == best and {best / 2, best * 2} < set(tried)


def seed(curve, score):
    kinds = {"attribute": 100, "relation": 100, "two-hop": score, "three-hop": score, "crowded": 10}
    kinds |= {f"{kind} triplet_recall": value for kind, value in kinds.items()}
    counts = dict.fromkeys(kinds, 1) | {"three-hop triplet_recall": 3, "two-hop triplet_recall": 3}
    names = [*(f"4 {how}" for how in INTERVENTIONS), *(f"{T} none" for T in study.OTHER_T)]
    conditions = dict.fromkeys(names, {"subsets": kinds | {"counts": counts}})
    return {"rate": 0.001, "curve": curve, "cpu_seconds": [7, 15, 22], "ending": "why", "conditions": conditions}


def test_the_report_by_hand(tmp_path):
    results = dict.fromkeys(study.MODES | study.VARIANTS, [seed([50, 95, 99], 80), seed([9, 94, 70], 60)])
    tuned = dict.fromkeys(study.MODES, {0.001: [50, 95], 0.002: [40, 30]})
    ablation_report.write_tables(results, tuned, tmp_path / "tables.md")
    ablation_report.draw_curves(results, tmp_path / "curves.png")
    assert {
        "| ReGuLaR | 0.001 | 6, never | 15, never | 99, 70 | why, why |",  # 200 steps of 32 examples
        "| ReGuLaR | 100, 100 | 100, 100 | 80, 60 | 80, 60 | 10, 10 | 85, 70 |",
        "| 4 swap | 90, 80 | 90, 80 | 90, 80 |",
        "| ReGuLaR | 0.001: 6; 0.002: 40% by 6 |",
    } <= set((tmp_path / "tables.md").read_text().splitlines())


def test_a_folder_is_taken_up_only_by_the_same_study_and_code(tmp_path, monkeypatch):
    ablate.claim(tmp_path, 8000)
    with pytest.raises(UserError, match="holds runs of --steps 8000"):
        call(ablate, "--out", tmp_path, "--steps", 500)
    monkeypatch.setattr(ablate, "STUDIED_CODE", ["losses.py"])  # as if a file had been edited
    with pytest.raises(UserError, match="holds runs of other code"):
        call(ablate, "--out", tmp_path)
    with pytest.raises(UserError, match="holds other files"):
        call(ablate, "--out", tmp_path.parent)


@pytest.mark.slow
def test_a_real_run_goes_on_after_it_was_given_up_and_is_scored_as_eval_py_would(tmp_path, capsys):
    ours, run = study.Study(tmp_path, steps=200), ("plain fine-tuning", 1e-3, 0)
    ours.prepare(0)
    first = ours.learn(*run, to_beat=100)
    result, folder = ours.score(*run), ours.folder_of(*run)
    assert result["curve"][:-1] == first and result["ending"] == "out of steps"
    assert result["cpu_seconds"][-1] == pytest.approx(
        sum(r["cpu_seconds"] for r in read_lines(folder / "metrics.jsonl"))
    )
    call(evaluate, "--checkpoint", folder / "kept/step-200", "--max-new-tokens", 48, "--out", tmp_path, "--json")
    assert json.loads(capsys.readouterr().out)["accuracy"] == pytest.approx(result["curve"][-1], abs=1e-3)
    assert result["curve"][-1] > 15  # or two scores of 0 would agree
