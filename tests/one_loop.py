"""Run by test_one_loop.py on an edited copy of the code: eval.py's passes, held against asking and training."""

import sys
from pathlib import Path

import torch

import runs
from ask import ask_one
from evaluation.answerer import Answerer, make_prompts
from evaluation.benchmarks import read
from evaluation.interventions import Condition, Latents
from evaluation.loop import answer_batch, take_steps

answerer = Answerer(runs.SavedModel(sys.argv[1]), batch_size=8, max_new_tokens=5)
asked = make_prompts(read("examples", Path(sys.argv[2]), images=True)[:4], answerer.prompter, 4)
model, logits = answerer.model, []
model.lm_head.register_forward_hook(lambda *call: logits.append(call[-1]))


def answers(*ways, donors):
    """The replies under the last of these interventions, and the logits of their first tokens."""
    latents = Latents(torch.zeros(4, 4, model.backbone.width), donors)
    take_steps(answerer, asked, latents)
    (batch,), conditions = answerer.as_tensors([asked]), [Condition(4, way) for way in ways]
    answerer.max_new_tokens = 1
    answer_batch(answerer, asked, batch, conditions, latents)
    first, answerer.max_new_tokens = logits[-1], 5
    records = answer_batch(answerer, asked, batch, conditions, latents)[0][conditions[-1]]
    return [record["prediction"] for record in records.values()], first


replies, first = answers("none", donors=[1, 0, 3, 2])
for i, prompt in enumerate(asked):
    logits.clear()
    assert ask_one(model, model.prompter, prompt.question.text, prompt.question.images, 5).text == replies[i]
    torch.testing.assert_close(logits[0][0], first[i], atol=1e-4, rtol=0)

rows = [prompt.tokens._replace(reply=[*prompt.tokens.reply, 0]) for prompt in asked]  # with one token of answer
with torch.no_grad():
    trained_on = model(model.prompter.make_batch(rows, [prompt.files for prompt in asked])).logits
torch.testing.assert_close(trained_on, first, atol=1e-4, rtol=0)

with_own_steps = answers("drop", "none", "swap", donors=[0, 1, 2, 3])  # the first of them reads the prompts
assert with_own_steps[0] == replies and with_own_steps[1].equal(first)
assert not answers("swap", donors=[1, 0, 3, 2])[1].allclose(first, atol=1e-4)
