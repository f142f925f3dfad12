"""A researcher's edit of the method is trained, saved, loaded and exported whole, or is refused by name."""

import json
import re
import shutil
import textwrap

import pytest
import torch
from safetensors.torch import load_file, save_file

import eval as evaluate
import infer
import prepare
import runs
import train
from common.console import UserError
from model import Feedback, ReGuLaR
from tests.fixtures import (
    calls_of,
    edited_code,
    make_loader,
    make_model,
    metrics_of,
    read_lines,
    tiny_flags,
    train_until,
)
from tests.launching import ROOT, call, finish, fork, interrupt
from tests.test_export import assert_same, load, stock_replies
from tests.test_one_loop import assert_has_one_loop

MANUAL = (ROOT / "docs/method.md").read_text()
MODEL_PY = (ROOT / "model.py").read_text()
RULE = re.search(r"(?s)    def __init__\(self, d: int\).*?return h\n", MODEL_PY)[0]
HEAD = "        self.regformer = regformer\n"
LOGITS = "self.lm_head(states[batch.is_answer])"


@pytest.fixture(scope="module")
def code(tmp_path_factory):
    """With the example of docs/method.md, as it is printed."""
    example = re.search(r"(?s)## Changing the feedback.*?```python\n(.*?)```", MANUAL)[1]
    return edited_code(tmp_path_factory.mktemp("edited") / "code", model=(RULE, textwrap.indent(example, "    ")))


def assert_loads_as_it_was_trained(code, run, examples, *flags):
    """A run that goes on at a learning rate of 0 has the first run's losses on its held-out examples."""
    still = "--lr", 0, "--regformer-lr", 0, "--steps", 1, "--out", run.with_name("again")
    finish(fork(code / "train.py", *tiny_flags(run, examples), *flags, *still))
    before, after = metrics_of(run)[-1], metrics_of(run.with_name("again"))[-1]
    assert [after["val_ans"], after["val_attn"]] == pytest.approx([before["val_ans"], before["val_attn"]], rel=1e-4)


@pytest.mark.parametrize(
    ("ranks", "lora"), [(0, 4), (2, 0), *(pytest.param(*case, marks=pytest.mark.slow) for case in [(0, 0), (2, 4)])]
)
def test_the_manuals_new_feedback_is_the_same_model_everywhere(code, qwen, examples, tmp_path, ranks, lora):
    run, exported = tmp_path / "run", tmp_path / "exported"
    finish(
        fork(code / "train.py", *tiny_flags(qwen, examples), "--lr", 0.005, "--lora", lora, "--out", run, ranks=ranks)
    )
    assert_loads_as_it_was_trained(code, run, examples)
    assert_has_one_loop(code, run, examples)

    flags = "--checkpoint", run, "--data", examples, "--limit", 4, "--max-new-tokens", 6, "--out", tmp_path, "--json"
    ours = [r["prediction"] for r in read_lines(json.loads(finish(fork(code / "eval.py", *flags))[0])["predictions"])]
    finish(fork(code / "prepare.py", "export", run, "--out", exported))
    theirs = stock_replies(exported, examples)
    assert theirs[0] == ours
    load(exported).save_pretrained(exported)
    assert_same(theirs, stock_replies(exported, examples))

    for folder in (run, exported):
        with pytest.raises(UserError, match="has the weight loop.feedback.layer.bias, which this code lacks"):
            runs.load(str(folder))
    weights = {name: weight.clone() for name, weight in load_file(exported / "model.safetensors").items()}
    save_file(
        weights | {name: 0 * w for name, w in weights.items() if "feedback" in name}, exported / "model.safetensors"
    )
    assert not stock_replies(exported, examples)[1].allclose(theirs[1], atol=1e-3)  # or the layer would not matter
    save_file({name: w for name, w in weights.items() if "feedback" not in name}, exported / "model.safetensors")
    with pytest.raises(ValueError, match="missing, such as loop.feedback.layer.bias"):
        load(exported)


def test_the_edited_code_refuses_a_run_without_its_weights(code, run, qwen, examples, tmp_path):
    ask = "--question", "?", "--max-new-tokens", 1, "--checkpoint"
    assert "lacks the weight loop.feedback.layer.bias" in finish(fork(code / "infer.py", *ask, run), fails=True)[1]
    finish(fork(code / "infer.py", *ask, qwen))  # a stock model takes no steps
    train_until(1, *tiny_flags(qwen, examples), "--out", tmp_path)
    _, err = finish(fork(code / "train.py", "--resume", "--out", tmp_path), fails=True)
    assert "differ in the weight loop.feedback.layer.bias" in err


def test_a_rule_without_weights_is_exported_with_its_helpers_and_noticed(qwen, examples, tmp_path):
    code = edited_code(tmp_path / "code", model=("return h\n", "return turned(h)\n"))
    with (code / "model.py").open("a") as file:
        file.write(
            "import math\nSHIFT = math.isqrt(9)\n@torch.no_grad()\ndef turned(h):\n    return h.roll(SHIFT, -1)\n"
        )
    finish(fork(code / "train.py", *tiny_flags(qwen, examples), "--out", tmp_path / "run"))
    assert load(tmp_path / "run").loop["feedback"](torch.arange(5)).tolist() == [2, 3, 4, 0, 1]
    with pytest.raises(UserError, match="trained with another Feedback"):
        runs.load(str(tmp_path / "run"))


@pytest.mark.parametrize("lora", [4, pytest.param(0, marks=pytest.mark.slow)])
def test_weights_anywhere_else_are_kept_too(qwen, examples, tmp_path, lora):
    """A new layer, a buffer, a weight inside a stock layer, and a stock weight that is trained beside an adapter."""
    added = """        self.extra = nn.Linear(backbone.width, backbone.width)
        self.register_buffer("passes", torch.zeros(()))
        self.loop.decoder.norm.scale = nn.Parameter(torch.ones(1))
        self.lm_head.requires_grad_()
"""
    code, run = edited_code(tmp_path / "code", model=(HEAD, HEAD + added)), tmp_path / "run"
    used = "self.lm_head(self.extra(states[batch.is_answer]) * self.loop.decoder.norm.scale + self.passes.clone() / 9)"
    text = (code / "model.py").read_text().replace(LOGITS, f"{used}; self.passes += 0.1 * torch.is_grad_enabled()")
    (code / "model.py").write_text(text)
    flags = *tiny_flags(qwen, examples), "--lora", lora, "--lr", 0.02, "--steps", 20
    interrupt(fork(code / "train.py", *flags, "--out", run), run)
    finish(fork(code / "train.py", "--resume", "--out", run))
    finish(fork(code / "prepare.py", "export", run, "--out", tmp_path / "exported"))
    assert load_file(tmp_path / "exported/model.safetensors")["passes"] == pytest.approx(2)
    with pytest.raises(KeyError, match="only that code can run it"):
        load(tmp_path / "exported")
    (code / "model.py").write_text(text.replace("+= 0.1", "+= 0"))
    assert_loads_as_it_was_trained(code, run, examples)


def loop_with(monkeypatch, qwen, examples, **methods):
    """A model and a batch, with these methods in Feedback."""
    for name, method in methods.items():
        monkeypatch.setattr(Feedback, name, method)
    return make_model(qwen, T=4), make_loader(qwen, examples).micro_batches([0], 4, "")[0].batch


def test_the_manuals_stopped_gradient_cuts_every_step_but_not_regformer(run, qwen, examples, monkeypatch):
    exec(re.search(r"(?s)```python\n(def as_input.*?)```", MANUAL)[1], edit := {"Tensor": torch.Tensor})
    model, batch = loop_with(monkeypatch, qwen, examples, as_input=edit["as_input"])
    with calls_of("Feedback") as calls:
        logits, _, facts = model(batch)
    z = [result for _, result in calls]
    assert torch.autograd.grad(logits.sum(), z, allow_unused=True, retain_graph=True) == (None,) * 4
    for t in range(4):
        weight = model.loop.decoder.layers[-1].mlp.up_proj.weight
        assert torch.autograd.grad(facts.log_p[0, t, 0], weight, retain_graph=True)[0].any()
    runs.load(str(run))  # it computes the same values, so it locks no one out


OTHER_RULES = {
    "negated": {"forward": lambda _, h: -0.1 * h},
    "a little larger": {"forward": lambda _, h: 1.002 * h},
    "clamped": {"forward": lambda _, h: h.clamp(-50, 50)},
    "only on the way back": {"as_input": lambda _, z: z / z.norm(dim=-1, keepdim=True)},
    "one dimension": {"as_input": lambda _, z: z * (torch.arange(z.shape[-1]) > 0)},
}


@pytest.mark.parametrize("name", OTHER_RULES)
def test_a_run_is_refused_under_another_rule(run, qwen, examples, monkeypatch, name):
    loop_with(monkeypatch, qwen, examples, **OTHER_RULES[name])
    with pytest.raises(UserError, match="trained with another Feedback.*--model"):
        runs.load(str(run))


def test_no_command_runs_a_run_with_another_rule_but_model_may_change_it(qwen, examples, tmp_path, capsys):
    flags, run, stopped = tiny_flags(qwen, examples), tmp_path / "run", tmp_path / "stopped"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Feedback, "forward", lambda _, h: -0.1 * h)
        call(train, *flags, "--steps", 1, "--out", run)
        train_until(1, *flags, "--out", stopped)
    (run / "run.json").unlink()  # the weights carry it too
    for script, *words in (
        (prepare, "export", run, "--out", tmp_path / "new"),
        (infer, "--checkpoint", run, "--question", "?"),
        (evaluate, "--checkpoint", run, "--data", examples, "--out", tmp_path),
        (train, "--resume", "--out", stopped),
    ):
        with pytest.raises(UserError, match="trained with another Feedback"):
            call(script, *words)
    assert not (tmp_path / "new").exists()
    call(train, *tiny_flags(run, examples), "--steps", 1, "--out", tmp_path / "new")
    assert "the new run takes the one in model.py" in capsys.readouterr().err
    runs.load(str(tmp_path / "new"))


PAPERS_DIGEST = "90d28010831142606059c35869491c38"  # as the run.json of a real run of format 3 has it


@pytest.mark.parametrize(("recorded", "is_told"), [(PAPERS_DIGEST, False), ("", False), ("0" * 32, True)])
def test_an_older_run_opens_with_a_warning_only_if_its_rule_is_unknown(run, tmp_path, capsys, recorded, is_told):
    file = shutil.copytree(run, tmp_path / "old") / "run.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format": 3, "feedback": recorded}))
    call(prepare, "export", file.parent, "--out", tmp_path / "shared")
    runs.load(str(tmp_path / "shared"))
    assert capsys.readouterr().err.count("another Feedback") == 2 * is_told


def test_a_rule_in_the_loop_itself_is_known_too_and_never_exported_without_it(qwen, examples, tmp_path):
    code = edited_code(tmp_path / "code", model=("self.feedback.as_input(z[-1])", "self.feedback.as_input(z[-1]) / t"))
    finish(fork(code / "train.py", *tiny_flags(qwen, examples), "--steps", 1, "--out", tmp_path / "run"))
    with pytest.raises(UserError, match="trained with another Feedback"):
        runs.load(str(tmp_path / "run"))
    with pytest.raises(KeyError, match="only that code can run it"):
        load(tmp_path / "run")


def test_dropout_in_the_feedback_is_off_in_validation_alone(qwen, examples, tmp_path, monkeypatch):
    modes = []
    monkeypatch.setattr(
        Feedback, "forward", lambda self, h: modes.append((self.training, torch.is_grad_enabled())) or h
    )
    call(train, *tiny_flags(qwen, examples), "--eval-every", 1, "--out", tmp_path)
    assert set(modes) == {(True, True), (False, False)}


def test_a_feedback_that_is_set_in_a_notebook_opens_only_under_that_rule(qwen, examples, tmp_path, monkeypatch):
    class Scaled(Feedback):
        def __init__(self, d, scale):
            super().__init__(d)
            self.scale = scale

        def forward(self, h):
            return self.scale * h

    model, batch = loop_with(monkeypatch, qwen, examples)
    model.loop.feedback = Scaled(64, scale=0.5)
    model.save_pretrained(tmp_path / "mine")
    for open_it in (runs.load, ReGuLaR.from_pretrained):
        with pytest.raises(UserError, match="trained with another Feedback"):
            open_it(str(tmp_path / "mine"))
    with pytest.raises(KeyError, match="only that code can run it"):
        load(tmp_path / "mine")
    monkeypatch.setattr(Feedback, "forward", lambda _, h: h / 2)  # as when the rule is then written into model.py
    assert ReGuLaR.from_pretrained(tmp_path / "mine")(batch).logits.equal(model(batch).logits)


def test_a_weight_that_cannot_be_trained_is_refused_before_the_first_step(qwen, examples, tmp_path):
    code = edited_code(tmp_path / "code", model=(HEAD, f"{HEAD}        self.tower.encoder.merger.requires_grad_()\n"))
    _, err = finish(fork(code / "train.py", *tiny_flags(qwen, examples), "--out", tmp_path / "run"), fails=True)
    assert "tower.encoder.merger.ln_q.weight is set to be trained" in err and not (tmp_path / "run").exists()
