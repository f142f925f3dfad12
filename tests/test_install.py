"""The wheel, installed into a new environment that borrows this one's libraries."""

import re
import shutil
import site
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest

from tests.fixtures import manuals_loop, tiny_flags
from tests.launching import ROOT, finish, free_port, start_process


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder, pip = tmp_path_factory.mktemp("installed"), [sys.executable, "-m", "pip", "-q"]
    subprocess.run([*pip, "wheel", "--no-deps", "-w", folder, ROOT], check=True)
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    subprocess.run([*pip, "--python", folder, "install", "--no-deps", *folder.glob("*.whl")], check=True)
    return folder


def test_the_wheel_holds_one_package(installed):
    (wheel,) = installed.glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {name.split("/")[0] for name in names if ".dist-info" not in name} == {"regular"}
    assert "regular/ds_zero3.json" in names and not [name for name in names if "/test" in name]


@pytest.mark.slow
def test_the_installed_package_finds_its_own_starter(installed, tmp_path):
    code = "from regular.saving.identity import local_folder; print(local_folder('starter'))"
    folder = Path(finish(start_process(installed / "bin/python", "-c", code, cwd=tmp_path))[0].strip())
    assert folder.is_relative_to(installed)
    ours, shipped = ({path.name: path.read_bytes() for path in place.iterdir()} for place in (ROOT / "starter", folder))
    assert shipped == ours


def test_it_is_a_library_beside_a_users_modules_of_the_same_names(installed, run, examples, tmp_path):
    for path in [*ROOT.glob("*.py"), *(marker.parent for marker in ROOT.glob("*/__init__.py"))]:
        (tmp_path / f"{path.stem}.py").write_text("raise SystemExit(f'the library imported our own {__name__}')")
    shutil.copytree(run, tmp_path / "out/small")
    shutil.copy(examples.with_name("0-0.png"), tmp_path / "x.jpg")
    *_, manual = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)
    (tmp_path / "mine.py").write_text(
        manual
        + "import importlib, pkgutil, regular\n"
        + "for module in pkgutil.walk_packages(regular.__path__, 'regular.'):\n"
        + "    importlib.import_module(module.name)\n"
        + "print('latent steps:', len(reply.z))"
    )
    assert "latent steps: 4" in finish(start_process(installed / "bin/python", "mine.py", cwd=tmp_path))[0]


@pytest.mark.slow
def test_the_manuals_loop_trains_with_the_prefix(installed, smol, tmp_path):
    script = re.sub(r"(?m)^from ", "from regular.", manuals_loop(smol, 8, tmp_path))
    finish(start_process(installed / "bin/python", "-c", script, cwd=tmp_path))
    _, err = finish(
        start_process(installed / "bin/regular", "infer", "--question", "?", "--max-new-tokens", 1, cwd=tmp_path)
    )
    assert "using out/mine" in err


@pytest.mark.slow
def test_the_command_works_from_any_folder(installed, tmp_path):
    regular = installed / "bin/regular"
    out, _ = finish(start_process(regular, "--local_rank=0", "prepare", "scene", "--out", "x.png", cwd=tmp_path))
    assert out.startswith("Where")
    assert "regular bench" in finish(start_process(regular, "bench", "--help", cwd=tmp_path))[0]


@pytest.mark.slow
def test_the_command_trains_under_both_launchers_and_evaluates(installed, qwen, examples, tmp_path):
    regular, flags = installed / "bin/regular", [*tiny_flags(qwen, examples), "--workers", 1]
    finish(start_process(regular, "train", *flags, cwd=tmp_path))
    deepspeed = [installed / "bin/python", "-c", "from deepspeed.launcher.runner import main; main()"]
    deepspeed += ["--num_accelerators", 2, "--master_addr", "127.0.0.1", "--master_port", free_port()]
    finish(start_process(*deepspeed, regular, "train", "--config", "ds_zero3.json", *flags, cwd=tmp_path))
    out, _ = finish(start_process(regular, "eval", "--checkpoint", "out/small-2", "--max-new-tokens", 2, cwd=tmp_path))
    assert "accuracy" in out
