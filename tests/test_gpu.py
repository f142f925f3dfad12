"""The method on CUDA, held against the oracle in float32 on the CPU. `make test-gpu` runs these.

Without a GPU, the slow tests rehearse those on the CPU that need nothing of CUDA's.
"""

import json
import os
import sys

import pytest
import torch

import eval as evaluate
import infer
import train
from config import Config
from test_regular import oracle_losses, question_batch, spoken, stock_inputs
from tests.fixtures import RELATIONS, make_loader, make_model, read_lines, tiny_flags, write_lines, write_qwen35
from tests.launching import ROOT, call, finish, free_port, interrupt, start_process
from training.one_process import OneProcess

pytestmark = pytest.mark.slow
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(scope="module")
def qwen35(tmp_path_factory):
    """With the usual tiny one's large weights, even the stock model's gradient is 19% off in bfloat16."""
    return write_qwen35(tmp_path_factory.mktemp("qwen35"), initializer_range=0.02)


def relative_error(ours, theirs):
    return ((ours.float().cpu() - theirs.float().cpu()).norm() / theirs.float().norm().cpu()).item()


def gradient_of(module):
    return torch.cat([p.grad.flatten() for p in module.parameters()])


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-3), (torch.bfloat16, 0.05)])
def test_losses_and_gradients_are_the_oracles(base, examples, dtype, tolerance):
    loader = make_loader(base, examples, assign="ordered")
    model, plain = make_model(base, T=4, checkpointing=True, dtype=dtype), make_model(base, T=4)
    plain.load_state_dict(model.state_dict())  # the same rounded weights
    theirs = torch.stack([oracle_losses(plain, loader, i, RELATIONS) for i in range(6)]).mean(0)
    theirs.sum().backward()

    (micro,) = loader.micro_batches(range(6), 4, "")
    losses = train.forward(OneProcess(model, torch.optim.SGD(model.parameters()), 0, DEVICE), micro, Config())
    ours = torch.stack([losses[name].mean() for name in ("ans", "rel", "attn")])
    ours.sum().backward()
    parts = ("embed", "loop", "lm_head", "regformer")
    errors = {part: relative_error(*(gradient_of(getattr(m, part)) for m in (model, plain))) for part in parts}
    print(f"losses: {relative_error(ours, theirs):.1e}; gradients: {errors}")
    assert ours.tolist() == pytest.approx(theirs.tolist(), rel=tolerance / 5)
    assert all(error < tolerance for error in errors.values())


@torch.no_grad()
def test_without_latent_steps_the_logits_are_the_stock_models(base, examples):
    loader, model = make_loader(base, examples, mode="sft"), make_model(base, T=0, dtype=torch.bfloat16).to(DEVICE)
    (micro,) = loader.micro_batches(range(4), 0, "")
    each = model(micro.batch.to(DEVICE)).logits.split(micro.batch.is_answer.sum(-1).tolist())
    stock = make_model(base, T=0).backbone.stock
    for i, ours in zip(micro.examples, each, strict=True):
        stock.model.rope_deltas = None
        assert relative_error(ours, stock(**stock_inputs(loader, i, spoken(loader, i))).logits[0, -len(ours) :]) < 0.05


def test_latent_steps_do_not_depend_on_the_batch(base, examples):
    loader, model = make_loader(base, examples), make_model(base, T=4, dtype=torch.bfloat16).to(DEVICE)
    together = model.generate(question_batch(loader, range(4)).to(DEVICE), 2).z
    for i in range(4):
        assert relative_error(together[i], model.generate(question_batch(loader, [i]).to(DEVICE), 2).z[0]) < 0.05


@pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU, and `make test-gpu`")
@pytest.mark.parametrize("config", [None, "ds_zero3.json", "ds_zero3_low_memory.json"])
def test_a_stopped_and_resumed_run_learns_the_answers_and_where_to_look(qwen, examples, tmp_path, capsys, config):
    six, run = write_lines(examples.with_name("six.jsonl"), read_lines(examples)[:6]), tmp_path / "run"
    command = [sys.executable, ROOT / "train.py"]
    if config:  # what the `deepspeed` command runs, on one GPU
        launcher = ["-m", "deepspeed.launcher.runner", "--master_port", free_port()]
        command = [sys.executable, *launcher, ROOT / "train.py", "--config", ROOT / config]
    one_gpu = os.environ | {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}
    flags = [*tiny_flags(qwen, six), "--dtype", "bfloat16", "--steps", 120, "--batch-size", 6, "--held-out", 0]
    flags += ["--lr", 3e-3, "--regformer-lr", 1e-2, "--assign", "ordered", "--workers", 1]
    interrupt(start_process(*command, *flags, "--out", run, env=one_gpu), run)
    finish(start_process(*command, "--resume", "--out", run, env=one_gpu))
    assert [record["step"] for record in read_lines(run / "metrics.jsonl") if "peak_gb" in record] == [*range(1, 121)]

    call(evaluate, "--checkpoint", run, "--data", six, "--out", tmp_path, "--json", "--intervene", "all")
    scores = json.loads(capsys.readouterr().out)["conditions"][0]
    assert scores["accuracy"] == scores["grounding"] == scores["triplet_recall"] == 100
    first = read_lines(six)[0]
    asked = ["--image", six.parent / first["images"][0], "--question", first["question"]]
    call(infer, "--checkpoint", run, *asked, "--probe", tmp_path / "probe.png")
    assert capsys.readouterr().out.strip() == first["answer"]
