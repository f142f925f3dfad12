"""ZeRO-3 on CPU ranks, held against one plain process."""

import json
import os
import re
import signal

import pytest
import torch
from transformers import AutoModelForImageTextToText

import train
from backbones.decoder import KEPT_POSITIONS
from common.console import UserError
from config import Config
from experiments import workload
from tests.fixtures import metrics_of, read_lines, tiny_flags, weights_of, write_awkward_examples, write_lines
from tests.launching import (
    ROOT,
    call,
    finish,
    fork,
    interrupt,
    launch,
    wait_for_step,
)
from training.launch import read_settings


def assert_same_update(ours, theirs, start, tolerance=1e-3):
    """For the backbone and for ReGFormer, the runs differ by at most this share of what training changed."""
    ours, theirs, start = weights_of(ours), weights_of(theirs), weights_of(start)
    assert ours.keys() == theirs.keys()
    for file in {name.split("/")[0] for name in ours}:
        names = [name for name in ours if name.startswith(f"{file}/")]
        error, update = (torch.cat([(w[n] - theirs[n]).flatten() for n in names]).norm() for w in (ours, start))
        print(f"{file}: {error / update:.1e} of the update")
        assert error <= tolerance * update and update > 0


def train_plainly(flags, folder):
    """One process and one micro-batch a step. Returns the run, and one that holds the starting weights."""
    call(train, *flags, "--token-budget", 10_000, "--out", folder / "plain")
    call(train, *flags, "--steps", 1, "--lr", 0, "--regformer-lr", 0, "--out", folder / "start")
    return folder / "plain", folder / "start"


# A budget of 1 runs each example alone, so a rank meets micro-batches with no image or no target, and with 5 examples
# a step one rank has none left. 19 examples are trained on, so step 4 runs over into the next pass.
@pytest.mark.parametrize(
    ("backbone", "ranks", "settings", "config"),
    [
        pytest.param("qwen", 1, "--batch-size 4", "ds_zero3.json", marks=pytest.mark.slow),
        ("qwen", 2, "--batch-size 4", "ds_zero3.json"),
        ("qwen", 2, "--token-budget 1 --workers 1 --eval-every 2 --vary-latent-steps", "ds_zero3.json"),
        ("tied", 2, "--token-budget 1 --mode sft", "ds_zero3.json"),
        ("qwen", 2, "--token-budget 200 --mode text", "ds_zero3.json"),
        pytest.param(
            "qwen3",
            2,
            "--token-budget 1 --lora 4 --assign matched --keep-every 3",
            "ds_zero3.json",
            marks=pytest.mark.slow,
        ),
        pytest.param("qwen35", 2, "--token-budget 200 --steps 3", "ds_zero3.json", marks=pytest.mark.slow),
        pytest.param("qwen35", 2, "--token-budget 200 --lora 4", "ds_zero3_low_memory.json", marks=pytest.mark.slow),
        pytest.param("qwen35", 2, "--token-budget 200 --steps 3", "ds_zero3_low_memory.json", marks=pytest.mark.slow),
        pytest.param("smol2", 2, "--token-budget 1 --cache-images", "ds_zero3.json", marks=pytest.mark.slow),
        ("smol", 2, "--token-budget 1 --cache-images --head similarity --visual-layer 1", "ds_zero3.json"),
        pytest.param(
            "qwen",
            2,
            "--token-budget 1 --vary-latent-steps --keep-every 2",
            "ds_zero3_low_memory.json",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "qwen", 2, "--token-budget 1 --visual-layer 1", "ds_zero3_low_memory.json", marks=pytest.mark.slow
        ),
        pytest.param("qwen", 4, "--token-budget 1", "ds_zero3.json", marks=pytest.mark.slow),
    ],
)
def test_sharded_training_equals_one_process(request, examples, tmp_path, backbone, ranks, settings, config):
    base = request.getfixturevalue(backbone)
    flags = [*tiny_flags(base, examples), "--steps", 5, *settings.split()]
    finish(fork("train.py", *flags, "--out", tmp_path / "zero", ranks=ranks, config=config))
    plain, start = train_plainly(flags, tmp_path)
    assert_same_update(tmp_path / "zero", plain, start)
    for ours, theirs in zip(metrics_of(tmp_path / "zero"), metrics_of(plain), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-3)  # Adam hides a gradient of the wrong scale; its norm does not
    if "--lora" not in settings:
        assert {name for name in weights_of(tmp_path / "zero") if "regformer" not in name} == weights_of(base).keys()
        options = {"output_loading_info": True, "trust_remote_code": True}
        _, report = AutoModelForImageTextToText.from_pretrained(tmp_path / "zero", **options)
        assert not any(report.values())


def test_the_model_loads_in_shards_and_rotary_frequencies_stay_float32(qwen, examples, tmp_path):
    flags = [*tiny_flags(qwen, examples), "--dtype", "bfloat16", "--out", tmp_path / "run"]
    finish(fork("tests/inspect_shards.py", *flags, ranks=2))


@pytest.mark.parametrize("ranks", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_bfloat16_keeps_updates_that_are_too_small_for_it(qwen, examples, tmp_path, ranks):
    flags = [*tiny_flags(qwen, examples), "--steps", 40, "--lr", 1e-5, "--warmup", 1, "--batch-size", 2]
    finish(fork("train.py", *flags, "--dtype", "bfloat16", "--out", tmp_path / "half", ranks=ranks))
    call(train, *flags, "--out", tmp_path / "full")
    name = "model/model.layers.0.mlp.up_proj.weight"
    start, half, full = (weights_of(run)[name].bfloat16() for run in (qwen, tmp_path / "half", tmp_path / "full"))
    coarse = start.abs() > 2**-6  # bfloat16's spacing here is over 1e-4, so no one step could move these weights
    moved, should_move = ((w != start)[coarse].float().mean() for w in (half, full))
    assert moved > 0.02 and moved > 0.3 * should_move


@pytest.mark.slow
@pytest.mark.parametrize(("start", "ranks"), [(fork, 0), (launch, 2)], ids=["python", "deepspeed"])
def test_signals_save_and_resuming_is_bit_identical(qwen, examples, tmp_path, start, ranks):
    flags = [*tiny_flags(qwen, examples), "--steps", 30 if ranks else 60, "--batch-size", 2]
    flags += ["--dtype", "bfloat16", "--workers", 1, "--save-every", 0, "--vary-latent-steps"]
    finish(fork("train.py", *flags, "--out", tmp_path / "whole", ranks=ranks))
    folder, step = tmp_path / "broken", 0
    # Ctrl-C and a scheduler signal every process; `kill` signals only the command.
    for send, number in ((os.killpg, signal.SIGINT), (os.killpg, signal.SIGTERM), (os.kill, signal.SIGTERM)):
        process = start("train.py", *flags, "--out", folder, *(["--resume"] if step else []), ranks=ranks)
        wait_for_step(process, folder, step + 2)
        send(process.pid, number)
        _, err = finish(process, fails=True)
        step = metrics_of(folder)[-1]["step"]
        assert f"stopped and saved at step {step}" in err
        assert [path.name for path in (folder / "checkpoints").iterdir()] == [f"step-{step}"]
    finish(fork("train.py", "--resume", "--out", folder, ranks=ranks))
    torch.testing.assert_close(weights_of(folder), weights_of(tmp_path / "whole"), rtol=0, atol=0)
    assert metrics_of(folder) == metrics_of(tmp_path / "whole")


@pytest.mark.slow
@pytest.mark.parametrize(("before", "after", "settings"), [(2, 1, "--vary-latent-steps"), (1, 2, "--lora 4")])
def test_resuming_on_another_number_of_ranks(qwen, examples, tmp_path, before, after, settings):
    flags, folder = [*tiny_flags(qwen, examples), "--steps", 12, *settings.split()], tmp_path / "zero"
    interrupt(fork("train.py", *flags, "--out", folder, ranks=before), folder)
    assert "converting" in finish(fork("train.py", "--resume", "--out", folder, ranks=after))[1]
    assert_same_update(folder, *train_plainly(flags, tmp_path))


@pytest.mark.slow
def test_an_error_on_one_rank_ends_all_with_its_cause(qwen, tmp_path):
    examples = write_awkward_examples(tmp_path)
    flags = [*tiny_flags(qwen, examples), "--steps", 10_000, "--held-out", 0, "--workers", 1]
    process = launch("train.py", *flags, "--out", tmp_path / "run", ranks=2)
    wait_for_step(process, tmp_path / "run", 1)
    (tmp_path / "0-0.png").unlink()
    assert "0-0.png: the image changed or went missing" in finish(process, fails=True)[1]


def test_a_loss_that_is_not_finite_on_one_rank_stops_all(poisoned, tmp_path):
    flags = [*tiny_flags(*poisoned), "--steps", 10, "--held-out", 0, "--token-budget", 1, "--save-every", 1]
    _, err = finish(fork("train.py", *flags, "--out", tmp_path / "run", ranks=2), fails=True)
    assert err.count("the loss is not finite") == err.count("line 8 (id 'e7')") == 2
    steps = len(metrics_of(tmp_path / "run"))
    assert [path.name for path in tmp_path.glob("run/checkpoints/*")] == [f"step-{steps}"] * bool(steps)


@pytest.mark.slow
def test_zero_3_gathers_no_more_than_for_plain_fine_tuning(tmp_path):
    workload.write_model(tmp_path / "model", workload.SHAPES["tiny"])
    workload.write_examples(tmp_path / "examples.jsonl", 1, 64)
    inputs = tmp_path / "model", tmp_path / "examples.jsonl"
    out, _ = finish(fork("tests/count_gathered.py", *inputs, ranks=2, config=None, cwd=ROOT))
    ours, plain = map(float, re.search(r"gathered (\S+) against (\S+);", out).groups())
    print(f"model sizes gathered: {ours}, and {plain} for plain fine-tuning")
    assert 1 <= ours <= plain


@pytest.mark.parametrize("config", [pytest.param("ds_zero3_low_memory.json", marks=pytest.mark.slow), "ds_zero3.json"])
def test_one_rank_may_have_a_long_reply_while_the_other_has_a_short_one(qwen, tmp_path, config):
    """Only the long one is past what is kept without recomputing, and the ranks must still make the same gathers."""
    records = read_lines(write_awkward_examples(tmp_path, count=2))
    records[0]["answer"] = " red" * (KEPT_POSITIONS + 1)
    flags = [*tiny_flags(qwen, write_lines(tmp_path / "examples.jsonl", records)), "--batch-size", 2, "--held-out", 0]
    finish(fork("train.py", *flags, "--out", tmp_path / "zero", ranks=2, config=config))
    assert_same_update(tmp_path / "zero", *train_plainly(flags, tmp_path))


OF_OTHER_TRAINERS = {
    "bare": {"zero_optimization": {"stage": 3}},
    "auto": {
        **dict.fromkeys(("fp16", "bf16"), {"enabled": "auto"}),
        **dict.fromkeys(("train_micro_batch_size_per_gpu", "train_batch_size", "gradient_accumulation_steps"), "auto"),
        "gradient_clipping": "auto",
        "optimizer": {"type": "AdamW", "params": dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto")},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": "auto", "warmup_num_steps": "auto"}},
        "zero_optimization": {"stage": 3, "reduce_bucket_size": "auto", "stage3_param_persistence_threshold": "auto"},
    },
    "offload": {
        "zero_optimization": {"stage": 3, **dict.fromkeys(("offload_optimizer", "offload_param"), {"device": "cpu"})}
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("name", OF_OTHER_TRAINERS)
def test_another_trainers_json_trains_to_the_same_weights(qwen, examples, tmp_path, name):
    (tmp_path / "ds.json").write_text(json.dumps(OF_OTHER_TRAINERS[name]))
    flags = [*tiny_flags(qwen, examples), "--token-budget", 1, "--eval-every", 2]  # so that a rank may have no image
    _, err = finish(fork("train.py", *flags, "--out", tmp_path / "zero", ranks=2, config=tmp_path / "ds.json"))
    assert_same_update(tmp_path / "zero", *train_plainly(flags, tmp_path))
    assert "2 x CPU; ZeRO-3 over 2 ranks; float32" in err


def test_only_real_conflicts_are_refused_and_all_at_once(tmp_path):
    def read(**settings):
        (tmp_path / "ds.json").write_text(json.dumps(OF_OTHER_TRAINERS["auto"] | settings))
        return read_settings(tmp_path / "ds.json", Config(dtype="bfloat16"), ranks=4)

    papers = {"train_batch_size": 64, "train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 16}
    assert read(**papers, gradient_clipping=1.0, bf16={"enabled": True}, fp16={"enabled": False}) == read()
    others = {"optimizer": {"type": "Lamb", "params": {"lr": 1}}, "scheduler": {"params": {"warmup_num_steps": 5}}}
    with pytest.raises(UserError) as refusal:
        read(**papers | others | {"gradient_accumulation_steps": 2}, gradient_clipping=0.5, fp16={"enabled": True})
    for cause in ("--clip", "--lr makes it 1e-05", "fp16.enabled", "1 x 2 on each of 4", "Lamb", "--warmup"):
        assert cause in str(refusal.value)
