"""What users stored with a released commit still opens, answers and resumes.

The files are made anew by that commit's own code, taken from git's history.
"""

import json
import random
import runpy
import shutil
import subprocess

import pytest
import torch

import eval as evaluate
import train
from common.console import UserError
from data import parse_example
from saving.older_formats import parse_format_1
from tests.fixtures import metrics_of, photo, read_lines, tiny_flags, weights_of, write_awkward_examples, write_lines
from tests.launching import ROOT, call, finish, fork, interrupt

FORMATS = {"ed1845e": 1, "cba2c63": 2, "d45fd55": 3, "43bdbab": 3, "a36a00a": 4, "c494d2a": 4}  # by commit
SLOW = ("cba2c63", "d45fd55", "43bdbab", "a36a00a")


@pytest.fixture(scope="module", params=[pytest.param(c, marks=[pytest.mark.slow] * (c in SLOW)) for c in FORMATS])
def commit(request):
    return request.param


@pytest.fixture
def format(commit):
    return FORMATS[commit]


@pytest.fixture(scope="module")
def released(commit, tmp_path_factory):
    """The folder of that commit's scripts."""
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this copy lacks git's history back to {commit}")
    folder = tmp_path_factory.mktemp(commit)
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


def old_flags(base, examples):
    flags = tiny_flags(base, examples)
    at = flags.index("--min-warmup")  # formats 1 and 2 lack it, and their runs must go on without it
    return flags[:at] + flags[at + 2 :]


def assert_ends_as_it_would_have(released, ours, ranks=0, norm_tolerance=1e-4):
    """Resume an interrupted run with this code, and a copy of it with the code that began it."""
    theirs = shutil.copytree(ours, ours.with_name("theirs"))
    finish(fork(released / "train.py", "--resume", "--out", theirs, ranks=ranks, config=released / "ds_zero3.json"))
    finish(fork("train.py", "--resume", "--out", ours, ranks=ranks))
    torch.testing.assert_close(weights_of(ours), weights_of(theirs), rtol=0, atol=1e-5)  # they round in another order
    for new, old in zip(metrics_of(ours), metrics_of(theirs), strict=True):
        assert new["grad_norm"] == pytest.approx(old.pop("grad_norm"), rel=norm_tolerance)
        assert {name: new[name] for name in old} == pytest.approx(old, rel=1e-4)
    call(evaluate, "--checkpoint", ours, "--max-new-tokens", 1, "--out", ours.with_name("predictions"))
    assert (ours / "held_out.jsonl").read_bytes() == (theirs / "held_out.jsonl").read_bytes()


@pytest.mark.parametrize("settings", [[], ["--lora", 4]], ids=["full", "lora"])
def test_a_finished_run_and_its_predictions(released, format, qwen, examples, tmp_path, capsys, settings):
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
    if format == 1:
        with pytest.raises(UserError, match="no run.json"):
            call(evaluate, *flags, tmp_path)
    else:  # its weights carry its settings
        call(evaluate, *flags, tmp_path)
        assert json.loads(capsys.readouterr().out)["conditions"][0]["grounding"] == before[0]["grounding"]


@pytest.mark.parametrize("ranks", [0, pytest.param(2, marks=pytest.mark.slow)], ids=["python", "deepspeed"])
def test_an_interrupted_run_ends_as_it_would_have(released, format, qwen, tmp_path, ranks):
    # Today these examples get other targets. After format 1 they also get another split, and Kind is refused.
    records = read_lines(write_awkward_examples(tmp_path))
    for i, record in enumerate(records):
        for name in record["images"]:
            photo(i // 2, (90 + i, 70)).save(tmp_path / name)
        if i % 4 == 0:
            record["objects"][0]["name"] = "the_cup" if i % 8 else "knife"
            record["question"] += " And the knives?"
            record |= {"relations": record.pop("targets"), "Kind" if format == 1 else "kind": "mine"}
    examples = write_lines(tmp_path / "examples.jsonl", records)
    run, flags = tmp_path / "run", [*old_flags(qwen, examples), "--steps", 12 if ranks else 30, "--batch-size", 3]
    flags += ["--assign", "ordered", "--vary-latent-steps"] if format > 1 else []
    interrupt(fork(released / "train.py", *flags, "--out", run, ranks=ranks, config=released / "ds_zero3.json"), run)
    assert len(metrics_of(run)) < 10
    assert_ends_as_it_would_have(released, run, ranks)


@pytest.mark.parametrize("commit", ["cba2c63"], indirect=True)
def test_format_1_finds_its_targets_by_its_own_words(released):
    """The oracle is the release of format 2, which still held the old rule as a pattern."""
    old, rng, differing = runpy.run_path(released / "data.py"), random.Random(0), 0
    words = "cup", "cups", "the_cup", "red", "杯", "杯子", "cafe\u0301", "cafe", "कप", "किप", "ถ้วย", "on", "on_top"
    for _ in range(300):
        names, (relation, look) = rng.sample(words, 3), rng.sample(words, 2)
        question, answer = rng.choice([" ", ""]).join(rng.sample(words, 4)), rng.choice(words)
        objects = [{"id": name, "name": name, "box": [0, 0, 9, 9], "attributes": [look]} for name in names]
        relations = [(names[0], relation, names[1]), (names[2], "under", names[1])]
        record = {"id": 1, "images": ["a"], "question": question, "answer": answer}
        line = json.dumps(record | {"objects": objects, "relations": relations}).encode()
        ours = parse_format_1(line)
        anchors = old["find_anchors"](ours.objects, question, answer, r"\w+")
        assert ours.targets == old["find_targets"](ours.objects, relations, anchors, question, answer, r"\w+")
        differing += ours.targets != parse_example(line).targets
    assert differing > 30


@pytest.mark.slow
def test_an_unfinished_toy_run_keeps_its_own_scenes_backbone_and_settings(released, tmp_path):
    """The toy's long loops are so sensitive that the last bit of its weights moves their gradient by 2e-4.

    At the preset's rates, rounding would part the two runs within ten steps. So here they barely learn, and each step's
    losses still depend on its scenes, its T and its targets.
    """
    run, rates = tmp_path / "run", ["--lr", 1e-8, "--regformer-lr", 1e-8]
    interrupt(fork(released / "train.py", "--preset", "toy", "--steps", 30, *rates, "--out", run), run)
    assert len(metrics_of(run)) < 20
    assert_ends_as_it_would_have(released, run, norm_tolerance=0.02)
