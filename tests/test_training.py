"""train.py in one process: settings, batches, the run's folder, and what must survive a failure."""

import json
import os
import random
import shutil
import time
from collections import Counter
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.optim.optimizer import register_optimizer_step_pre_hook

import runs
import train
from common.console import UserError
from config import Config, make_parser
from saving.run import finished_run
from tests.fixtures import (
    full_disk,
    make_loader,
    make_model,
    metrics_of,
    read_lines,
    tiny_flags,
    train_until,
    weights_of,
    write_awkward_examples,
    write_lines,
)
from tests.launching import (
    ROOT,
    call,
    finish,
    fork,
    launch,
    steps_done,
    wait_for_step,
    wait_until,
)
from training.loader import pack
from training.one_process import OneProcess
from training.start import read_flags


def configure(flags):
    return read_flags(make_parser().parse_args(flags.split()))[0]


def test_the_defaults_are_the_papers():
    c = configure("")
    assert (c.model, c.mode, c.latent_steps, c.regformer_width) == ("Qwen/Qwen2.5-VL-7B-Instruct", "regular", 4, 1024)
    assert (c.steps, c.batch_size, c.lr, c.warmup, c.weight_decay) == (3000, 64, 1e-5, 0.03, 0.1)
    assert c.lambdas == {"ans": 1, "rel": 1, "attn": 0.1}
    assert (c.min_visual_tokens, c.max_visual_tokens, c.checkpointing) == (128, 8192, True)


def test_settings_that_follow_from_others():
    assert [configure(flags).lr for flags in ("--lora 8", "--lora 8 --lr 1e-6")] == [2e-4, 1e-6]
    assert configure("--mode text").latent_steps == 0
    assert (configure("--epochs 2").steps, configure("--preset small --steps 7").epochs) == (0, 0)


@pytest.mark.parametrize(
    "flags",
    [
        "--steps 1 --epochs 1",
        "--steps 0",
        "--lr nan",
        "--batch-size 0",
        "--latent-steps 0",
        "--latent-steps 1000",
        "--mode sft --latent-steps 4",
    ],
)
def test_impossible_settings_are_refused(flags):
    with pytest.raises(UserError, match=flags.split()[0]):
        configure(flags)


def test_the_schedule_by_hand():
    rates = [train.schedule(step, steps=5, warmup=0.4) for step in range(1, 6)]
    assert rates == pytest.approx([0.5, 1, (1 + 0.5**0.5) / 2, 0.5, (1 - 0.5**0.5) / 2])


@pytest.mark.parametrize("preset", ["paper", "small", "toy"])
def test_a_short_run_does_not_start_at_its_peak_rate(qwen, examples, tmp_path, preset):
    flags = "--model", qwen, "--data", examples, "--steps", 2, "--batch-size", 1, "--held-out", 0, "--lr", 0.01
    flags += "--min-visual-tokens", 4, "--regformer-width", 8, "--workers", 0, "--device", "cpu"
    call(train, "--preset", preset, *flags, "--out", tmp_path)
    assert [record["lr"] for record in metrics_of(tmp_path)] == pytest.approx([0.001, 0.002])


def test_regformer_has_its_own_rate_and_only_matrices_decay(qwen):
    model = make_model(qwen, T=4)
    for config, rate in ((Config(), 1e-5), (Config(regformer_lr=1e-3), 1e-3)):
        groups = train.parameter_groups(model, config)
        settings = {p: (g["peak_lr"], g["weight_decay"]) for g in groups for p in g["params"]}
        assert (settings[model.regformer.gate], settings[model.regformer.W_z.weight]) == ((rate, 0), (rate, 0.1))
        assert settings[model.lm_head.weight] == (1e-5, 0.1) and not settings.keys() & set(model.tower.parameters())


def test_packing_keeps_every_example_the_budget_and_the_ranks_in_step():
    rng = random.Random(0)
    for _ in range(300):
        lengths = [rng.choice([30, 200, 500, 8300]) + rng.randrange(50) for _ in range(rng.randint(1, 64))]
        budget, ranks = rng.choice([1, 1000, 10_000]), rng.randint(1, 8)
        groups = pack(lengths, budget, ranks)
        assert sorted(i for group in groups for i in group) == list(range(len(lengths)))
        assert len(groups) % ranks == 0 and (all(groups) or max(map(len, groups)) == 1)
        assert all(len(g) <= 1 or len(g) * max(lengths[i] for i in g) <= budget for g in groups)


def test_a_large_image_runs_alone_and_small_ones_together():
    assert [len(group) for group in pack([8250] + [450] * 63, Config().token_budget, 4)] == [1, 21, 21, 21]


def test_the_other_ranks_fill_the_time_that_a_large_example_takes():
    assert [len(group) for group in pack([8000] + [1000] * 12, budget=10_000, ranks=2)] == [1, 8, 2, 2]


@pytest.mark.parametrize(("longest", "least", "most"), [(8242, 1.07, 1.09), (17_000, 1.15, 4)])
def test_four_ranks_are_evenly_loaded_if_images_are_scaled_down(longest, least, most):
    """The slowest rank's tokens, padding included, over an even share. The others wait for it at each micro-batch."""
    rng, slowest, even = random.Random(0), 0, 0
    for _ in range(1000):
        lengths = rng.choices([longest, 1000, 400], [0.014, 0.14, 0.846], k=64)
        tokens = [len(group) * max((lengths[i] for i in group), default=0) for group in pack(lengths, 10_000, 4)]
        slowest += sum(max(tokens[first : first + 4]) for first in range(0, len(tokens), 4))
        even += sum(lengths) / 4
    assert least < slowest / even < most


def test_each_pass_takes_every_example_once_in_a_new_order(qwen, examples):
    loader = make_loader(qwen, examples, batch_size=5)
    stream = [i for step in range(1, 9) for i in loader.examples_of(step)]
    assert sorted(stream[:19]) == sorted(stream[19:38]) == loader.train and stream[:19] != stream[19:38]


def test_every_example_weighs_the_same_at_any_budget(qwen, examples, tmp_path):
    def gradient(budget):
        seen = []

        def keep(optimizer, *_):
            seen.extend(p.grad.flatten().clone() for group in optimizer.param_groups for p in group["params"])

        flags = "--steps", 1, "--batch-size", 8, "--clip", 0, "--token-budget", budget, "--out", tmp_path / str(budget)
        with register_optimizer_step_pre_hook(keep):
            call(train, *tiny_flags(qwen, examples), *flags)
        return torch.cat(seen)

    alone, *batched = map(gradient, (1, 150, 10_000))
    assert all((other - alone).norm() < 1e-5 * alone.norm() for other in batched)


def test_the_optimiser_gets_each_steps_learning_rates_and_a_clipped_gradient(qwen, examples, tmp_path):
    rates, norms = [], []

    def keep(optimizer, *_):
        groups = optimizer.param_groups
        assert {(group["betas"], group["eps"]) for group in groups} == {((0.9, 0.999), 1e-8)}
        rates.append(sorted({group["lr"] for group in groups}))
        norms.append(torch.nn.utils.get_total_norm([p.grad for group in groups for p in group["params"]]).item())

    with register_optimizer_step_pre_hook(keep):
        flags = "--warmup", 0.6, "--regformer-lr", 4e-3, "--clip", 0.25, "--eval-every", 2
        call(train, *tiny_flags(qwen, examples), *flags, "--out", tmp_path)
    assert rates == [pytest.approx([1e-3 * share, 4e-3 * share]) for share in (0.5, 1, 0.5)]
    assert [record["lr"] for record in metrics_of(tmp_path)] == [lr for lr, _ in rates]
    assert norms == pytest.approx([0.25] * 3, rel=1e-4)
    assert [("val_ans" in record) for record in metrics_of(tmp_path)] == [False, True, True]


def test_validation_is_on_the_held_out_examples_and_training_on_the_others(qwen, examples, tmp_path):
    still = [*tiny_flags(qwen, examples), "--mode", "sft", "--steps", 1, "--lr", 0]
    call(train, *still, "--batch-size", 19, "--out", tmp_path / "split")
    for name, data, count in (("held", tmp_path / "split/held_out.jsonl", 4), ("all", examples, 23)):
        call(train, *still, "--data", data, "--held-out", 0, "--batch-size", count, "--out", tmp_path / name)
    (split,), (held,), (everything,) = (metrics_of(tmp_path / name) for name in ("split", "held", "all"))
    assert split["val_ans"] == pytest.approx(held["ans"], rel=1e-5)
    assert 19 * split["ans"] + 4 * split["val_ans"] == pytest.approx(23 * everything["ans"], rel=1e-5)


def test_the_text_baseline_learns_the_targets_and_then_the_answer(qwen, examples):
    loader = make_loader(qwen, examples, mode="text")
    (micro,) = loader.micro_batches([5], loader.config.latent_steps, "")
    decode, answer = loader.prompter.processor.tokenizer.decode, loader.corpus[5].answer
    rationale = "cup-on-table; table-under-cup; cup-has_attribute-red"
    assert decode(micro.batch.prompt[0]).endswith("<|im_start|><think>")
    assert decode(micro.batch.reply[micro.batch.is_answer]) == f"{rationale}</think> {answer}<|im_end|>"
    assert loader.prompter.decode(micro.batch.reply[0].tolist()) == (answer, rationale)


def test_a_run_without_deepspeed_never_imports_it_and_leaves_a_whole_folder(qwen, examples, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    out, err = finish(launch("train.py", *tiny_flags(qwen, examples), "--save-every", 1, cwd=tmp_path))
    assert not [line for line in err.splitlines() if line.split("|")[-1].strip() == "deepspeed"]
    assert out == "" and "3 steps of 5 examples make 0.789 passes over 19 examples" in err
    folder = tmp_path / "out" / "small"
    sizes = {name: weight.numel() for name, weight in weights_of(folder).items()}
    trained = sum(size for name, size in sizes.items() if "/visual." not in name)
    assert f"1 x CPU; one process; float32; training {trained:,} of {sum(sizes.values()):,} weights" in err
    assert "tokens/s=" in err and all(r["tokens_per_second"] > 0 for r in read_lines(folder / "metrics.jsonl"))
    names = {path.name for path in folder.iterdir()}
    assert names >= {"config.json", "tokenizer.json", "regformer.safetensors", "held_out.jsonl", "curves.png"}
    assert "checkpoints" not in names and json.loads((folder / "run.json").read_text())["format"] == 4
    assert [("val_ans" in record) for record in metrics_of(folder)] == [False, False, True]
    assert {name for name in weights_of(folder) if "regformer" not in name} == weights_of(qwen).keys()
    # As in Qwen's own files, which predate transformers' `model.language_model` and `model.visual`.
    assert {"model/model.layers.0.mlp.up_proj.weight", "model/visual.merger.ln_q.weight"} <= weights_of(folder).keys()


def test_a_run_says_how_much_is_supervised_and_refuses_if_nothing_is(qwen, examples, tmp_path, capsys):
    flags = [*tiny_flags(qwen, examples), "--steps", 1, "--held-out", 0]
    call(train, *flags, "--assign", "ordered", "--latent-steps", 2, "--out", tmp_path / "some")
    said = capsys.readouterr().err
    assert "12 of them have targets (52.2%)" in said and "4 have more targets than latent steps" in said
    assert f"{tmp_path}/some/examples.png" in said and (tmp_path / "some/examples.png").exists()

    bare = [record | {"targets": []} for record in read_lines(examples)]
    flags += ["--data", write_lines(examples.with_name("bare.jsonl"), bare), "--out", tmp_path / "none"]
    for mode in ("regular", "text"):
        with pytest.raises(UserError, match="has a target.*--mode sft.*--lambda-rel 0 --lambda-attn 0"):
            call(train, *flags, "--mode", mode)
    call(train, *flags, "--lambda-rel", 0, "--lambda-attn", 0)
    assert runs.load(str(tmp_path / "none"), probe=True)[0].regformer is None  # an untrained one would show nonsense


def test_a_new_run_overwrites_nothing(qwen, examples, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = [*tiny_flags(qwen, examples), "--steps", 1]
    call(train, *flags)
    call(train, *flags)
    assert sorted(os.listdir("out")) == ["small", "small-2"]
    Path("mine").mkdir()
    Path("mine/relations.json").write_text("mine")
    for folder in ("out/small", "mine"):
        before = {path: path.read_bytes() for path in Path(folder).rglob("*.*")}
        with pytest.raises(UserError, match="it is in use"):
            call(train, *flags, "--out", folder)
        assert {path: path.read_bytes() for path in Path(folder).rglob("*.*")} == before


def test_bad_data_is_found_before_the_model_is_touched_and_leaves_no_folder(tmp_path):
    write_lines(tmp_path / "bad.jsonl", [{"id": 1}])
    with pytest.raises(UserError, match="bad.jsonl, line 1"):
        call(train, "--data", tmp_path / "bad.jsonl", "--model", tmp_path, "--allow-cpu", "--out", tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("lora", [0, 4])
def test_going_on_from_an_earlier_run_keeps_its_weights_and_adds_relations(qwen, examples, tmp_path, lora):
    call(train, *tiny_flags(qwen, examples), "--lora", lora, "--out", tmp_path / "first")
    other = write_awkward_examples(tmp_path)
    other.write_text(other.read_text().replace('"under"', '"beside"'))
    still = ["--steps", 1, "--lr", 0, "--regformer-lr", 0, "--workers", 0, "--threads", 0, "--dtype", "float32"]
    call(train, "--model", tmp_path / "first", "--data", other, *still, "--out", tmp_path / "second")
    assert runs.Run.read(tmp_path / "second").relations == ["has attribute", "on", "under", "beside"]
    first, second = weights_of(tmp_path / "first"), weights_of(tmp_path / "second")
    assert len(second["regformer/f_rel.3.bias"]) == 4
    torch.testing.assert_close({name: second[name][: len(w)] for name, w in first.items()}, first, rtol=0, atol=0)
    shutil.rmtree(tmp_path / "first")
    assert runs.load(str(tmp_path / "second"))[0].T == 4


def test_resuming_names_what_changed(qwen, tmp_path):
    examples, resume = write_awkward_examples(tmp_path), ["--resume", "--out", tmp_path / "run"]
    train_until(1, *tiny_flags(qwen, examples), "--out", tmp_path / "run")
    with pytest.raises(UserError, match="has not finished"):
        runs.load(str(tmp_path / "run"))
    with pytest.raises(UserError, match="--seed was 0 and is now 1; --lr was 0.001 and is now 0.5"):
        call(train, *resume, "--lr", 0.5, "--seed", 1)
    for path, what in ((examples, "examples"), (tmp_path / "0-0.png", "images")):
        original = path.read_bytes()
        path.write_bytes(original + b"\n")
        with pytest.raises(UserError, match=f"the {what} of .*examples.jsonl have changed"):
            call(train, *resume)
        path.write_bytes(original)
    call(train, *resume, "--data", examples.rename(tmp_path / "moved.jsonl"), "--token-budget", 100)
    assert [record["step"] for record in metrics_of(tmp_path / "run")] == [1, 2, 3]


@pytest.mark.parametrize(("save_every", "cause"), [(1, "could not save step 2"), (0, "could not write the model")])
def test_a_full_disk_leaves_the_last_checkpoint_good(qwen, examples, tmp_path, save_every, cause):
    flags, folder = tiny_flags(qwen, examples), tmp_path / "run"
    call(train, *flags, "--out", tmp_path / "whole")
    train_until(1, *flags, "--out", folder)
    with full_disk(300_000), pytest.raises(UserError, match=cause):
        call(train, "--resume", "--out", folder, "--save-every", save_every)
    assert os.listdir(folder / "checkpoints") == ["step-1"]
    call(train, "--resume", "--out", folder)
    torch.testing.assert_close(weights_of(folder), weights_of(tmp_path / "whole"), rtol=0, atol=0)


def test_a_loss_that_is_not_finite_names_its_example_and_is_not_saved(poisoned, tmp_path):
    flags = [*tiny_flags(*poisoned), "--steps", 30, "--batch-size", 2, "--held-out", 0, "--save-every", 1]
    with pytest.raises(UserError, match=r"not saved: .*examples.jsonl, line 8 \(id 'e7'\)$"):
        call(train, *flags, "--out", tmp_path / "run")
    assert os.listdir(tmp_path / "run/checkpoints") == [f"step-{len(metrics_of(tmp_path / 'run'))}"]


def test_a_gradient_that_is_not_finite_changes_no_weight():
    model = torch.nn.Linear(1, 1, bias=False)
    model.weight.data.zero_()
    engine = OneProcess(model, torch.optim.AdamW(model.parameters()), clip=1, device=torch.device("cpu"))
    engine.backward(model.weight.sqrt().sum())
    engine.step()
    assert (engine.was_step_applied(), engine.get_global_grad_norm(), model.weight.item()) == (False, float("inf"), 0)


def test_workers_need_no_open_file_for_each_image(qwen, examples):
    loader = make_loader(qwen, examples, batch_size=19, steps=4, workers=1)
    tower = make_model(qwen, T=4).tower
    loader.prompter.cache = tower.open_cache(loader.prompter.preprocessing())
    tower([image for micro in loader.micro_batches(loader.train, 4, "") for image in micro.batch.images])
    images = [picture for step in loader.training(0) for micro in step for picture in micro.batch.images]
    assert images and not any(picture.tokens.is_shared() for picture in images)


def test_damaged_or_missing_weights_are_refused(qwen, tmp_path):
    file = shutil.copytree(qwen, tmp_path / "model") / "model.safetensors"
    save_file({name: w for name, w in load_file(f"{qwen}/model.safetensors").items() if "lm_head" not in name}, file)
    with pytest.raises(UserError, match="weights are missing, such as lm_head.weight"):
        runs.load(str(file.parent))
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(UserError, match="weights are damaged"):
        runs.load(str(file.parent))


def test_a_run_of_format_1_opens():
    run = finished_run(ROOT / "tests/format-1")
    assert (run.config.mode, run.config.latent_steps, run.config.regformer_width) == ("regular", 4, 64)
    assert (run.config.head, run.config.visual_layer) == ("paper", 0)  # its run.json names neither
    assert run.relations == ["has attribute", "above", "below", "left of", "right of"]


def test_a_run_from_a_later_format_is_refused(tmp_path):
    (tmp_path / "run.json").write_text('{"format": 5}')
    with pytest.raises(UserError, match="format 5"):
        runs.load(str(tmp_path))


@pytest.mark.parametrize(
    ("ranks", "kills"),
    [(0, 2), pytest.param(0, 20, marks=pytest.mark.slow), pytest.param(2, 20, marks=pytest.mark.slow)],
)
def test_kill_9_at_random_moments_changes_nothing(qwen, examples, tmp_path, ranks, kills):
    rng, folder = random.Random(ranks), tmp_path / "killed"
    flags = [*tiny_flags(qwen, examples), "--steps", 6 * kills + 10, "--batch-size", 3, "--save-every", 2]
    finish(fork("train.py", *flags, "--out", tmp_path / "whole", ranks=ranks))
    moments = Counter()

    def is_saving():
        return any(folder.glob("checkpoints/*partial"))

    for kill in range(kills):
        done = steps_done(folder)
        process = fork("train.py", *flags, "--out", folder, *(["--resume"] if kill else []), ranks=ranks)
        wait_for_step(process, folder, done + 2)
        family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
        if kill % 2:
            time.sleep(rng.uniform(0, 0.15))
        else:
            wait_until(process, lambda: not is_saving())
            wait_until(process, is_saving)
            time.sleep(rng.uniform(0, 0.01))
        for member in reversed(family):
            member.kill()
        finish(process, fails=True)
        moments["during a save" if is_saving() else "between saves"] += 1
    print(dict(moments))
    finish(fork("train.py", "--resume", "--out", folder, ranks=ranks))
    torch.testing.assert_close(weights_of(folder), weights_of(tmp_path / "whole"), rtol=0, atol=0)
    assert metrics_of(folder) == metrics_of(tmp_path / "whole")


@pytest.mark.parametrize("checkpointing", [False, True])
def test_on_a_cpu_bfloat16_gives_the_gradient_of_float32(smol, examples, checkpointing):
    """The two take different attention kernels over a short prompt."""
    half, full = make_model(smol, 4, checkpointing, torch.bfloat16), make_model(smol, 4)
    full.load_state_dict(half.state_dict())  # the same rounded weights
    (micro,) = make_loader(smol, examples).micro_batches(range(6), 4, "")
    gradients = []
    for model in (half, full):
        engine = OneProcess(model, torch.optim.SGD(model.parameters()), 0, torch.device("cpu"))
        sum(train.forward(engine, micro, Config()).values()).sum().backward()
        gradients.append(torch.cat([p.grad.float().flatten() for p in model.loop.parameters()]))
    assert (gradients[0] - gradients[1]).norm() < 0.05 * gradients[1].norm()
