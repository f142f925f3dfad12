"""On a cluster: a job that is warned, killed and requeued, odd mounts, and nodes that cannot reach the hub."""

import errno
import fcntl
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import pytest
import torch
from huggingface_hub._tree_cache import TreeCacheEntry, write_tree_cache
from PIL import Image
from transformers import AutoModelForImageTextToText

import prepare
import runs
import train
from common.console import UserError
from common.hub import fetch
from tests.fixtures import (
    SHARED,
    metrics_of,
    photo,
    put_on_hub,
    tiny_flags,
    train_until,
    weights_of,
    write_awkward_examples,
)
from tests.launching import (
    ON_ONE_CPU,
    ROOT,
    call,
    finish,
    fork,
    interrupt,
    launch,
    start_process,
    steps_done,
    wait_for_step,
    wait_until,
)


def assert_same_run(ours, theirs):
    torch.testing.assert_close(weights_of(ours), weights_of(theirs), rtol=0, atol=0)
    assert metrics_of(ours) == metrics_of(theirs)


# One command that starts a run and goes on with it


def test_one_line_starts_goes_on_and_finds_the_run_finished(run, qwen, examples, tmp_path, capsys):
    (log := tmp_path / "slurm-7.out").write_text("SLURM's")
    line = *tiny_flags(qwen, examples), "--resume-or-start", "--out", tmp_path
    train_until(2, *line)
    assert f"saved {tmp_path}/checkpoints/step-2 in " in capsys.readouterr().err.split("saving step 2")[1]
    call(train, *line)
    assert "going on from step 2" in capsys.readouterr().err
    with pytest.raises(SystemExit) as stop:
        call(train, *line)
    assert stop.value.code == 0 and log.read_text() == "SLURM's"
    assert_same_run(tmp_path, run)


def assert_has_finished(*line):
    with pytest.raises(SystemExit) as stop:
        call(train, *line)
    assert stop.value.code == 0


def without(line, flag):
    return [*line[: line.index(flag)], *line[line.index(flag) + 2 :]]


@pytest.mark.parametrize("finished", [False, True])
def test_a_run_does_not_pass_for_the_one_that_another_line_asks_for(qwen, examples, tmp_path, monkeypatch, finished):
    monkeypatch.chdir(tmp_path)
    line = [*tiny_flags(qwen, examples), "--mode", "sft", "--lora", 4, "--seed", 1, "--resume-or-start", "--out", "run"]
    call(train, *line) if finished else train_until(1, *line)
    for flag in ("--mode", "--lora", "--seed", "--lr", "--steps", "--model", "--preset"):
        with pytest.raises(UserError, match=f"with other settings: .*{flag} was"):
            call(train, *without(line, flag))
    with pytest.raises(UserError, match="--seed was 1 and is now 2"):
        call(train, *line, "--seed", 2)
    Path("data").mkdir()
    write_awkward_examples(Path("data"), count=10).rename("data/train.jsonl")
    with pytest.raises(UserError, match="examples .*of data/train.jsonl have changed"):
        call(train, *without(line, "--data"))

    for flag in ("--dtype", "--workers", "--save-every"):  # these suit the machine, so the run keeps its own
        line = without(line, flag)
    assert_has_finished(*line) if finished else call(train, *line)
    assert runs.Run.read("run").config.save_every == 400
    assert_has_finished("--resume", "--out", "run")


@pytest.mark.parametrize("changed", ["examples", "images", "model"])
def test_a_finished_runs_inputs_may_move_but_not_change(qwen, tied, tmp_path, changed):
    (inputs := tmp_path / "inputs").mkdir()
    examples, base = write_awkward_examples(inputs), shutil.copytree(qwen, inputs / "base")
    rest = "--steps", 1, "--resume-or-start", "--out", tmp_path / "run"
    call(train, *tiny_flags(base, examples), *rest)
    moved = shutil.copytree(inputs, tmp_path / "moved")
    assert_has_finished(*tiny_flags(moved / "base", moved / examples.name), *rest)

    if changed == "examples":
        examples.write_text(examples.read_text().replace('"under"', '"beside"'))
    elif changed == "images":
        photo(999, Image.open(inputs / "0-0.png").size).save(inputs / "0-0.png")
    else:
        shutil.copytree(tied, base, dirs_exist_ok=True)
    with pytest.raises(UserError, match=f"the {changed} .* changed"):
        call(train, *tiny_flags(base, examples), *rest)


def test_the_same_line_goes_on_with_what_an_earlier_run_handed_down(qwen, examples, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    call(train, *tiny_flags(qwen, examples), "--lora", 4, "--latent-steps", 2, "--out", "first")
    line = *tiny_flags("first", examples), "--resume-or-start", "--out", "second"
    train_until(1, *line)
    train_until(2, *line)
    shutil.rmtree("first")
    call(train, *line)
    assert_has_finished(*line)
    assert runs.Run.read("second").config.latent_steps == 2


@pytest.mark.parametrize("name", ["lost+found", ".snapshot", ".nfs00000001", ".gitkeep", ".ipynb_checkpoints"])
def test_a_folder_that_holds_only_the_systems_files_is_free(qwen, examples, tmp_path, name):
    (tmp_path / name).mkdir(mode=0)
    call(train, *tiny_flags(qwen, examples), "--steps", 1, "--out", tmp_path)
    assert runs.Run.read(tmp_path).finished and (tmp_path / name).exists()
    (tmp_path / name).rmdir()


def test_a_run_that_lost_its_only_save_says_that_it_starts_again(qwen, examples, tmp_path, capsys):
    train_until(2, *tiny_flags(qwen, examples), "--out", tmp_path)
    (tmp_path / "checkpoints/step-2").rename(tmp_path / "checkpoints/.step-2.01234567.partial")
    call(train, "--resume", "--out", tmp_path)
    assert "starts again from step 0" in capsys.readouterr().err


def test_resume_or_start_needs_a_folder_that_is_a_runs_or_free(qwen, examples, tmp_path):
    line = *tiny_flags(qwen, examples), "--resume-or-start"
    with pytest.raises(UserError, match="needs --out"):
        call(train, *line)
    (tmp_path / "config.json").write_text("mine")
    with pytest.raises(UserError, match=r"in use \(it holds config.json\); choose another --out$"):
        call(train, *line, "--out", tmp_path)
    assert os.listdir(tmp_path) == ["config.json"]


COPY_AT_EVERY_CHANGE = """
import shutil, sys
from pathlib import Path
import train

folder, states, copying = Path(sys.argv[-1]), [], []

def copy(event, arguments):
    if event in ("open", "os.rename", "os.mkdir", "os.remove", "os.rmdir") and not copying:
        copying.append(True)
        if (names := sorted(folder.rglob("*"))) not in states:
            states.append(names)
            shutil.copytree(folder, folder.with_name(f"killed-{len(states)}"))
        copying.clear()

sys.addaudithook(copy)
train.main()
"""


@pytest.mark.slow
def test_the_same_line_recovers_from_a_kill_at_any_moment(qwen, examples, tmp_path, monkeypatch):
    """Each time that a file comes or goes, the folder is copied as a kill would have left it."""
    (tmp_path / "copying.py").write_text(COPY_AT_EVERY_CHANGE)
    (folder := tmp_path / "whole").mkdir()
    (folder / "slurm-7.out").touch()
    line = *tiny_flags(qwen, examples), "--steps", 1, "--save-every", 1, "--resume-or-start", "--out"
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    finish(launch(tmp_path / "copying.py", *line, folder))
    killed = sorted(tmp_path.glob("killed-*"))
    assert sum(not (copy / "run.json").exists() for copy in killed) > 10 and len(killed) > 30
    for copy in killed:
        try:
            call(train, *line, copy)
        except SystemExit as stop:
            assert stop.code == 0
        else:
            assert sorted(os.listdir(copy)) == sorted(os.listdir(folder))
        assert_same_run(copy, folder)


def test_a_second_trainer_is_refused_and_slurms_warning_saves(qwen, examples, tmp_path):
    line = *tiny_flags(qwen, examples), "--steps", 100_000, "--workers", 1, "--resume-or-start", "--out", tmp_path
    process = fork("train.py", *line)
    try:
        wait_for_step(process, tmp_path, 1)
        with pytest.raises(UserError, match="another process is training in it"):
            call(train, *line)
    finally:
        os.killpg(process.pid, signal.SIGUSR1)
    _, err = finish(process, fails=True)
    assert f"stopped and saved at step {steps_done(tmp_path)}" in err


@pytest.mark.slow
def test_a_trial_on_the_toys_data_is_never_the_default_model(qwen, examples, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("toy.scenes.SCENES", 5)
    call(train, *tiny_flags(qwen, "toy"), "--steps", 1, "--out", "out/trial")
    call(prepare, "export", "out/trial", "--out", "out/exported")
    with pytest.raises(UserError, match="no finished run"):
        runs.default_checkpoint(or_starter=False)


# The job script


@pytest.mark.slow
def test_the_job_is_warned_killed_and_requeued_and_ends_with_the_scores(qwen, examples, tmp_path):
    """With a stand-in for scontrol. As sbatch does, this runs a copy of the script, and appends to one log."""
    folder, requeued, replies = tmp_path / "run", tmp_path / "requeued", tmp_path / "replies"
    (tmp_path / "scontrol").write_text(f'#!/bin/sh\necho "$@" >> {requeued}\n')
    (tmp_path / "scontrol").chmod(0o755)
    script, log, job = shutil.copy(ROOT / "training/job.sh", tmp_path), folder / "slurm.out", str(os.getpid())
    folder.mkdir()
    flags = *tiny_flags(qwen, examples), "--steps", 60, "--batch-size", 2, "--save-every", 0
    environment = os.environ | ON_ONE_CPU | {"SLURM_JOB_ID": job, "LOCAL_SIZE": "2", "VIRTUAL_ENV": sys.prefix}
    environment["PATH"] = f"{tmp_path}:{Path(sys.executable).parent}:{os.environ['PATH']}"
    environment["EVAL_FLAGS"] = f"--max-new-tokens 2 --out {replies}"

    def start():
        with log.open("a") as file:
            return start_process(script, folder, *flags, env=environment, cwd=ROOT, stdout=file, stderr=file)

    def end(process):
        assert process.wait(timeout=600) == 0, log.read_text()
        return requeued.read_text().splitlines()

    wait_for_step(process := start(), folder, 2)
    process.send_signal(signal.SIGUSR1)
    assert end(process) == [f"requeue {job}"]
    saved = steps_done(folder)
    assert os.listdir(folder / "checkpoints") == [f"step-{saved}"] and "ZeRO-3 over 2 ranks" in log.read_text()

    wait_for_step(process := start(), folder, saved + 2)
    os.killpg(process.pid, signal.SIGKILL)  # the node fails
    process.wait()

    process = start()
    wait_until(process, lambda: "eval.py" in log.read_text())  # the launcher names what it is about to start
    process.send_signal(signal.SIGUSR1)
    assert len(end(process)) == 2 and log.read_text().count(f"going on from step {saved}") == 2

    assert len(end(start())) == 2
    assert "accuracy" in log.read_text().split("has already finished")[-1]
    assert [len(path.read_text().splitlines()) for path in replies.glob("*.jsonl")] == [4]
    finish(fork("train.py", *flags, "--out", tmp_path / "whole", ranks=2))
    assert_same_run(folder, tmp_path / "whole")


def start_job(folder, commands, *flags, **environment):
    """The job script in a folder of its own, with shell scripts that stand in for these commands."""
    (folder / "training").symlink_to(ROOT / "training")
    for name, text in commands.items():
        (folder / name).write_text(f"#!/bin/bash\n{text}\n")
        (folder / name).chmod(0o755)
    environment = {"PATH": f"{folder}:{os.environ['PATH']}", "SLURM_JOB_ID": "7"} | environment
    return start_process("training/job.sh", "run", *flags, env=environment, cwd=folder)


FINISHES = """mkdir -p run; echo '{"finished": true}' > run/run.json"""


@pytest.mark.parametrize(
    ("deepspeed", "restarts", "requeues"),
    [("exit 1", 0, False), ("kill -USR1 $PPID; exit 1", 0, True), ("kill -USR1 $PPID; exit 1", 20, False)],
)
def test_only_a_warned_job_is_requeued_and_not_for_ever(tmp_path, deepspeed, restarts, requeues):
    commands = {"deepspeed": f'echo "$@"; {deepspeed}', "scontrol": 'echo scontrol "$@"'}
    out, _ = finish(start_job(tmp_path, commands, SLURM_RESTART_COUNT=str(restarts)), fails=not requeues)
    assert ("scontrol requeue 7" in out) == requeues and "train.py" in out and "eval.py" not in out


@pytest.mark.parametrize(
    ("deepspeed", "scores"),
    [(FINISHES, True), (FINISHES.replace("true", "false"), False), ("exit 0", False), (f"{FINISHES}; exit 1", False)],
)
def test_the_job_scores_only_a_run_that_finished_without_an_error(tmp_path, deepspeed, scores):
    out, _ = finish(start_job(tmp_path, {"deepspeed": f'echo "$@"; {deepspeed}'}), fails=not scores)
    assert ("eval.py" in out) == scores


def test_the_job_scores_the_folder_that_it_trains_in(tmp_path):
    out, _ = finish(start_job(tmp_path, {"deepspeed": f'echo "$@"; {FINISHES}'}, "--out", "other"))
    training, scoring = out.splitlines()
    assert train.make_parser().parse_args(training.split("train.py")[1].split()).out == "run"
    assert "--checkpoint run " in scoring


NVIDIA_SMI = """
for uuid in $(tr , ' ' <<< "${1#--id=}"); do
    case $uuid in GPU-a) echo 2 ;; GPU-b) echo 5 ;; *) echo No devices were found; exit 6 ;; esac
done
"""


@pytest.mark.parametrize(
    ("visible", "seen"), [("GPU-a,GPU-b", "2,5 PCI_BUS_ID"), ("GPU-b", "5 PCI_BUS_ID"), ("3,4", "3,4 "), ("GPU-c", "")]
)
def test_deepspeed_is_given_the_jobs_own_gpus_by_number_and_a_port_of_its_own(tmp_path, visible, seen):
    deepspeed = f'echo "$1 $2 $CUDA_VISIBLE_DEVICES $CUDA_DEVICE_ORDER"; {FINISHES}'
    job = start_job(tmp_path, {"deepspeed": deepspeed, "nvidia-smi": NVIDIA_SMI}, CUDA_VISIBLE_DEVICES=visible)
    out, err = finish(job, fails=not seen)
    assert out.splitlines() == [f"--master_port 20007 {seen}"] * (2 if seen else 0)
    assert ("No devices were found" in err) == (not seen)


@pytest.mark.slow
def test_a_job_whose_launcher_is_killed_waits_for_the_save_and_scores_nothing(qwen, examples, tmp_path):
    """Under the real `deepspeed` command, which exits with status 0 then."""
    environment = os.environ | ON_ONE_CPU | {"LOCAL_SIZE": "1", "VIRTUAL_ENV": sys.prefix}
    environment["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    flags, log = [*tiny_flags(qwen, examples), "--steps", 100_000, "--save-every", 0], tmp_path / "slurm.out"
    with log.open("w") as file:
        job = start_process("training/job.sh", tmp_path, *flags, env=environment, cwd=ROOT, stdout=file, stderr=file)
    wait_for_step(job, tmp_path, 20)
    launcher = subprocess.check_output(["pgrep", "-s", str(job.pid), "-f", "deepspeed.launcher.launch"])
    os.kill(int(launcher), signal.SIGKILL)
    assert job.wait(timeout=600) == 1
    assert "stopped and saved" in log.read_text() and "eval.py" not in log.read_text()


# The manual's commands


def test_the_manuals_commands_suit_a_shared_node_and_follow_the_paper():
    manual = (ROOT / "docs/reproduce.md").read_text()
    launches = re.findall(r"(?m)^deepspeed .*", manual)
    assert launches and all("--master_port $PORT" in line for line in launches)
    conversions = re.findall(r"(?m)^python prepare.py [a-z]+ --root .*", manual)
    assert len(conversions) == 7 and all("--targets all" in line for line in conversions)
    (memory,) = re.findall(r"--mem=(\d+)G", (ROOT / "training/job.sh").read_text())
    assert set(re.findall(r"--mem (\d+)G", manual)) == {memory}


# Mounts


def failing(number, real=None, only_if=lambda *_: True):
    def call_or_fail(*arguments, **options):
        if only_if(*arguments):
            raise OSError(number, os.strerror(number))
        return real(*arguments, **options)

    return call_or_fail


def test_a_run_needs_no_chmod_no_flock_and_no_fsync_of_a_folder(run, qwen, examples, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "chmod", failing(errno.ENOTSUP))
    monkeypatch.setattr(fcntl, "flock", failing(errno.ENOLCK))
    monkeypatch.setattr(os, "fsync", failing(errno.EINVAL, os.fsync, only_if=os.path.isdir))
    train_until(1, *tiny_flags(qwen, examples), "--out", tmp_path)
    call(train, "--resume", "--out", tmp_path)
    assert_same_run(tmp_path, run)


@pytest.mark.parametrize("lacking", ["rename", "replace", "fsync", "utime"])
def test_a_mount_that_cannot_hold_a_run_is_refused_at_once(qwen, examples, tmp_path, monkeypatch, lacking):
    monkeypatch.setattr(os, lacking, failing(errno.ENOSYS))
    with pytest.raises(UserError, match="a run cannot be saved there .*not implemented"):
        call(train, *tiny_flags(qwen, examples), "--out", tmp_path / "out/run")
    assert not os.listdir(tmp_path)


def test_the_room_that_a_run_asks_for_is_what_its_saves_take(run, qwen, examples, tmp_path, monkeypatch, capsys):
    flags = *tiny_flags(qwen, examples), "--save-every", 1, "--resume-or-start", "--out"
    train_until(1, *flags, tmp_path / "begun")
    model, checkpoint = (
        sum(path.stat().st_size for path in folder.rglob("*.safetensors")) for folder in (run, tmp_path / "begun")
    )
    usage = shutil.disk_usage(tmp_path)

    def leave_free(size):
        monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=size))

    leave_free(0.95 * (2 * checkpoint + model))
    with pytest.raises(UserError, match="the run needs .* GB free"):
        call(train, *flags, tmp_path / "new")
    assert not (tmp_path / "new").exists()
    with pytest.raises(UserError, match="the run needs .* GB free"):  # it is too short to save unless it is stopped
        call(train, *flags, tmp_path / "new", "--save-every", 250)
    leave_free(checkpoint + model)
    call(train, *flags, tmp_path / "begun")

    call(train, *flags, tmp_path / "new", "--save-every", 0)
    assert "it may fail to save if it is stopped" in capsys.readouterr().err
    leave_free(0.9 * model)
    with pytest.raises(UserError, match="the run needs .* GB free"):
        call(train, *flags, tmp_path / "other", "--save-every", 0)


@pytest.mark.parametrize(
    "left",
    [
        "checkpoints/.step-3.01234567.partial/weights",
        "checkpoints/step-1/weights",
        "checkpoints/step-2/.universal.01234567.partial/weights",
        "kept/.step-3.01234567.partial/weights",
        "model.safetensors",
    ],
)
def test_a_disk_that_had_room_for_the_start_has_room_after_a_kill(run, qwen, examples, tmp_path, monkeypatch, left):
    def size_of(folder):
        return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())

    line = *tiny_flags(qwen, examples), "--save-every", 1, "--resume-or-start", "--out", tmp_path
    train_until(2, *line)
    model = sum(path.stat().st_size for path in run.glob("*.safetensors"))
    room, usage = size_of(tmp_path) + size_of(tmp_path / "checkpoints") + model, shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=room - size_of(tmp_path)))
    (tmp_path / left).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / left).write_bytes(bytes(model))
    call(train, *line)
    assert_same_run(tmp_path, run)


@pytest.mark.slow
def test_a_checkpoints_converted_copy_does_not_take_the_next_ones_room(qwen, examples, tmp_path):
    line = *tiny_flags(qwen, examples), "--steps", 100_000, "--save-every", 0, "--resume-or-start", "--out", tmp_path
    interrupt(fork("train.py", *line, ranks=2), tmp_path)
    process = fork("train.py", *line, ranks=1)
    try:
        wait_for_step(process, tmp_path, steps_done(tmp_path) + 1)
    finally:
        os.killpg(process.pid, signal.SIGKILL)
    assert "converting" in finish(process, fails=True)[1]
    assert [path.name for path in tmp_path.glob("checkpoints/*/*/")] == ["zero"]


@pytest.mark.slow
@pytest.mark.parametrize(("chmod", "works"), [(errno.EPERM, True), (errno.ENOTSUP, False)])
def test_deepspeed_on_a_mount_whose_calls_fail_in_the_c_library(qwen, examples, tmp_path, monkeypatch, chmod, works):
    if not (source := SHARED.parent / "cases/mount.c").exists() or not shutil.which("cc"):
        pytest.skip("the stand-in for a mount is not beside the project, or there is no compiler")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", tmp_path / "mount.so", source, "-ldl"], check=True)
    (mount := tmp_path / "mount").mkdir()
    faults = {"FS_ROOT": mount, "FS_CHMOD": chmod, "FS_DIRSYNC": errno.EINVAL, "FS_FLOCK": errno.ENOLCK}
    for name, value in (faults | {"LD_PRELOAD": tmp_path / "mount.so"}).items():
        monkeypatch.setenv(name, str(value))
    process = launch("train.py", *tiny_flags(qwen, examples), "--save-every", 1, "--out", mount / "run", ranks=1)
    _, err = finish(process, fails=not works)
    if works:
        assert "saved " in err and json.loads((mount / "run/run.json").read_text())["finished"]
    else:
        assert "a run cannot be saved there" in err and not os.listdir(mount)


# Nodes that cannot reach the hub


def list_one_more_file(repository):
    """The cache knows of a file of the repository's that was never fetched."""
    write_tree_cache(str(repository), "0" * 40, {"trainer_state.json": TreeCacheEntry(size=2, blob_id="1" * 40)})


@pytest.mark.parametrize("revision", ["main", "0" * 40])
def test_a_cache_that_transformers_can_load_is_enough(qwen, hub, revision):
    put_on_hub(qwen, "someone/model", hub)
    list_one_more_file(repository := hub / "models--someone--model")
    if revision != "main":
        shutil.rmtree(repository / "refs")
    with pytest.raises(OSError, match="trainer_state.json"):
        huggingface_hub.snapshot_download("someone/model", revision=revision, local_files_only=True)
    theirs = AutoModelForImageTextToText.from_pretrained("someone/model", revision=revision, local_files_only=True)
    assert runs.load("someone/model")[0].lm_head.weight.equal(theirs.lm_head.weight)


def test_a_cache_that_is_ambiguous_or_lacks_what_is_needed_is_refused(qwen, hub):
    put_on_hub(qwen, "someone/model", hub)
    repository = hub / "models--someone--model"
    benchmark = shutil.copytree(repository, hub / "datasets--someone--benchmark")
    list_one_more_file(benchmark)
    with pytest.raises(UserError, match="its cache lacks it"):
        fetch("someone/benchmark", "no benchmark", repo_type="dataset")
    (repository / "snapshots" / ("0" * 40) / "model.safetensors").unlink()
    with pytest.raises(UserError, match="weights are damaged or absent"):
        runs.load("someone/model")
    shutil.rmtree(repository / "refs")
    shutil.copytree(qwen, repository / "snapshots" / ("1" * 40))
    with pytest.raises(UserError, match="several revisions"):
        runs.load("someone/model")
