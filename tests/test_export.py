"""The model outside this repository: under transformers alone, merged, with its card, and while it still trains."""

import json
import re
import runpy
import shutil
import sys
from types import SimpleNamespace

import pytest
import torch
from peft import PeftModel
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import (
    AutoModelForImageTextToText,
    AutoProcessor,
    DynamicCache,
    GenerationConfig,
    Qwen2_5_VLForConditionalGeneration,
    dynamic_module_utils,
)

import eval as evaluate
import infer
import prepare
import runs
import train
from ask import ask_one
from common.console import UserError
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


def stock_replies(folder, examples, side="left"):
    model = AutoModelForImageTextToText.from_pretrained(folder, trust_remote_code=True)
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


def test_so_does_smolvlm2_between_two_loads_of_another_backbone(smol2, run, examples, tmp_path):
    before = stock_replies(run, examples)
    test_transformers_alone_takes_the_same_steps(smol2, examples, tmp_path)
    assert_same(before, stock_replies(run, examples))


def load(folder, **options):
    return AutoModelForImageTextToText.from_pretrained(folder, **{"trust_remote_code": True} | options)


def test_stock_code_stops_where_it_would_skip_the_steps(run, examples, tmp_path):
    load(run).save_pretrained(again := tmp_path / "again")
    AutoProcessor.from_pretrained(run).save_pretrained(again)
    for replies in (our_replies, stock_replies):
        assert_same(our_replies(run, examples), replies(again, examples))
    for folder in (run, again):
        for stock_class in (AutoModelForImageTextToText, Qwen2_5_VLForConditionalGeneration):
            with pytest.raises(KeyError, match="trust_remote_code=True"):
                stock_class.from_pretrained(folder, attn_implementation="eager")
    (again / "modeling_regular.py").unlink()
    with pytest.raises(OSError, match="modeling_regular.py"):
        load(again)


def test_it_stops_if_the_module_cache_cannot_be_written(run, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "file" / "modules"))
    with pytest.raises(OSError):
        load(run)


def test_our_loader_runs_no_code_from_a_models_folder(run, examples, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    (copy / "modeling_regular.py").write_text("raise SystemExit('the code in the folder ran')")
    assert_same(our_replies(run, examples), our_replies(copy, examples))
    call(train, *tiny_flags(copy, examples), "--mode", "sft", "--out", plain := tmp_path / "plain")
    assert "auto_map" not in (plain / "config.json").read_text() and not list(plain.glob("*.py"))
    assert type(load(plain, trust_remote_code=False)) is Qwen2_5_VLForConditionalGeneration


def test_lengths_streams_and_penalties_see_only_the_users_tokens(run, examples):
    model, inputs = load(run), stock_inputs(run, examples)[1]
    L, greedy = inputs.input_ids.shape[1], model.generate(**inputs, max_new_tokens=3)
    assert greedy.shape[1] == L + 3
    for limit in ({"max_length": L + 3}, {"generation_config": GenerationConfig(max_length=L + 3)}):
        assert model.generate(**inputs, **limit).equal(greedy)
    one = {"input_ids": inputs.input_ids[2:3], "attention_mask": inputs.attention_mask[2:3], "max_new_tokens": 3}
    one["eos_token_id"] = greedy[2, L].item()
    assert [model.generate(**one, min_length=L + more).shape[1] > L + 1 for more in (0, 1)] == [False, True]

    streamed, seen = [], []
    streamer = SimpleNamespace(put=lambda tokens: streamed.append(tokens.view(4, -1)), end=lambda: None)
    watch = [lambda tokens, scores: (seen.append(tokens), scores)[1]]
    model.generate(**inputs, max_new_tokens=3, streamer=streamer, logits_processor=watch)
    assert torch.cat(streamed, dim=1).equal(greedy) and seen[-1].equal(greedy[:, :-1])


def test_an_option_that_cannot_work_is_refused_by_name(run, examples):
    model, inputs = load(run), stock_inputs(run, examples)[1]
    options = {"cache_implementation": "static", "prompt_lookup_num_tokens": 3, "assistant_model": model}
    for name, value in (options | {"cache": DynamicCache(), "pixel_values_videos": torch.ones(2)}).items():
        with pytest.raises(ValueError, match=f"`{name}` cannot be used"):
            model.generate(**inputs, **{name: value})
    with pytest.raises(ValueError, match="continuous batching"):
        model.generate_batch(inputs.input_ids.tolist())
    model.generation_config.cache_implementation = "static"
    with pytest.raises(ValueError, match="`cache_implementation`"):
        model.generate(**inputs)


def test_the_plug_in_for_lmms_eval_gives_our_replies(run, qwen, examples, monkeypatch):
    """lmms-eval needs an environment of its own, so its three classes are stood in for."""

    def messages(messages):
        return SimpleNamespace(to_hf_messages=lambda: messages)

    names = {"lmms": type("lmms", (), {"rank": 0}), "ModelManifest": dict, "ChatMessages": messages}
    for module in ("", ".api", ".api.model", ".models", ".models.registry_v2", ".protocol"):
        monkeypatch.setitem(sys.modules, f"lmms_eval{module}", SimpleNamespace(**names))
    plug_in = runpy.run_path(ROOT / "evaluation/lmms_plugin/regular_lmms.py")["ReGuLaR"]

    def to_messages(record):
        images = [{"type": "image", "image": Image.open(examples.with_name(name))} for name in record["images"]]
        return [{"role": "user", "content": [*images, {"type": "text", "text": record["question"]}]}]

    model = plug_in(str(run), batch_size="3", device="cpu")
    model.task_dict = {"task": {"test": read_lines(examples)}}
    asked = [
        SimpleNamespace(args=("", to_messages, {"max_new_tokens": NEW_TOKENS}, i, "task", "test")) for i in range(4)
    ]
    assert model.generate_until(asked) == our_replies(run, examples)[0]
    with pytest.raises(ValueError, match="a stock model"):
        plug_in(qwen, device="cpu")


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
    assert all(fact in card for fact in ("| Base | qwen", "examples.jsonl", "T = 4", "stops with an error"))
    assert str(examples.parents[1]) not in card


def test_a_merged_adapter_is_the_same_model(qwen, examples, tmp_path):
    lora, merged = tmp_path / "lora", tmp_path / "merged"
    call(train, *tiny_flags(qwen, examples), "--lora", 4, "--lr", 0.01, "--out", lora)
    for load_alone in (load, lambda folder: PeftModel.from_pretrained(load(qwen), folder)):
        with pytest.raises((KeyError, ValueError), match="prepare.py export"):
            load_alone(lora)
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


@pytest.mark.parametrize(
    ("ranks", "settings"), [(0, "--lora 4"), pytest.param(2, "--vary-latent-steps", marks=pytest.mark.slow)]
)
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
