"""What a run on rented GPUs depends on, as far as a CPU can show it."""

import importlib
import os
import signal
import sys
import time
from pathlib import Path
from unittest.mock import Mock

import psutil
import pytest
import torch
from packaging.requirements import Requirement

import train
from common.console import UserError
from common.machine import Machine, choose_machine
from tests.fixtures import make_model, metrics_of, photo, tiny_flags, write_lines
from tests.launching import ROOT, call, finish, fork, free_port, launch, start_process, wait_for_step


@pytest.mark.parametrize(
    ("cuda", "visible", "cause"),
    [(None, "0", "built without CUDA"), ("13.0", "", "CUDA_VISIBLE_DEVICES"), ("13.0", "0", "13.0, says: The driver")],
)
def test_the_papers_preset_does_not_fall_back_to_a_cpu(monkeypatch, cuda, visible, cause):
    def too_old():
        raise RuntimeError("The driver is too old. Please update it.")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", too_old)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.delenv("DS_ACCELERATOR", raising=False)
    with pytest.raises(UserError, match=f"needs a GPU, and .*{cause}"):
        call(train)
    with pytest.raises(UserError, match="no such file of examples"):
        call(train, "--allow-cpu", "--data", "absent.jsonl")


@pytest.mark.parametrize(
    ("capability", "flags", "chosen"),
    [
        ((9, 0), {}, ("cuda", "bfloat16")),
        ((8, 0), {"dtype": "float32"}, ("cuda", "float32")),
        ((8, 6), {"device": "cuda:1"}, ("cuda:1", "bfloat16")),
        ((8, 0), {"device": "cpu"}, ("cpu", "float32")),
        ((7, 5), {}, ("cuda", "float32")),  # a T4
        ((7, 5), {"dtype": "bfloat16"}, ("cuda", "bfloat16")),
        ((7, 0), {}, ("cpu", "float32")),  # a V100, for which the wheel has no kernels
    ],
)
def test_the_device_and_precision_suit_the_card(monkeypatch, capsys, capability, flags, chosen):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda *_: "card")
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_80", "sm_90a", "compute_120"])
    assert tuple(map(str, choose_machine(**flags))) == chosen
    assert ("no kernels for the card" in capsys.readouterr().err) == (capability == (7, 0))


@pytest.mark.parametrize("has_a_gpu", [True, False])
def test_falling_back_to_the_cpu_of_a_machine_with_a_gpu_says_why(monkeypatch, capsys, tmp_path, has_a_gpu):
    too_old = RuntimeError("The NVIDIA driver on your system is too old (found version 12040). Please update it.")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", Mock(side_effect=too_old))
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    if has_a_gpu:
        (tmp_path / "nvidia-smi").touch(0o755)
    assert choose_machine("cpu") == choose_machine()
    said = capsys.readouterr().err
    assert said.count("too old (found version 12040); docs/reproduce.md") == len(said.splitlines()) == has_a_gpu


@pytest.mark.parametrize("script", ["train", "infer --question ?", "eval", "bench", "ablate"])
@pytest.mark.parametrize("device", ["cuda", "abacus"])
def test_every_command_takes_a_device_and_names_one_that_it_cannot_use(script, device, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name, *flags = script.split()
    with pytest.raises(UserError, match=f"^--device {device}: "):
        call(importlib.import_module(name), *flags, "--device", device, "--dtype", "float32")


def test_deepspeed_is_not_required_where_it_cannot_be_built():
    lines = (line.split("#")[0] for line in (ROOT / "requirements.txt").read_text().splitlines())
    (marker,) = (Requirement(line).marker for line in lines if line.startswith("deepspeed"))
    assert [marker.evaluate({"sys_platform": name}) for name in ("linux", "win32")] == [True, False]


HANG = """
import datetime, time
from common import machine

machine.TIMEOUT = datetime.timedelta(seconds=20)
import train
from training import start

record, forward = start.record, train.forward
start.record = lambda *given: (time.sleep(25), record(*given))  # the first rank is slow before training
train.forward = lambda *given: time.sleep(3600 * machine.this_rank()) or forward(*given)  # and then the second hangs
train.main()
"""


@pytest.mark.slow
def test_ranks_wait_out_a_slow_start_but_not_a_hang(qwen, examples, tmp_path, monkeypatch):
    (tmp_path / "hang.py").write_text(HANG)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    process = launch(tmp_path / "hang.py", *tiny_flags(qwen, examples), "--out", tmp_path / "run", ranks=2)
    _, err = finish(process, fails=True)
    assert "ZeRO-3 over 2 ranks" in err and "Timed out waiting 20000ms" in err


LATE_THREAD = """
import runpy, time, weakref
import torch, torch.distributed as dist

all_gather_object, used = dist.all_gather_object, []

def noting_the_group(values, value, group=None):
    all_gather_object(values, value, group)
    used.append(group)

def free_slowly():
    for _ in range(200):
        time.sleep(0.01)

dist.all_gather_object = noting_the_group
try:
    runpy.run_module("{script}", run_name="__main__")
finally:
    message = torch.zeros(1)
    weakref.finalize(message, free_slowly).atexit = False
    time.sleep(dist.get_rank())  # so that rank 0 lets go of its message before gloo's thread does
    dist.all_reduce(message, group=used[-1], async_op=True)
    del message
    used.clear()
    time.sleep(1.5)
"""


@pytest.mark.slow
@pytest.mark.parametrize(("script", "refused"), [("train", False), ("train", True), ("eval", False)])
def test_a_rank_that_has_ended_does_not_abort(run, qwen, examples, tmp_path, monkeypatch, script, refused):
    """On a busy machine, gloo's thread may still be freeing the last message when Python exits. Here it always is."""
    (tmp_path / "late.py").write_text(LATE_THREAD.format(script=script))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    if script == "train":
        flags, config = tiny_flags(qwen, examples), "ds_zero3.json"
    else:
        flags, config = ["--checkpoint", run, "--max-new-tokens", 2], None
    out = tmp_path if refused else tmp_path / "out"
    _, err = finish(launch(tmp_path / "late.py", *flags, "--out", out, ranks=2, config=config), fails=refused)
    assert "terminate called" not in err and "Traceback" not in err and ("it is in use" in err) == refused


def test_cudnn_attention_is_off_wherever_a_model_is_made(qwen):
    torch.backends.cuda.enable_cudnn_sdp(True)
    make_model(qwen, T=4)
    assert not torch.backends.cuda.cudnn_sdp_enabled()


def test_a_killed_run_leaves_no_process(qwen, tmp_path):
    photo(0, (560, 560)).save(tmp_path / "x.png")  # a batch of these fills a worker's pipe
    examples = write_lines(tmp_path / "e.jsonl", [{"id": 1, "images": ["x.png"], "question": "?", "answer": "!"}])
    flags = "--mode", "sft", "--max-visual-tokens", 400, "--batch-size", 1, "--steps", 10_000, "--workers", 2
    process = fork("train.py", *tiny_flags(qwen, examples), *flags, "--out", tmp_path / "run")
    wait_for_step(process, tmp_path / "run", 3)
    workers = psutil.Process(process.pid).children()
    os.kill(process.pid, signal.SIGKILL)

    def is_alive(worker):
        return worker.is_running() and worker.status() != psutil.STATUS_ZOMBIE

    deadline = time.monotonic() + 30
    while any(map(is_alive, workers)) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert len(workers) == 2 and not any(map(is_alive, workers))


@pytest.mark.parametrize(
    ("tasks", "gpus", "refused"), [("4", 1, True), ("4(x2)", 2, True), ("4(x2),3", 1, True), ("4(x2),2", 2, False)]
)
def test_every_task_stops_if_srun_hides_its_nodes_other_gpus(monkeypatch, tasks, gpus, refused):
    monkeypatch.setattr("training.start.choose_machine", lambda *_: Machine(torch.device("cuda"), "bfloat16"))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr("training.launch.ranks_from_slurm", Mock(side_effect=UserError("it goes on")))
    for name, value in (("STEP_NODELIST", "node1"), ("STEP_TASKS_PER_NODE", tasks), ("LOCALID", "0")):
        monkeypatch.setenv(f"SLURM_{name}", value)
    with pytest.raises(UserError, match="no --gpus-per-task" if refused else "it goes on"):
        call(train, "--config", "ds_zero3.json")


SRUN = """#!/bin/bash
# As SLURM's srun starts a step: `srun -n TASKS --export=... COMMAND`.
export SLURM_NTASKS=$2 SLURM_JOB_ID=7 SLURM_STEP_NODELIST='node[1]'
shift 3
SLURM_PROCID=1 SLURM_LOCALID=1 "$@" &
SLURM_PROCID=0 SLURM_LOCALID=0 "$@" && wait $!
"""


@pytest.mark.slow
def test_deepspeeds_slurm_launcher(qwen, examples, tmp_path, monkeypatch):
    """With stand-ins for SLURM's own commands."""
    for name, text in (("srun", SRUN), ("sinfo", "#!/bin/sh\n"), ("scontrol", "#!/bin/sh\necho 127.0.0.1\n")):
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    (tmp_path / "hosts").write_text("localhost slots=2\n")
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("MASTER_PORT", str(free_port()))
    command = [Path(sys.executable).with_name("deepspeed"), "--launcher", "slurm", "--hostfile", tmp_path / "hosts"]
    command += ["--force_multi", "--no_ssh_check", "--master_addr", "127.0.0.1", ROOT / "train.py"]
    flags = "--config", ROOT / "ds_zero3.json", *tiny_flags(qwen, examples), "--out", tmp_path / "run"
    assert "ZeRO-3 over 2 ranks" in finish(start_process(*command, *flags))[1]
    assert len(metrics_of(tmp_path / "run")) == 3
