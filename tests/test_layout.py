"""The shape of the repository: imports that run one way, and room for a researcher's own loss."""

import ast
import re
import sys
from pathlib import Path

import pytest
from PIL import Image

from ablate import STUDIED_CODE
from backbones.token_cache import ENCODING_CODE
from corpus.corpus import PARSING_CODE
from evaluation.loop import ANSWERING_CODE
from tests.fixtures import edited_code, metrics_of, tiny_flags
from tests.launching import ROOT, finish, fork, start_process

# A module imports only from its own folder and from earlier lines.
ORDER = [
    {"regformer"},
    {"losses"},
    {"common"},
    {"corpus"},
    {"backbones", "config"},
    {"variants"},
    {"data"},
    {"saving"},
    {"model"},
    {"runs"},
    {"ask"},
    {"toy"},
    {"training", "evaluation", "sources"},
    {"experiments"},
    {"train", "infer", "eval", "prepare", "ablate", "bench", "install"},
]
LEVEL = {name: level for level, names in enumerate(ORDER) for name in names}
PACKAGES = [marker.parent for marker in ROOT.glob("*/__init__.py") if marker.parent.name != "tests"]
SOURCE = [*set(ROOT.glob("*.py")) - {ROOT / "test_regular.py"}, *(f for p in PACKAGES for f in p.glob("*.py"))]
SOURCE += ROOT.glob("install/*.py")


def imports_of(path):
    """The top-level names that a file imports when it runs, even inside functions."""
    statements = ast.parse(path.read_text()).body
    for_mypy = [s for s in statements if isinstance(s, ast.If) and ast.unparse(s.test) == "TYPE_CHECKING"]
    nodes = [node for statement in statements if statement not in for_mypy for node in ast.walk(statement)]
    names = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    names += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    return {name.split(".")[0] for name in names}


def test_imports_run_one_way():
    for path in set(SOURCE) - {ROOT / "saving/modeling_regular.py"}:  # which we only copy into a model's folder
        home = Path(path.relative_to(ROOT).parts[0]).stem
        for name in (imports_of(path) & LEVEL.keys()) - {home}:
            assert LEVEL[name] < LEVEL[home], f"{path} imports {name}"


def test_every_file_that_a_cache_goes_by_exists():
    """After a move, a pattern that matched nothing would let old results outlive a change of the code."""
    for pattern in (*STUDIED_CODE, *ENCODING_CODE, *PARSING_CODE, *ANSWERING_CODE):
        assert any(ROOT.glob(pattern)), pattern


def test_every_package_that_is_imported_is_required():
    required = set(re.findall(r"(?m)^[\w-]+", (ROOT / "requirements.txt").read_text().lower()))
    imported = set().union(*map(imports_of, SOURCE)) - LEVEL.keys() - sys.stdlib_module_names
    assert imported - required == {"PIL", "hatchling"}  # pillow's, and pyproject.toml's for building


def modules_loaded_by(script, *flags):
    """Ours, by their folder or their name at the root."""
    code = f"import sys, {script}; {script}.main(); print('loaded:', *sys.modules)"
    out, _ = finish(start_process(sys.executable, "-c", code, *flags, cwd=ROOT))
    return {name.split(".")[0] for name in out.split("loaded:")[1].split()}


def test_asking_one_question_loads_no_side_concern(run, examples):
    flags = "--checkpoint", run, "--question", "?", "--image", examples.with_name("0-0.png"), "--max-new-tokens", 1
    loaded = modules_loaded_by("infer", *flags)
    assert "model" in loaded and not loaded & {"evaluation", "training", "toy", "sources", "matplotlib", "deepspeed"}


@pytest.mark.slow
def test_training_on_a_file_loads_no_side_concern(qwen, examples, tmp_path):
    loaded = modules_loaded_by("train", *tiny_flags(qwen, examples), "--out", tmp_path)
    assert "training" in loaded and not loaded & {"evaluation", "toy", "sources", "deepspeed"}


def test_a_fourth_loss_takes_a_line_in_each_of_two_files(run, qwen, examples, tmp_path):
    rel, weight = '        "rel": relation', "    lambda_rel:"
    code = edited_code(
        tmp_path / "code",
        losses=(rel, f'        "entropy": -(facts.log_p.exp() * facts.log_p).sum((1, 2)),\n{rel}'),
        config=(weight, f'    lambda_entropy: float = setting(0.0, "weight of the entropy")\n{weight}'),
    )
    finish(fork(code / "train.py", *tiny_flags(qwen, examples), "--lambda-entropy", 50, "--out", tmp_path / "run"))
    three, four = metrics_of(run), metrics_of(tmp_path / "run")
    assert four[-1].keys() - three[-1].keys() == {"entropy", "val_entropy"}
    assert four[0]["grad_norm"] > 1.1 * three[0]["grad_norm"]
    assert 3 * Image.open(tmp_path / "run/curves.png").width == 4 * Image.open(run / "curves.png").width
