"""Training, asking and eval.py share model.py's loop, with any edit of it. The manual's own edits work as printed."""

import re
import shutil
import textwrap
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import runs
from backbones.weights import load_stock
from common.console import UserError
from model import LatentLoop
from test_regular import question_batch
from tests.fixtures import edited_code, make_loader, make_model, manuals_code, tiny_flags
from tests.launching import ROOT, finish, fork

(HIDING,) = manuals_code("method.md", "Hiding the image from the answer")
FORWARD = re.search(r"(?s)    def forward\(self, prompt.*?\n\n\n", (ROOT / "model.py").read_text())[0]
EDITS = {
    "none": ("", ""),
    "the image is hidden": (FORWARD, textwrap.indent(HIDING, "    ") + "\n\n"),
    "the prompt is changed": ("read_prompt(prompt, past)", "read_prompt(1.5 * prompt, past)"),
    "the first state is changed in place": ("        z = []\n", "        z, h = [], h.neg_()\n"),
    "z is not what Feedback returns": ("z.append(self.feedback(h))", "z.append(t * self.feedback(h).roll(1, -1))"),
}


def assert_has_one_loop(code, run, examples):
    finish(fork(shutil.copy(ROOT / "tests/one_loop.py", code), run, examples))


@pytest.mark.parametrize("name", EDITS)
def test_under_an_edit_eval_py_scores_the_model_that_was_trained(qwen, examples, tmp_path, name):
    code, run = edited_code(tmp_path / "code", model=EDITS[name]), tmp_path / "run"
    finish(fork(code / "train.py", *tiny_flags(qwen, examples), "--steps", 1, "--out", run))
    assert_has_one_loop(code, run, examples)
    if name == "the image is hidden":
        with pytest.raises(UserError, match="another Feedback or LatentLoop"):
            runs.load(str(run))


def test_an_intervention_that_could_not_reach_the_steps_is_refused(run, examples, tmp_path):
    code = edited_code(tmp_path / "code", model=("z.append(self.feedback(h))", "z.append(h)"))
    flags = "--checkpoint", run, "--data", examples, "--limit", 2, "--intervene", "zero", "--out", tmp_path
    assert "4 steps called it 0 times" in finish(fork(code / "eval.py", *flags), fails=True)[1]


@pytest.fixture
def hiding(monkeypatch):
    exec(HIDING, names := {"torch": torch, "Tensor": None, "Past": None})
    monkeypatch.setattr(LatentLoop, "forward", names["forward"])


@pytest.mark.parametrize("backbone", ["qwen", "qwen3", "smol"])
def test_a_hidden_image_reaches_the_answer_through_the_steps_alone(request, backbone, examples, hiding):
    base = request.getfixturevalue(backbone)
    model, (micro,) = make_model(base, T=4), make_loader(base, examples).micro_batches([0, 1, 3], 4, "")
    other = replace(micro.batch, images=[image._replace(pixels=255 - image.pixels) for image in micro.batch.images])
    assert model(micro.batch, T=0).logits.equal(model(other, T=0).logits)
    assert not model(micro.batch).logits.allclose(model(other).logits, atol=1e-5)
    said, said_of_other = (model.generate(batch, 6, T=0).tokens for batch in (micro.batch, other))
    assert said == said_of_other


def whole_pass(base, model, batch, z, mask=None, **options):
    """The stock language model on the first example's prompt, steps and reply, all at once."""
    prompt, reply, _ = model.inputs(batch, batch.reply[:, :-1])
    x = torch.cat([prompt, z, reply], dim=1)[:1]
    stock = load_stock(base, torch.float32)
    stock.set_attn_implementation("eager")
    return stock.get_decoder()(inputs_embeds=x, attention_mask=mask, use_cache=False, **options), stock


def test_hiding_the_image_is_the_stock_model_under_that_mask(smol, examples, hiding):
    model, (micro,) = make_model(smol, T=4, checkpointing=True), make_loader(smol, examples).micro_batches([1], 4, "")
    batch, (logits, z, _) = micro.batch, model(micro.batch)
    L, K = batch.prompt.shape[1], batch.prompt.shape[1] + 4 + batch.reply.shape[1] - 1
    is_image, is_step = F.pad(batch.is_image[0], (0, K - L)), (torch.arange(K) >= L) & (torch.arange(K) < L + 4)
    sees = torch.ones(K, K, dtype=torch.bool).tril() & ~(is_image[None] & ~(is_image | is_step)[:, None])
    output, stock = whole_pass(smol, model, batch, z, torch.where(sees, 0, -torch.inf)[None, None])
    torch.testing.assert_close(output.last_hidden_state[:, L - 1 : L + 3], z, atol=1e-4, rtol=0)
    torch.testing.assert_close(stock.lm_head(output.last_hidden_state[0, -len(logits) :]), logits, atol=1e-4, rtol=0)


def test_qwen35_refuses_to_hide_the_image(qwen35, examples, hiding):
    with pytest.raises(UserError, match="hide nothing from Qwen3.5's linear layers"):
        make_model(qwen35, T=4).generate(question_batch(make_loader(qwen35, examples), [0]), 1)


def test_the_manuals_attention_of_a_step_is_the_stock_models(smol, examples):
    model, loader = make_model(smol, T=4), make_loader(smol, examples)
    padded, (alone,) = question_batch(loader, [0, 1]), loader.micro_batches([0], 4, "")
    exec(*manuals_code("method.md", "A step's attention over the image"), names := {"model": model, "batch": padded})
    output, _ = whole_pass(smol, model, alone.batch, model(alone.batch).z, output_attentions=True)
    L = alone.batch.prompt.shape[1]
    expected = output.attentions[-1][0, :, L + names["t"] - 1, :L][:, alone.batch.is_image[0]]
    torch.testing.assert_close(names["over_image"], expected)


@pytest.mark.parametrize("mode", ["regular", "sft", "text"])
def test_generate_is_never_fed_the_answer_of_a_training_batch(qwen, examples, mode):
    model, loader = make_model(qwen, 4 * (mode == "regular"), mode=mode), make_loader(qwen, examples, mode=mode)
    (micro,) = loader.micro_batches(range(4), model.T, "")
    assert model.generate(micro.batch, 8).tokens == model.generate(question_batch(loader, micro.examples), 8).tokens
