"""What users stored with a released commit still opens, answers and resumes.

The files are made anew by that commit's own code, taken from git's history.
"""

import json
import shutil
import subprocess

import pytest
import torch

import eval as evaluate
import train
from common.errors import UserError
from tests.fixtures import metrics_of, photo, read_lines, tiny_flags, weights_of, write_awkward_examples, write_lines
from tests.launching import ROOT, call, finish, fork, interrupt

FORMAT_1 = "ed1845e"


def old_flags(base, examples):
    return [flag for flag in tiny_flags(base, examples) if flag != "--no-vary-latent-steps"]


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """The folder of that commit's scripts."""
    archive = subprocess.run(["git", "archive", FORMAT_1], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this copy lacks git's history back to {FORMAT_1}")
    folder = tmp_path_factory.mktemp(FORMAT_1)
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


@pytest.mark.parametrize("settings", [[], ["--lora", 4]], ids=["full", "lora"])
def test_a_finished_run_and_its_predictions(released, qwen, examples, tmp_path, capsys, settings):
    run = tmp_path / "run"
    finish(fork(released / "train.py", *old_flags(qwen, examples), *settings, "--out", run))
    flags = ["--checkpoint", run, "--data", examples, "--max-new-tokens", 4, "--intervene", "all", "--json", "--out"]
    before = json.loads(finish(fork(released / "eval.py", *flags, tmp_path / "before"))[0])["conditions"]
    call(evaluate, *flags, tmp_path / "after")
    after = json.loads(capsys.readouterr().out)["conditions"]
    for old, new in zip(before, after, strict=True):
        for stored, fresh in zip(read_lines(old["predictions"]), read_lines(new["predictions"]), strict=True):
            del stored["read"]  # the rules for reading a reply may improve
            assert stored.items() <= fresh.items()
    assert before[0]["grounding"] == after[0]["grounding"]

    call(evaluate, "--data", examples, "--predictions", before[0]["predictions"], "--json")
    scored = json.loads(capsys.readouterr().out)
    assert (scored["accuracy"], scored["counts"]["accuracy"]) == (before[0]["accuracy"], 23)
    call(evaluate, "--compare", before[0]["predictions"], after[0]["predictions"], "--json")
    compared = json.loads(capsys.readouterr().out)
    assert (compared["difference"], compared["unpaired"]) == (0, 0)

    call(train, *tiny_flags(qwen, examples), "--model", run, "--lr", 0, "--regformer-lr", 0, "--out", tmp_path / "next")
    torch.testing.assert_close(weights_of(tmp_path / "next"), weights_of(run), rtol=0, atol=0)
    unseen, held_out = ({e["id"] for e in read_lines(r / "held_out.jsonl")} for r in (run, tmp_path / "next"))
    assert held_out and held_out <= unseen

    (run / "run.json").unlink()
    with pytest.raises(UserError, match="no run.json"):
        call(evaluate, *flags, tmp_path)


@pytest.mark.parametrize("ranks", [0, 2], ids=["python", "deepspeed"])
def test_an_interrupted_run_ends_as_it_would_have(released, qwen, tmp_path, ranks):
    # These examples get other targets and another split in a new run, which would refuse one of their fields.
    records = read_lines(write_awkward_examples(tmp_path))
    for i, record in enumerate(records):
        for name in record["images"]:
            photo(i // 2, (90 + i, 70)).save(tmp_path / name)
        if i % 4 == 0:
            record["objects"][0]["name"] = "the_cup"
            record |= {"relations": record.pop("targets"), "Kind": "mine"}
    examples = write_lines(tmp_path / "examples.jsonl", records)
    old = {"ranks": ranks, "config": released / "ds_zero3.json"}
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    flags = [*old_flags(qwen, examples), "--steps", 12 if ranks else 30, "--batch-size", 3]
    interrupt(fork(released / "train.py", *flags, "--out", ours, **old), ours)
    assert len(metrics_of(ours)) < 10
    shutil.copytree(ours, theirs)
    finish(fork(released / "train.py", "--resume", "--out", theirs, **old))
    finish(fork("train.py", "--resume", "--out", ours, ranks=ranks))
    torch.testing.assert_close(weights_of(ours), weights_of(theirs), rtol=0, atol=1e-5)
    for new, old in zip(metrics_of(ours), metrics_of(theirs), strict=True):
        assert {name: new[name] for name in old} == pytest.approx(old, rel=1e-4)
    call(evaluate, "--checkpoint", ours, "--max-new-tokens", 1, "--out", tmp_path)
    assert (ours / "held_out.jsonl").read_bytes() == (theirs / "held_out.jsonl").read_bytes()
