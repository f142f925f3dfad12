"""The starter model: when it is used, its own replies, its packing, and the files that are shipped."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image, ImageDraw
from safetensors.torch import load_file

import eval as evaluate
import infer
import prepare
import runs
import train
from ask import ask_one
from common.console import UserError
from corpus.photos import Seen
from data import read_examples
from experiments import own_replies, pack_starter
from saving import export
from sources.scene import BRIEFLY
from tests.fixtures import put_on_hub, read_lines, tiny_flags, weights_of, write_lines
from tests.launching import ROOT, call

ASK = "--question", "?", "--max-new-tokens", 1, "--json"


@pytest.fixture
def add_run(run, tmp_path, monkeypatch):
    """In an empty working folder, where a tiny run stands in for the starter."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(runs, "STARTER", run)

    def add(name, preset, finished):
        path = shutil.copytree(run, tmp_path / "out" / name) / "run.json"
        record = json.loads(path.read_text())
        record["settings"]["preset"] = preset
        path.write_text(json.dumps(record | {"finished": finished}))
        return path

    return add


@pytest.mark.parametrize("toys", [[], [True], [True, False]])
def test_with_no_run_but_toys_infer_takes_the_starter_and_eval_does_not(add_run, run, capsys, toys):
    for number, finished in enumerate(toys):
        add_run(f"toy-{number}", "toy", finished)
    call(infer, *ASK)
    out, err = capsys.readouterr()
    assert json.loads(out)["checkpoint"] == str(run) and "not the paper's model" in err
    with pytest.raises(UserError, match="no finished run.*`starter`"):
        call(evaluate, "--benchmark", "mmvp")


@pytest.mark.parametrize("script", [infer, evaluate])
def test_the_starter_never_stands_in_for_an_unfinished_or_damaged_run(add_run, script):
    record = add_run("mine", "small", finished=False)
    flags = ASK if script is infer else ()
    with pytest.raises(UserError, match="out/mine: not finished"):
        call(script, *flags)
    record.write_text("{")
    with pytest.raises(UserError, match="out/mine/run.json: damaged"):
        call(script, *flags)


def test_a_finished_run_comes_first_and_an_unfinished_one_is_named(add_run, capsys):
    add_run("done", "small", finished=True)
    add_run("going", "small", finished=False)
    call(infer, *ASK)
    assert "using out/done; not yet finished: out/going" in capsys.readouterr().err


def test_the_replies_are_the_models_own_and_a_question_keeps_its_targets(smol, examples, tmp_path, monkeypatch):
    records = [record | {"question": f"{record['question']}\n{BRIEFLY}"} for record in read_lines(examples)[:2]]
    asked = write_lines(examples.with_name("brief.jsonl"), records)
    monkeypatch.setattr(own_replies, "whole_sentences", lambda text: text)  # a random model never finishes one
    call(own_replies, asked, "--model", smol, "--out", tmp_path / "new/replies.jsonl")

    made, (model, prompter, _) = read_examples(tmp_path / "new/replies.jsonl"), runs.load(smol)
    by_id = {made[place].id: made[place] for place in range(len(made))}
    assert by_id.keys() == {"open-e0", "open-e1", "bare-e0", "bare-e1"}
    for example in by_id.values():
        images = [made.folder / name for name in example.images]
        assert example.answer == ask_one(model, prompter, example.question, images, own_replies.NEW_TOKENS).answer
        assert example.kind == "model-labelled" and BRIEFLY not in example.question
    assert by_id["bare-e1"].targets == read_examples(asked)[1].targets and not by_id["open-e1"].targets


@pytest.mark.parametrize(
    ("cut", "kept"), [("A cat. It sits. On a", "A cat. It sits."), ("A cat.", "A cat."), ("a cat, a cat, a", "")]
)
def test_a_cut_reply_keeps_its_whole_sentences(cut, kept):
    assert own_replies.whole_sentences(cut) == kept


@pytest.mark.parametrize(
    ("said", "kept"),
    [("A cat. It sits.\n\nA cat. It", "A cat. It sits."), ("A cat. A cat sits.", "A cat. A cat sits.")],
)
def test_a_reply_that_loops_is_cut_where_it_begins_to(said, kept):
    assert own_replies.before_repeating(said) == kept


def test_a_packed_run_is_the_run_rounded_and_names_no_folder(smol, hub, examples, tmp_path):
    put_on_hub(smol, "someone/base", hub)
    call(train, *tiny_flags("someone/base", examples), "--lora", 4, "--out", tmp_path / "run")
    call(pack_starter, tmp_path / "run", "--out", tmp_path / "packed")

    rounded = {name: weight.bfloat16() for name, weight in weights_of(tmp_path / "run").items()}
    torch.testing.assert_close(weights_of(tmp_path / "packed"), rounded, rtol=0, atol=0)
    image = examples.with_name("0-0.png")
    before, after = (ask_one(*runs.load(str(tmp_path / name))[:2], "?", image, 1).z for name in ("run", "packed"))
    torch.testing.assert_close(after, before, atol=0.01, rtol=0)
    whole, packed = (Seen.read(tmp_path / name / "trained_photos.npz") for name in ("run", "packed"))
    assert packed.names == whole.names and len(whole.thumbnails) and not len(packed.thumbnails)
    assert not [path for path in (tmp_path / "packed").iterdir() if bytes(tmp_path.parent) in path.read_bytes()]
    assert json.loads((tmp_path / "packed/run.json").read_text())["name"] == "packed"

    # Without thumbnails it cannot tell a copy of a training photo, and nor can a run that goes on from it.
    call(train, *tiny_flags(tmp_path / "packed", tmp_path / "run/held_out.jsonl"), "--out", tmp_path / "next")
    Image.open(image).save(tmp_path / "copy.bmp")
    asked = write_lines(tmp_path / "asked.jsonl", [{"id": "c", "images": ["copy.bmp"], "question": "?", "answer": "a"}])
    found = [evaluate.trained_on(runs.Run.read(tmp_path / name), asked, None) for name in ("run", "packed", "next")]
    assert found == [["c"], None, None]


def test_a_scale_multiplies_the_update_to_the_base_and_leaves_the_head(smol, hub, examples, tmp_path):
    put_on_hub(smol, "someone/base", hub)
    call(train, *tiny_flags("someone/base", examples), "--lora", 4, "--lr", 0.01, "--out", tmp_path / "run")
    merged = {}
    for scale in (0, 0.5, 1):
        call(pack_starter, tmp_path / "run", "--scale", scale, "--out", tmp_path / f"packed-{scale}")
        call(prepare, "export", tmp_path / f"packed-{scale}", "--out", tmp_path / f"merged-{scale}")
        merged[scale] = load_file(tmp_path / f"merged-{scale}/model.safetensors")
    halfway = {name: (weight + merged[1][name]) / 2 for name, weight in merged[0].items()}
    torch.testing.assert_close(merged[0.5], halfway)
    assert max((weight - merged[1][name]).abs().max() for name, weight in merged[0].items()) > 1e-3
    heads = [load_file(tmp_path / f"packed-{scale}/regformer.safetensors") for scale in (0.5, 1)]
    torch.testing.assert_close(*heads, rtol=0, atol=0)


def test_the_shipped_files_are_small_and_name_no_folder():
    files = list((ROOT / "starter").iterdir())
    assert sum(path.stat().st_size for path in files) <= 16_000_000
    assert not [path for path in files if path.suffix == ".json" and re.search(r'": "[/~]', path.read_text())]
    run = runs.Run.read(ROOT / "starter")
    assert run.finished and run.config.mode == "regular" and 0 < run.config.lora <= 16
    seen = Seen.read(run.photos_file)
    assert seen.complete and not seen.has_thumbnails and ".partial" not in (run.folder / "run.json").read_text()


@pytest.mark.slow
def test_on_a_fresh_clone_infer_answers_and_draws_its_steps(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    try:
        runs.SavedModel("starter")
    except UserError as error:
        if "the hub could supply" not in str(error):
            raise
        pytest.skip(f"SmolVLM cannot be downloaded: {error}")
    picture = Image.new("RGB", (512, 512), "white")
    ImageDraw.Draw(picture).ellipse((40, 300, 220, 480), "red")
    picture.save("x.jpg")
    call(infer, "--image", "x.jpg", "--question", "What color is the ball?", "--probe", "steps.png", "--json")
    result = json.loads(capsys.readouterr().out)
    assert "red" in result["answer"].lower() and result["latent_steps"] == 4
    assert result["relations"][0] == "has attribute" and Image.open("steps.png").width > 500


def default_of(capsys):
    call(infer, *ASK)
    out, err = capsys.readouterr()
    return json.loads(out.splitlines()[-1])["checkpoint"], err


def test_an_export_is_no_newer_than_its_source_and_the_starters_is_no_run(add_run, run, monkeypatch, capsys):
    monkeypatch.setattr(export, "STARTER", run)
    monkeypatch.setattr("saving.card.STARTER", run)
    call(prepare, "export", run, "--out", "out/merged")
    call(prepare, "export", "out/merged", "--out", "out/merged-again")
    assert "non-commercial" in Path("out/merged-again/README.md").read_text()
    assert "not the paper's model" in default_of(capsys)[1]
    for time, name in enumerate(("older", "newer"), 1):
        path = add_run(name, "small", finished=True)
        path.write_text(json.dumps(json.loads(path.read_text()) | {"time": time, "name": name}))
    for name in ("newer", "older"):
        call(prepare, "export", f"out/{name}", "--out", f"out/{name}-export")
    assert default_of(capsys)[0] == "out/newer"
    shutil.rmtree("out/newer")
    assert default_of(capsys)[0] == "out/newer-export"


def test_a_run_deep_under_out_answers_and_one_without_its_record_is_named(add_run, capsys):
    record = add_run("exp/first/run1", "small", finished=True)
    add_run("exp/first/run1/kept/step-1", "small", finished=True)
    assert default_of(capsys)[0] == "out/exp/first/run1"
    record.unlink()
    with pytest.raises(UserError, match="run1: holds a run's weights, but not its run.json"):
        call(infer, *ASK)


def test_a_baseline_says_that_it_is_one_and_the_probe_names_another_run(add_run, qwen, examples, capsys):
    add_run("steps", "small", finished=True)
    call(train, *tiny_flags(qwen, examples), "--mode", "sft", "--steps", 1, "--out", "out/plain")
    assert "using out/plain, a baseline (--mode sft)" in default_of(capsys)[1]
    with pytest.raises(UserError, match="out/plain is a baseline .*--checkpoint out/steps"):
        call(infer, *ASK, "--image", examples.with_name("0-0.png"), "--probe", "probe.png")
