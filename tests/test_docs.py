"""The manual: its commands, flags, links and code exist and run."""

import importlib
import pkgutil
import re
import shlex
import shutil
import tomllib

import pytest

from tests.fixtures import manuals_code
from tests.launching import ROOT, call

PAGES = [ROOT / "README.md", ROOT / "starter/README.md", *sorted(ROOT.glob("docs/*.md"))]
SCRIPTS = ("train", "infer", "eval", "prepare", "ablate", "bench")
FILE_TYPES = (
    ".py",
    ".json",
    ".jsonl",
    ".npz",
    ".png",
    ".safetensors",
    ".parquet",
    ".tsv",
    ".txt",
    ".zip",
    ".csv",
    ".md",
)
OF_LMMS_EVAL = {"--model_args", "--tasks"}
OF_SLURM = {"--account", "--partition", "--gpus-per-node", "--cpus-per-task", "--mem", "--time", "--pty"}
OF_DOWNLOADERS = {"--download_folder", "--repo-type", "--include", "--local-dir", "--depth"}
OF_OTHERS = OF_LMMS_EVAL | OF_SLURM | OF_DOWNLOADERS | {"--logdir"}
VARIABLES = {
    "reply",
    "steps",
    "ReGFormer",
    "ReGuLaR",
    "Feedback",
    "LatentLoop",
    "past",
}  # of the example in Python; any other dotted name must be importable
OF_LAUNCHERS = {
    "--launcher",
    "--launcher_args",
    "--kill-on-bad-exit",
    "--num_accelerators",
    "--hostfile",
    "--master_port",
    "--ntasks-per-node",
    "--nproc-per-node",
}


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
    usages = [
        help_of(capsys, *words.split())
        for words in (*SCRIPTS, "prepare gqa", "prepare coco", "prepare llava", "prepare scene", "prepare mix")
    ]
    usages.append(help_of(capsys, "experiments.pack_starter"))
    assert (
        set(re.findall(r"(?<![\w-])--[a-z][\w-]*", text))
        <= set(re.findall(r"--[\w-]+", " ".join(usages))) | OF_LAUNCHERS | OF_OTHERS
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
    for name in re.findall(r"(?<![\w/])(?:\.\./)?((?:\w+/)?\w+\.py)\b", text):
        assert (ROOT / name).exists(), name
    tests = "".join(path.read_text() for path in (ROOT / "test_regular.py", *ROOT.glob("tests/*.py")))
    assert all(f"def {name}(" in tests for name in re.findall(r"`(test_\w+)`", text))
    for name in re.findall(r"`(\w+(?:\.\w+)+)`", text):
        assert name.endswith(FILE_TYPES) or name.split(".")[0] in VARIABLES or pkgutil.resolve_name(name)


def test_the_use_from_python(run, examples, tmp_path, monkeypatch):
    code, picture = manuals_code("python.md", "Asking")
    monkeypatch.chdir(tmp_path)
    shutil.copytree(run, "out/small")
    shutil.copy(examples.with_name("0-0.png"), "x.jpg")
    exec(code, names := {})
    exec(picture, names)
    assert names["picture"].width > 500
    assert isinstance(names["reply"].answer, str)
    assert names["steps"].alpha.sum(-1).tolist() == [pytest.approx([1] * 4)] * 2


@pytest.mark.slow
def test_the_tour_runs_as_printed(tmp_path, monkeypatch, capsys):
    """It downloads SmolVLM-256M. Another CPU may round in another way, so the losses need only be close."""
    text, names, number = (ROOT / "docs/tour.md").read_text(), {}, r"\d+\.\d+"
    blocks = re.findall(r"(?s)```python\n(.*?)```\n\n```text\n(.*?)```", text)
    assert len(blocks) == text.count("```python")
    monkeypatch.chdir(tmp_path)
    for code, printed in blocks:
        exec(code, names)
        out = capsys.readouterr().out
        assert re.sub(number, "", out) == re.sub(number, "", printed)
        ours, theirs = ([float(found) for found in re.findall(number, lines)] for lines in (out, printed))
        assert ours == pytest.approx(theirs, abs=0.05)
    facts, targets = names["facts"], names["targets"]
    assert facts.log_p.argmax(-1).equal(targets.y) and len(targets.y.unique()) == 3
    for log_alpha, beta in ((facts.log_alpha_s, targets.beta_s), (facts.log_alpha_o, targets.beta_o)):
        assert beta.gather(-1, log_alpha.argmax(-1, keepdim=True)).all()
    assert (tmp_path / "out/tour/alpha.png").exists()


def test_the_version_is_the_changelogs_latest():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert re.search(r"(?m)^## (\S+)", (ROOT / "CHANGELOG.md").read_text())[1] == version
