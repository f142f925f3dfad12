"""The model outside this repository: under transformers alone, merged, with its card, and while it still trains."""

import json
import re
import shutil
import sys

import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForImageTextToText, AutoProcessor

import eval as evaluate
import infer
import prepare
import runs
import train
from ask import ask_one
from common.errors import UserError
from tests.fixtures import full_disk, metrics_of, read_lines, tiny_flags, train_until, weights_of
from tests.launching import ROOT, call, finish, fork, interrupt, start_process

NEW_TOKENS = 6


def stock_inputs(folder, examples, side="left"):
    """Four questions of different lengths, about 1, 2, 0 and 1 images, through the ordinary chat template."""
    processor, texts, images = AutoProcessor.from_pretrained(folder), [], []
    for record in read_lines(examples)[:4]:
        content = [*({"type": "image"} for _ in record["images"]), {"type": "text", "text": record["question"]}]
        texts.append(processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True))
        images.append([Image.open(examples.with_name(name)) for name in record["images"]])
    return processor, processor(text=texts, images=images, padding=True, padding_side=side, return_tensors="pt")


def stock_replies(folder, examples, side="left", trusted=True):
    model = AutoModelForImageTextToText.from_pretrained(folder, trust_remote_code=trusted)
    processor, inputs = stock_inputs(folder, examples, side)
    output = model.generate(**inputs, max_new_tokens=NEW_TOKENS, output_logits=True, return_dict_in_generate=True)
    prompts, answers = output.sequences.tensor_split([inputs.input_ids.shape[1]], dim=1)
    assert torch.equal(prompts, inputs.input_ids)
    return processor.batch_decode(answers, skip_special_tokens=True), output.logits[0]


def our_replies(folder, examples):
    (model, prompter, _), texts, logits = runs.load(str(folder)), [], []
    for record in read_lines(examples)[:4]:
        seen = []
        with model.lm_head.register_forward_hook(lambda *call, seen=seen: seen.append(call[-1])):
            paths = [examples.with_name(name) for name in record["images"]]
            texts.append(ask_one(model, prompter, record["question"], paths, NEW_TOKENS).text.removeprefix("<think>"))
        logits.append(seen[0])
    return texts, torch.cat(logits)


def assert_same(ours, theirs):
    assert ours[0] == theirs[0]
    torch.testing.assert_close(ours[1], theirs[1], rtol=1e-4, atol=1e-4)


def test_transformers_alone_takes_the_same_steps(base, examples, tmp_path):
    call(train, *tiny_flags(base, examples), "--out", tmp_path)
    ours = our_replies(tmp_path, examples)
    for side in ("left", "right"):
        assert_same(ours, stock_replies(tmp_path, examples, side))
    assert not torch.allclose(ours[1], stock_replies(tmp_path, examples, trusted=False)[1], atol=1e-2)


@pytest.mark.parametrize("mode", ["text", "sft"])
def test_so_do_the_baselines_whatever_decoding_their_base_asked_for(qwen, examples, tmp_path, mode):
    config = shutil.copytree(qwen, tmp_path / "base") / "generation_config.json"
    sampling = {"do_sample": True, "repetition_penalty": 5.0, "_from_model_config": False}
    config.write_text(json.dumps(json.loads(config.read_text()) | sampling))
    call(train, *tiny_flags(config.parent, examples), "--mode", mode, "--out", tmp_path / "run")
    assert_same(our_replies(tmp_path / "run", examples), stock_replies(tmp_path / "run", examples))


def test_sampling_beams_and_another_t(run, examples):
    model = AutoModelForImageTextToText.from_pretrained(run, trust_remote_code=True)
    inputs = {**stock_inputs(run, examples)[1], "max_new_tokens": NEW_TOKENS}
    greedy = model.generate(**inputs)
    assert torch.equal(model.generate(inputs.pop("input_ids"), **inputs, use_cache=False), greedy)
    inputs["input_ids"] = greedy[:, : inputs["attention_mask"].shape[1]]
    narrow = model.generate(**inputs, do_sample=True, top_k=1, num_return_sequences=2)
    assert torch.equal(narrow, greedy.repeat_interleave(2, dim=0))
    torch.manual_seed(0)
    assert len(model.generate(**inputs, do_sample=True, temperature=5.0, num_return_sequences=2).unique(dim=0)) == 8
    assert torch.equal(model.generate(**inputs, num_beams=2)[:, :10], greedy[:, :10])
    assert not torch.equal(model.generate(**inputs, latent_steps=0), greedy)


@pytest.mark.slow
def test_the_cards_code_runs_where_none_of_ours_can_be_imported(run, examples, tmp_path):
    (code,) = re.findall(r"```python\n(.*?)```", (run / "README.md").read_text(), re.DOTALL)
    assert code in (ROOT / "docs/elsewhere.md").read_text()
    shutil.copy(examples.with_name("0-0.png"), tmp_path / "x.jpg")
    script = f"folder = {str(shutil.copytree(run, tmp_path / 'moved'))!r}\n{code}\nprint(ascii(answer.strip()))"
    out, _ = finish(start_process(sys.executable, "-I", "-c", script, cwd=tmp_path))
    assert out == ascii(ask_one(*runs.load(str(run))[:2], "What is the cup on?", tmp_path / "x.jpg", 32).answer) + "\n"


def test_the_card_says_what_the_run_is_and_names_no_folder(run, qwen, examples):
    card = (run / "README.md").read_text()
    assert all(fact in card for fact in ("| Base | qwen", "examples.jsonl", "T = 4", "skips the latent steps"))
    assert str(examples.parents[1]) not in card


def test_a_merged_adapter_is_the_same_model(qwen, examples, tmp_path):
    lora, merged = tmp_path / "lora", tmp_path / "merged"
    call(train, *tiny_flags(qwen, examples), "--lora", 4, "--lr", 0.01, "--out", lora)
    with full_disk(after_bytes=50_000), pytest.raises((UserError, OSError)):
        call(prepare, "export", lora, "--out", merged)
    assert [path.name for path in tmp_path.iterdir()] == ["lora"]
    call(prepare, "export", lora, "--out", merged)
    assert "prepare.py export" in (lora / "README.md").read_text() and not list(merged.glob("adapter*"))
    for replies in (our_replies, stock_replies):
        assert_same(our_replies(lora, examples), replies(merged, examples))
    assert (merged / "regformer.safetensors").read_bytes() == (lora / "regformer.safetensors").read_bytes()
    for source, out, cause in ((lora, merged, "exists already"), (qwen, tmp_path / "new", "a stock model")):
        with pytest.raises(UserError, match=cause):
            call(prepare, "export", source, "--out", out)


@pytest.mark.parametrize(("ranks", "settings"), [(0, "--lora 4"), (2, "--vary-latent-steps")])
def test_kept_models_open_during_a_run_and_change_nothing(qwen, examples, tmp_path, ranks, settings, capsys):
    flags = [*tiny_flags(qwen, examples), "--steps", 10 if ranks else 30, "--batch-size", 2, *settings.split()]
    folder, whole = tmp_path / "run", tmp_path / "whole"
    interrupt(fork("train.py", *flags, "--keep-every", 2, "--out", folder, ranks=ranks), folder)
    with pytest.raises(UserError, match="one of the models in"):
        call(infer, "--checkpoint", folder, "--question", "?")
    kept = "--checkpoint", folder / "kept/step-2", "--max-new-tokens", 1, "--json"
    call(evaluate, *kept, "--out", tmp_path)
    scored = json.loads(capsys.readouterr().out)
    assert scored["grounding"] is not None and scored["trained_on"] == []

    (folder / "README.md").write_text("my notes")
    finish(fork("train.py", "--resume", "--out", folder, ranks=ranks))
    finish(fork("train.py", *flags, "--out", whole, ranks=ranks))
    for same in (folder, folder / "kept" / f"step-{len(metrics_of(whole))}"):
        torch.testing.assert_close(weights_of(same), weights_of(whole), rtol=0, atol=0)
    assert (folder / "README.md").read_text() == "my notes"
    assert len(list((folder / "kept").iterdir())) == len(metrics_of(whole)) // 2


def test_tensorboard_has_the_figures_of_metrics_jsonl_once(qwen, examples, tmp_path):
    train_until(2, *tiny_flags(qwen, examples), "--steps", 4, "--tensorboard", "--out", tmp_path)
    call(train, "--resume", "--out", tmp_path)
    board, records = EventAccumulator(str(tmp_path / "tensorboard")).Reload(), read_lines(tmp_path / "metrics.jsonl")
    assert set(board.Tags()["scalars"]) == records[-1].keys() - {"step"}
    for name in board.Tags()["scalars"]:
        written = [(record["step"], pytest.approx(record[name])) for record in records if name in record]
        assert [(event.step, event.value) for event in board.Scalars(name)] == written
