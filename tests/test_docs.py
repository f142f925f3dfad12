"""The manual and the package: their commands, flags, links and code exist and run."""

import importlib
import re
import shlex
import shutil
import site
import subprocess
import sys
import venv
import zipfile

import pytest

from tests.fixtures import tiny_flags
from tests.launching import (
    ROOT,
    call,
    finish,
    start_process,
)

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SCRIPTS = ("train", "infer", "eval", "prepare", "ablate", "bench")
OF_LAUNCHERS = {"--num_gpus", "--num_accelerators", "--hostfile", "--nproc-per-node"}


def help_of(capsys, script, *words):
    with pytest.raises(SystemExit) as stop:
        call(importlib.import_module(script), *words, "--help")
    assert stop.value.code == 0
    return capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_and_flags_exist(page, capsys):
    text = page.read_text().replace("\\\n", " ")
    for script, rest in re.findall(
        rf"(?:python|deepspeed|torchrun|regular) [^`\n]*?\b({'|'.join(SCRIPTS)})(?:\.py)? ([^`\n#]*)", text
    ):
        words = shlex.split(rest.replace("SOURCE", "gqa"))
        usage = help_of(capsys, script, *words)  # the values before --help are checked too
        assert {word for word in words if word.startswith("--")} <= set(re.findall(r"--[\w-]+", usage)), rest
    usages = [help_of(capsys, script) for script in SCRIPTS] + [help_of(capsys, "prepare", c) for c in ("gqa", "mix")]
    assert (
        set(re.findall(r"(?<![\w-])--[a-z][\w-]*", text))
        <= set(re.findall(r"--[\w-]+", " ".join(usages))) | OF_LAUNCHERS
    )
    for target in re.findall(r"(?:^|`)make (\w+)", text, re.MULTILINE):
        assert f"\n{target}:" in (ROOT / "Makefile").read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_files_functions_and_tests_exist(page):
    text = page.read_text()
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
    assert all((ROOT / name).exists() for name in re.findall(r"\b(?:tests/)?\w+\.py\b", text))
    tests = "".join(path.read_text() for path in (ROOT / "test_regular.py", *ROOT.glob("tests/*.py")))
    assert all(f"def {name}(" in tests for name in re.findall(r"`(test_\w+)`", text))
    for module, name in re.findall(r"`(\w+)\.(?!py|json|png|safetensors|parquet|tsv)(\w+)[\w.]*`", text):
        assert not (ROOT / f"{module}.py").exists() or hasattr(importlib.import_module(module), name)


def test_the_use_from_python(run, examples, tmp_path, monkeypatch):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/usage.md").read_text(), re.DOTALL)
    monkeypatch.chdir(tmp_path)
    shutil.copytree(run, "out/small")
    shutil.copy(examples.with_name("0-0.png"), "x.jpg")
    exec(code, names := {})
    assert isinstance(names["reply"].answer, str) and len(code.strip().replace("\n\n", "\n").splitlines()) == 5
    assert names["steps"].alpha.sum(-1).tolist() == [pytest.approx([1] * 4)] * 2


def test_the_wheel_gives_one_package_and_a_command(qwen, examples, tmp_path):
    pip = [sys.executable, "-m", "pip", "-q"]
    subprocess.run([*pip, "wheel", "--no-deps", "-w", tmp_path, ROOT], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {name.split("/")[0] for name in names if ".dist-info" not in name} == {"regular"}
    assert "regular/ds_zero3.json" in names and not [name for name in names if "test" in name]

    # A new environment that borrows this one's libraries.
    venv.create(tmp_path / "env", symlinks=True)
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    subprocess.run([*pip, "--python", tmp_path / "env", "install", "--no-deps", wheel], check=True)
    (empty := tmp_path / "empty").mkdir()
    regular = tmp_path / "env/bin/regular"
    finish(start_process(regular, "train", *tiny_flags(qwen, examples), "--workers", 1, cwd=empty))
    assert (
        "accuracy"
        in finish(start_process(regular, "eval", "--checkpoint", "out/toy", "--max-new-tokens", 2, cwd=empty))[0]
    )
    assert finish(start_process(regular, "--local_rank=0", "prepare", "scene", "--out", "x.png", cwd=empty))[
        0
    ].startswith("What")
