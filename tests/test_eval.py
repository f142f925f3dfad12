"""eval.py with a model: batches, ranks, saved replies, grounding and the interventions."""

import json
import random
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

import answering
import eval as evaluate
import runs
import train
from ask import ask_one
from benchmarks import Question, read
from errors import UserError
from example import Example, Object
from grounding import grounding, triplets_found, truth_of
from interventions import INTERVENTIONS, Condition, Latents, find_donors
from metrics import Score, add_grounding
from predictions import judge
from tests.fixtures import read_lines, tiny_flags, write_lines
from tests.launching import (
    ROOT,
    call,
    finish,
    fork,
    start_process,
)


@pytest.fixture
def scores(run, examples, tmp_path, capsys):
    def score(*flags, checkpoint=run, out="out"):
        more = "--json", "--max-new-tokens", 4, "--out", tmp_path / out
        call(evaluate, "--checkpoint", checkpoint, "--data", examples, *more, *flags)
        return json.loads(capsys.readouterr().out)

    return score


def files_in(folder):
    return {path.name: read_lines(path) for path in folder.glob("*.jsonl")}


def test_the_held_out_examples_are_the_default(run, qwen, scores, tmp_path, capsys):
    call(evaluate, "--checkpoint", run, "--max-new-tokens", 2, "--out", tmp_path)
    assert capsys.readouterr().out.startswith("Examples: 4 questions\naccuracy ")
    ours, stock = scores(), scores(checkpoint=qwen)
    assert (ours["counts"]["accuracy"], ours["counts"]["grounding"], stock["grounding"]) == (23, 12, None)
    assert None not in ours.values() and scores("--limit", 5)["partial"] and not ours["partial"]
    with pytest.raises(UserError, match="give --data"):
        call(evaluate, "--checkpoint", qwen)


def test_grounding_by_hand():
    objects = {str(i): Object("", (10 * i, 0, 10 * i + 10, 10)) for i in range(4)}  # one on each of four tokens
    targets = [("0", "on", "1"), ("2", "under", "3")], [("2", "on", "0")]
    truths = [truth_of(Example("", [], "", "", objects, some), [(40, 10)], [(1, 4)]) for some in targets]
    peaks = np.array([[0, 2], [1, 1]]), np.array([[2, 3], [0, 3]])  # subjects, then objects, of two steps
    said = ["on", "under"], ["under", "on"]
    records = {
        str(i): {"unit": str(i), "triplets_found": triplets_found(peaks[i], said[i], truths[i])}
        | {"grounding": grounding(peaks[i], truths[i]), "grounding_swapped": grounding(peaks[1 - i], truths[i])}
        for i in range(2)
    }
    add_grounding(result := Score({}, {}, 2, records), [Question(id, "", "", "", []) for id in records], truths)
    # Own: 4 of 4 and 2 of 4. Swapped: 2 of 4 and 1 of 4. Fixed: token 0 or 2 is right for one role in each.
    assert [round(figure.value, 2) for figure in result.figures.values()] == [75, 37.5, 50, 33.33]


def test_batches_and_ranks_change_no_reply(run, examples, scores, tmp_path):
    flags = "--intervene", "all"
    scores(*flags, "--batch-size", 1, out="single")
    scores(*flags, out="batched")
    flags += "--checkpoint", run, "--data", examples, "--max-new-tokens", 4, "--batch-size", 5, "--json", "--out"
    torchrun = sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"
    out, _ = finish(start_process(*torchrun, "--nproc-per-node", 2, ROOT / "eval.py", *flags, tmp_path / "torchrun"))
    finish(fork("eval.py", *flags, tmp_path / "deepspeed", ranks=2, config=None))
    single, *others = (files_in(tmp_path / name) for name in ("single", "batched", "torchrun", "deepspeed"))
    assert others == [single] * 3 and len(json.loads(out)["conditions"]) == len(single) == 6
    assert len({json.dumps([r["prediction"] for r in records]) for records in single.values()}) == 6


def test_a_reply_is_the_one_that_infer_gives(run, examples, scores):
    model, prompter, _ = runs.load(str(run))
    alone = [ask_one(model, prompter, q.text, q.images, 4).text for q in read("examples", examples, images=False)]
    assert [record["prediction"] for record in read_lines(scores()["predictions"])] == alone


def test_a_killed_run_goes_on_where_it_stopped(scores, monkeypatch):
    path = Path(scores("--intervene", "swap")["predictions"])
    whole, asked, ask = path.read_text(), [], answering.ask
    path.write_text("".join(whole.splitlines(keepends=True)[:20]) + '{"id": "e20", "predic')
    monkeypatch.setattr(answering, "ask", lambda *a: (asked.append(len(a[2]) * bool(a[4])), ask(*a))[1])
    scores("--intervene", "swap")
    assert (sum(asked), path.read_text()) == (3, whole)


def test_nothing_else_reuses_saved_replies(run, examples, scores, tmp_path):
    copy, data = (
        shutil.copytree(run, tmp_path / "run"),
        shutil.copytree(examples.parent, tmp_path / "data") / examples.name,
    )

    def name(*flags):
        return scores("--data", data, "--limit", 2, *flags, checkpoint=copy)["predictions"]

    names = [name(), name("--latent-steps", 2), name("--max-new-tokens", 2), name("--intervene", "zero")]
    (copy / "scores.json").write_text("{}")
    assert name("--batch-size", 1) == names[0]
    weights = {key: w + (key == "lm_head.weight") for key, w in load_file(copy / "model.safetensors").items()}
    save_file(weights, copy / "model.safetensors")
    names.append(name())
    data.write_text(data.read_text().replace("the cup", "the mug"))
    names.append(name())
    Image.open(data.with_name("0-0.png")).rotate(180).save(data.with_name("0-0.png"))
    assert len({*names, name()}) == 7


def test_feeding_a_model_its_own_steps_changes_nothing(run, examples):
    answerer = answering.Answerer(str(run), 8, 6)
    exam = answering.Exam(answerer, read("examples", examples, images=True)[:4], [Condition(4, "mean")])
    own, latents = exam.ask(range(4), 4, 6), exam.latents()
    assert [reply.text for reply in exam.ask(range(4), 4, 6, latents.z)] == [reply.text for reply in own]
    torch.testing.assert_close(exam.ask([1], 2, 0)[0].z, latents.z[1, :2], atol=1e-4, rtol=0)
    dropped = exam.ask(range(4), 4, 6, latents.z[:, :0])
    assert [reply.text for reply in dropped] == [reply.text for reply in exam.ask(range(4), 0, 6)]


def test_the_interventions_by_hand():
    z = torch.tensor([[[3.0, 4], [0, 2]], [[1, 0], [6, 8]]])
    fed = {how: Latents(z, [1, None]).instead(0, Condition(2, how)) for how in INTERVENTIONS}
    assert (fed["zero"].tolist(), fed["mean"].tolist()) == ([[0, 0], [0, 0]], [[2, 2], [3, 5]])
    assert fed["swap"].equal(z[1]) and fed["drop"].shape == (0, 2)
    assert fed["noise"].norm(dim=-1).tolist() == pytest.approx([5, 2]) and not fed["noise"].allclose(z[0])
    with pytest.raises(UserError, match="different images"):
        Latents(z, [1, None]).instead(1, Condition(2, "swap"))


def test_a_donor_never_shares_an_image_and_is_found_whenever_there_is_one():
    rng = random.Random(0)
    for _ in range(100):
        marks = [set(rng.choices("abcd", [200, 5, 1, 1], k=rng.randint(1, 2))) for _ in range(rng.randint(1, 80))]
        for own, donor in zip(marks, find_donors(marks), strict=True):
            assert all(own & other for other in marks) if donor is None else not own & marks[donor]


def test_several_step_counts_make_one_table(qwen, scores):
    rows = scores("--latent-steps", 1, 4, 8, 16, "--limit", 4)["conditions"]
    assert [(row["latent_steps"], "difference" in row) for row in rows] == [(1, 0), (4, 1), (8, 1), (16, 1)]
    with pytest.raises(UserError, match="not trained with latent steps"):
        scores("--intervene", "zero", checkpoint=qwen)


def test_a_text_run_is_scored_on_what_follows_its_rationale(qwen, examples, scores, tmp_path):
    call(train, *tiny_flags(qwen, examples), "--mode", "text", "--steps", 1, "--out", tmp_path / "text")
    result = scores("--limit", 3, checkpoint=tmp_path / "text")
    assert result["unreadable"] == 3 and read_lines(result["predictions"])[0]["prediction"].startswith("<think>")
    question = Question("1", "", "", "B", [], {"A": "cup", "B": "table"})
    assert judge(question, "<think>cup-on-floor</think> table")["right"]


def test_the_sheet(qwen, run, examples, scores, tmp_path):
    for checkpoint in (run, qwen):
        scores("--limit", 2, "--sheet", tmp_path / "sheet.png", checkpoint=checkpoint)
        assert np.asarray(Image.open(tmp_path / "sheet.png")).std() > 10
    with pytest.raises(UserError, match="not one of the images"):
        scores("--sheet", examples.with_name("0-0.png"))


def test_compare_pairs_by_id(tmp_path, capsys):
    a = write_lines(tmp_path / "a.jsonl", [{"id": i, "right": i < 2, "answer": "A"} for i in range(5)])
    b = write_lines(tmp_path / "b.jsonl", [{"id": str(i), "right": i > 0, "answer": "A"} for i in (3, 2, 1, 0)])
    call(evaluate, "--compare", a, b, "--json")
    result = json.loads(capsys.readouterr().out)
    assert (result["difference"], result["counts"], result["unpaired"]) == (25, {"difference": 4}, 1)
    b.write_text(b.read_text().replace('"A"', '"B"'))
    with pytest.raises(UserError, match="different questions"):
        call(evaluate, "--compare", a, b)
