"""A checkpoint loads as the model that was trained, wherever it is, or is refused in one line."""

import json
import os
import shutil
import socket
from unittest.mock import Mock

import huggingface_hub
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import prepare
import runs
import train
from ask import ask_one
from common.console import UserError
from common.files import partial_path
from tests.fixtures import full_disk, put_on_hub, tiny_flags, train_until, weights_of, write_awkward_examples
from tests.launching import ROOT, call, finish, fork


def latent_steps(name):
    model, prompter, _ = runs.load(str(name), probe=True)
    return ask_one(model, prompter, "What is it?", [], 1).z


def edit_json(path, change):
    record = json.loads(path.read_text())
    change(record)
    path.write_text(json.dumps(record))


def edit_weights(path, change):
    save_file(change({name: weight.clone() for name, weight in load_file(path).items()}), path)


@pytest.fixture(scope="module")
def lora_run(qwen, examples, tmp_path_factory):
    """With a base of its own beside it."""
    folder = tmp_path_factory.mktemp("lora")
    base = shutil.copytree(qwen, folder / "base")
    call(train, *tiny_flags(base, examples), "--lora", 4, "--latent-steps", 3, "--out", folder / "run")
    return folder / "run"


@pytest.fixture(params=["run", "lora_run"])
def original(request):
    return request.getfixturevalue(request.param)


def test_a_run_by_its_hub_name_is_the_run(original, hub, examples, tmp_path):
    put_on_hub(original, "someone/run", hub)
    assert latent_steps("someone/run").equal(latent_steps(original))
    still = "--steps", 1, "--lr", 0, "--regformer-lr", 0, "--threads", 0, "--workers", 0
    call(train, "--model", "someone/run", "--data", examples, *still, "--out", tmp_path / "next")
    torch.testing.assert_close(weights_of(tmp_path / "next"), weights_of(original), rtol=0, atol=0)


def test_an_adapter_keeps_to_the_revision_of_its_base_on_the_hub(qwen, hub, examples, tmp_path):
    put_on_hub(qwen, "someone/base", hub)
    call(train, *tiny_flags("someone/base", examples), "--lora", 4, "--out", tmp_path / "run")
    before, repository = latent_steps(tmp_path / "run"), hub / "models--someone--base"
    newer = shutil.copytree(qwen, repository / "snapshots" / ("1" * 40))
    edit_weights(newer / "model.safetensors", lambda weights: {name: 2 * w for name, w in weights.items()})
    (repository / "refs/main").write_text("1" * 40)
    assert latent_steps(tmp_path / "run").equal(before)
    (repository / "snapshots" / ("0" * 40)).rename(repository / "snapshots" / ("2" * 40))  # the same contents
    assert latent_steps(tmp_path / "run").equal(before)
    shutil.rmtree(repository / "snapshots" / ("2" * 40))
    with pytest.raises(UserError, match="its cache lacks it"):
        latent_steps(tmp_path / "run")


def test_a_hub_that_never_answers_is_named_and_its_cache_is_used(run, hub, monkeypatch, capsys):
    put_on_hub(run, "silent/run", hub)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        api = huggingface_hub.HfApi(endpoint=f"http://127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr("common.hub.repo_info", api.repo_info)
        monkeypatch.setattr("common.hub.PATIENCE", 0.2)
        assert latent_steps("silent/run").equal(latent_steps(run))
        with pytest.raises(UserError, match="silent/other: .*the hub was not reached"):
            latent_steps("silent/other")
    assert "asking the Hugging Face hub for silent/run\nthe hub does not answer" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB"), "^there is not enough memory"),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory"), "^there is not enough memory"),
        (MemoryError(), "^there is not enough memory"),
        (ImportError("Package `num2words` is required"), "^a package is missing.*num2words"),
    ],
)
@pytest.mark.parametrize("loader", ["AutoModelForImageTextToText", "AutoProcessor"])
def test_the_machines_faults_are_not_blamed_on_the_files(qwen, monkeypatch, loader, error, cause):
    monkeypatch.setattr(getattr(transformers, loader), "from_pretrained", Mock(side_effect=error))
    with pytest.raises(UserError, match=cause):
        runs.load(qwen)


@pytest.mark.parametrize("kept", [False, True])
def test_an_export_holds_nothing_of_the_data_or_the_machine(qwen, tmp_path, kept):
    base = shutil.copytree(qwen, tmp_path / "secret-base")
    examples = write_awkward_examples(tmp_path).rename(tmp_path / "secret-data.jsonl")
    run, shared = tmp_path / "secret-run", tmp_path / "secret-export"
    call(train, *tiny_flags(base, examples), "--lora", 4 * kept, "--keep-every", 3, "--tensorboard", "--out", run)
    call(prepare, "export", run / "kept/step-3" if kept else run, "--out", shared)
    assert "prepare.py export" in (run / "README.md").read_text()
    private = [*json.loads((run / "run.json").read_text())["data"].values(), "secret", "pytest-", str(ROOT), "0-0.png"]
    for path in shared.iterdir():
        assert path.suffix in (".json", ".safetensors", ".jinja", ".py", ".md")
        assert not [word for word in private if word.encode() in path.read_bytes()], path
    torch.testing.assert_close(latent_steps(shared), latent_steps(run), atol=1e-4, rtol=0)


def test_the_mode_and_t_travel_with_the_weights(original, tmp_path):
    copy = shutil.copytree(original, tmp_path / "copy")
    for name in ("run.json", "relations.json", "regformer.safetensors"):
        (copy / name).unlink()
        assert latent_steps(copy).equal(latent_steps(original)) and len(latent_steps(copy)) in (3, 4)


def test_they_survive_a_save_by_transformers(run, tmp_path):
    model, prompter, _ = runs.load(str(run))
    model.backbone.stock.save_pretrained(tmp_path)
    prompter.processor.save_pretrained(tmp_path)
    assert latent_steps(tmp_path).equal(latent_steps(run))


@pytest.mark.parametrize(
    ("file", "change", "cause"),
    [
        ("run.json", lambda run: run["settings"].update(latent_steps=2), "disagree on --latent-steps"),
        ("run.json", lambda run: run["settings"].update(lambda_mine=1), 'run.json: has the setting "lambda_mine"'),
        ("run.json", lambda run: run.pop("base"), "run.json: damaged"),
        ("relations.json", lambda relations: relations.append("near"), "does not list the labels"),
    ],
)
def test_a_run_whose_files_disagree_is_refused(run, tmp_path, file, change, cause):
    edit_json(shutil.copytree(run, tmp_path / "run") / file, change)
    with pytest.raises(UserError, match=cause):
        latent_steps(tmp_path / "run")


def test_another_tools_run_json_does_not_hide_a_stock_model(qwen, tmp_path):
    (shutil.copytree(qwen, tmp_path / "model") / "run.json").write_text('{"loss": 1}')
    assert len(latent_steps(tmp_path / "model")) == 0


def test_a_base_is_known_by_its_contents(qwen, examples, tmp_path):
    base, run = shutil.copytree(qwen, tmp_path / "project/base"), tmp_path / "project/run"
    call(train, *tiny_flags(base, examples), "--lora", 4, "--out", run)
    before = latent_steps(run)
    (base / "chat_template.jinja").write_text("Hello. " + (base / "chat_template.jinja").read_text())
    assert latent_steps(run).equal(before)  # the run has its own template

    moved = base.parent.rename(tmp_path / "moved")
    assert latent_steps(moved / "run").equal(before)
    moved.rename(base.parent)
    config = (base / "config.json").read_text()
    edit_json(base / "config.json", lambda config: config["text_config"].update(rms_norm_eps=0.1))
    with pytest.raises(UserError, match="its base, .*, has changed"):
        latent_steps(run)
    (base / "config.json").write_text(config)
    edit_weights(base / "model.safetensors", lambda weights: {name: 2 * w for name, w in weights.items()})
    with pytest.raises(UserError, match="its base, .*, has changed"):
        latent_steps(run)


@pytest.mark.parametrize("place", ["renamed", "far/away"])
def test_a_run_resumes_after_its_base_has_moved(qwen, tied, run, examples, tmp_path, place):
    base, resume = shutil.copytree(qwen, tmp_path / "base"), ["--resume", "--out", tmp_path / "run"]
    train_until(1, *tiny_flags(base, examples), "--out", tmp_path / "run")
    os.renames(base, tmp_path / place)
    with pytest.raises(UserError, match="not the model that it began with"):
        call(train, *resume, "--model", tied)
    if place == "far/away":
        with pytest.raises(UserError, match="is gone; give the original's new place with --model"):
            call(train, *resume)
        resume += ["--model", tmp_path / place]
    call(train, *resume)
    torch.testing.assert_close(weights_of(tmp_path / "run"), weights_of(run), rtol=0, atol=0)


def test_an_adapter_that_does_not_fit_is_refused(lora_run, tmp_path):
    file = shutil.copytree(lora_run, tmp_path / "run") / "adapter_model.safetensors"
    edit_weights(file, lambda weights: {name.replace("layers", "blocks"): w for name, w in weights.items()})
    with pytest.raises(UserError, match="could not load its adapter on its base"):
        latent_steps(file.parent)
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(UserError, match="adapter is damaged"):
        latent_steps(file.parent)


def test_weights_get_the_permissions_of_any_other_file(original):
    assert len({path.stat().st_mode for path in original.rglob("[!.]*.*")}) == 1


def template_in_the_tokenizer(folder):
    template = (folder / "chat_template.jinja").read_text()
    (folder / "chat_template.jinja").unlink()
    edit_json(folder / "tokenizer_config.json", lambda config: config.update(chat_template=template))


def old_processor_name(folder):
    images = json.loads((folder / "processor_config.json").read_text())["image_processor"]
    (folder / "processor_config.json").unlink()
    (folder / "preprocessor_config.json").write_text(
        json.dumps(images | {"image_processor_type": "Qwen2_5_VLImageProcessor"})
    )


def template(text):
    return lambda folder: (folder / "chat_template.jinja").write_text(text)


def without(pattern):
    return lambda folder: [path.unlink() for path in folder.glob(pattern)]


def empty_tensors(folder):
    edit_weights(folder / "model.safetensors", lambda weights: {name: torch.zeros(0) for name in weights})


def another_tokenizer(folder):
    edit_json(folder / "config.json", lambda config: config.update(image_token_id=5))


UP = "model.layers.0.mlp.up_proj"


def with_weights(more):
    return lambda folder: edit_weights(folder / "model.safetensors", lambda weights: weights | more(weights))


def in_eight_bits(dtype):
    return with_weights(lambda w: {f"{UP}.weight": w[f"{UP}.weight"].to(dtype), f"{UP}.weight_scale": torch.ones(1)})


def quantized_by_awq(folder):
    edit_json(folder / "config.json", lambda config: config.update(quantization_config={"quant_method": "awq"}))


def one_layer_fewer(folder):
    fewer = {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
    edit_json(folder / "config.json", lambda config: config["text_config"].update(fewer))


def in_shards(folder):
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    (folder / "model.safetensors").rename(folder / "unused.safetensors")
    model.save_pretrained(folder, max_shard_size="200KB", save_original_format=False)


def as_a_pickle(folder):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()


TEXT_ONLY = "{% for m in messages %}<|im_start|>{{ m.role + '\n' + m.content }}<|im_end|>{% endfor %}"
NO_IMAGE = "{% for m in messages %}{{ m.content[-1].text }}<|im_end|>{% endfor %}"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (template_in_the_tokenizer, None),
        (in_shards, None),
        (as_a_pickle, None),
        (with_weights(lambda _: {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)}), None),
        (in_eight_bits(torch.int8), f"{UP}.weight is quantized"),
        (in_eight_bits(torch.float8_e4m3fn), f"{UP}.weight is quantized"),
        (quantized_by_awq, "weights are quantized"),
        (with_weights(lambda _: {f"{UP}.bias": torch.ones(128)}), f"has the weight {UP}.bias"),
        (with_weights(lambda _: {f"{UP}.lora_A.weight": torch.ones(4, 64)}), f"has the weight {UP}.lora_A"),
        (with_weights(lambda _: {"model.language_model.norm.weight": torch.ones(64)}), "has the weight .*norm.weight"),
        (one_layer_fewer, "has the weight model.layers.1"),
        (old_processor_name, "processor cannot be loaded"),
        (template(TEXT_ONLY), "chat template"),
        (template(NO_IMAGE), "no place for an image"),
        (without("chat_template*"), "chat template"),
        (without("tokenizer*"), "no tokenizer"),
        (without("processor*"), "processor"),
        (without("*.safetensors"), "weights are damaged or absent"),
        (empty_tensors, "wrong shape"),
        (another_tokenizer, "another model's"),
        (lambda folder: (folder / "config.json").write_text("{"), "config.json"),
        (lambda folder: (folder / "tokenizer.json").write_text("version https://git-lfs"), "processor"),
    ],
)
def test_another_trainers_folder_loads_or_is_refused_in_a_line(qwen, examples, tmp_path, change, cause):
    def answer(folder):
        return ask_one(*runs.load(str(folder))[:2], "What is it?", [examples.with_name("0-0.png")], 4).text

    change(folder := shutil.copytree(qwen, tmp_path / "model"))
    if cause is None:
        assert answer(folder) == answer(qwen)
    else:
        with pytest.raises(UserError, match=f"^{folder}: .*{cause}.*$"):
            answer(folder)


@pytest.mark.parametrize("ranks", [0, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("change", [in_eight_bits(torch.int8), quantized_by_awq, one_layer_fewer, empty_tensors])
def test_training_refuses_such_weights_and_leaves_no_folder(qwen, examples, tmp_path, change, ranks):
    change(folder := shutil.copytree(qwen, tmp_path / "model"))
    flags = *tiny_flags(folder, examples), "--out", tmp_path / "out/run"
    if ranks:
        assert f"error: {folder}: " in finish(fork("train.py", *flags, ranks=ranks), fails=True)[1]
    else:
        with pytest.raises(UserError, match=f"^{folder}: "):
            call(train, *flags)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("ranks", [0, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("head", ["its own", "a copy", "in place of the embeddings"])
def test_a_tied_models_stored_head_is_used_as_it_was_saved(tied, examples, tmp_path, head, ranks):
    def change(weights):
        table = weights.pop("model.embed_tokens.weight")
        kept = {} if head == "in place of the embeddings" else {"model.embed_tokens.weight": table.clone()}
        return weights | kept | {"lm_head.weight": table.flip(0) if head == "its own" else table}

    edit_weights((folder := shutil.copytree(tied, tmp_path / "model")) / "model.safetensors", change)
    flags = *tiny_flags(folder, examples), "--mode", "sft", "--steps", 1, "--lr", 0, "--out", tmp_path / "run"
    finish(fork("train.py", *flags, ranks=ranks)) if ranks else call(train, *flags)
    before, after = map(transformers.AutoModelForImageTextToText.from_pretrained, (folder, tmp_path / "run"))
    torch.testing.assert_close(after.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert (after.lm_head.weight is after.get_input_embeddings().weight) == (head != "its own")


def test_an_export_removes_what_a_killed_one_left_and_names_a_full_disk(run, tmp_path):
    shutil.copytree(run, partial_path(tmp_path / "shared"))
    with full_disk(100_000), pytest.raises(UserError, match="could not write the model.*make room and try again"):
        call(prepare, "export", run, "--out", tmp_path / "shared")
    assert not list(tmp_path.iterdir())


def test_a_run_outlives_the_adapter_that_it_went_on_from(lora_run, qwen, examples, tmp_path):
    """As when a release ships another starter."""
    earlier = shutil.copytree(lora_run, tmp_path / "earlier")
    flags = [*tiny_flags(earlier, examples), "--latent-steps", 3]
    call(train, *flags, "--out", tmp_path / "finished")
    train_until(1, *flags, "--out", tmp_path / "stopped")
    before = latent_steps(tmp_path / "finished")

    shutil.rmtree(earlier)
    call(train, *tiny_flags(qwen, examples), "--lora", 2, "--regformer-width", 8, "--steps", 1, "--out", earlier)
    torch.testing.assert_close(latent_steps(tmp_path / "finished"), before, rtol=0, atol=0)
    call(train, "--resume", "--out", tmp_path / "stopped")
    torch.testing.assert_close(weights_of(tmp_path / "stopped"), weights_of(tmp_path / "finished"), rtol=0, atol=0)
