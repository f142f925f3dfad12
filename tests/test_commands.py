"""infer.py, eval.py and prepare.py."""

import json
import math
import random
import shutil
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

import eval as evaluate
import gqa
import infer
import prepare
import toy
import train
from ask import Reply
from conftest import ROOT, call, finish, launch, tiny_flags
from corpus import Corpus
from errors import UserError
from example import Example, Object
from metrics import same_answer
from prompt import Picture

GQA = ROOT.parent / "shared/data/sources/gqa"


@pytest.fixture(scope="module")
def run(qwen, examples, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    call(train, *tiny_flags(qwen, examples), "--out", folder)
    return folder


def test_infer_prints_the_answer_alone_and_draws_the_probe(run, examples, tmp_path, capsys):
    flags = ["--checkpoint", run, "--question", "Is $x^$ red?", "--max-new-tokens", 3]
    flags += ["--image", examples.with_name("1-0.png"), "--image", examples.with_name("1-1.png")]
    call(infer, *flags, "--json", "--probe", tmp_path / "probe.png")
    result = json.loads(capsys.readouterr().out)
    assert result["latent_steps"] == len(result["relations"]) == 4
    assert Image.open(tmp_path / "probe.png").width > 1000
    assert finish(launch("infer.py", *flags))[0] == result["answer"] + "\n"


def test_infer_takes_the_latest_run_that_is_not_a_toy(run, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(run, "out/toy")
    with pytest.raises(UserError, match="Train one with"):
        call(infer, "--question", "?")
    for name, finished in (("older", True), ("newer", True), ("running", False)):
        record = json.loads((shutil.copytree(run, tmp_path / "out" / name) / "run.json").read_text())
        record["settings"]["preset"], record["finished"] = "small", finished
        (tmp_path / "out" / name / "run.json").write_text(json.dumps(record))
    call(infer, "--question", "?", "--max-new-tokens", 1)
    assert "using out/newer" in capsys.readouterr().err


def test_latent_steps_can_be_changed_for_a_run_but_not_for_a_stock_model(run, qwen, capsys):
    flags = ["--question", "?", "--max-new-tokens", 1, "--json", "--checkpoint"]
    for more, T in (([qwen], 0), ([run, "--latent-steps", 0], 0), ([run, "--latent-steps", 16], 16)):
        call(infer, *flags, *more)
        assert json.loads(capsys.readouterr().out)["latent_steps"] == T
    with pytest.raises(UserError, match="not trained with latent steps"):
        call(infer, *flags, qwen, "--latent-steps", 4)


def test_the_probe_never_replaces_an_input_image(run, examples):
    image = examples.with_name("0-0.png")
    with pytest.raises(UserError, match="not one of the images"):
        call(infer, "--checkpoint", run, "--question", "?", "--image", image, "--probe", image)


def test_a_mistake_ends_in_one_line(tmp_path):
    out, err = finish(launch("infer.py", "--image", "gone.jpg", "--question", "?", cwd=tmp_path), fails=True)
    assert (out, err) == ("", "error: gone.jpg: no such image\n")


@pytest.mark.parametrize(
    ("reply", "answer", "same"),
    [
        ("The Table.", "table", True),
        ("a t-shirt!", "T shirt", True),
        ("man's", "mans", True),
        ("(A)", "a", True),
        ("1,000.", "1000", True),
        ("the", "A", False),
        ("", "?", False),
        ("3.5", "35", False),
        ("-1", "1", False),
        ("not red", "red", False),
    ],
)
def test_answers_match_apart_from_case_articles_and_punctuation(reply, answer, same):
    assert same_answer(reply, answer) == same


def test_the_scores_by_hand():
    def head(z, v, mask):  # a ReGFormer that does as z says: the subject's token, the object's token, the label
        return [torch.nn.functional.one_hot(z[..., i], 4).float().log() for i in range(3)]

    def answered(image, reply, targets, z):  # one row of four tokens, and an object on each
        objects = {str(i): Object("", (10 * i, 0, 10 * i + 10, 10)) for i in range(4)}
        example = Example("", [image], "", "yes", objects, targets)
        said = Reply(reply, None, False, torch.tensor(z), torch.zeros(4, 1))
        return evaluate.Answered(example, [(40, 10)], [Picture(None, 1, 4)], {image}, said)

    answers = [
        answered("a", "Yes.", [("0", "on", "1"), ("2", "under", "3")], [[0, 1, 0], [2, 1, 1]]),  # 4 of 4; one whole
        answered("b", "no", [("2", "on", "0")], [[2, 0, 1], [3, 3, 0]]),  # 2 of 4; none whole
    ]
    scores = evaluate.score(SimpleNamespace(regformer=head, T=2), ["on", "under"], answers)
    # Swapped: b's steps hit 2 of 4 in a, and a's hit 1 of 4 in b. Fixed: token 0 or 2 is right for one role in each.
    assert scores == {
        "examples": 2,
        "cut_short": 0,
        "accuracy": 50,
        "grounded_examples": 2,
        "grounding": 75,
        "grounding_swapped": 37.5,
        "grounding_fixed": 50,
        "triplet_recall": 33.33,
    }
    same_image = [answers[0], answers[1]._replace(digests={"a"})]
    assert (
        evaluate.score(SimpleNamespace(regformer=head, T=2), ["on", "under"], same_image)["grounding_swapped"] is None
    )


def test_eval_scores_the_held_out_examples_by_default_and_at_any_batch_size(run, qwen, examples, capsys):
    def scores(*flags):
        call(evaluate, "--json", "--max-new-tokens", 4, *flags)
        return json.loads(capsys.readouterr().out)

    assert scores("--checkpoint", run)["examples"] == 4
    together = scores("--checkpoint", run, "--data", examples)
    assert together == scores("--checkpoint", run, "--data", examples, "--batch-size", 1)
    assert (together["examples"], together["grounded_examples"]) == (23, 12) and None not in together.values()
    assert scores("--checkpoint", qwen, "--data", examples)["grounding"] is None
    with pytest.raises(UserError, match="give --data"):
        scores("--checkpoint", qwen)


def test_the_toys_questions_are_true_of_its_pixels():
    rng = random.Random(0)
    for _ in range(20):
        scene = toy.make_scene(rng)
        pixels, seen = np.asarray(toy.draw_scene(scene)), {}
        for name, color in toy.COLORS.items():
            where = np.argwhere((pixels == np.asarray(Image.new("RGB", (1, 1), color))).all(-1))
            if len(where):
                seen[tuple(math.floor(n / toy.CELL) for n in where.mean(0))] = name
        for asked in toy.questions(scene)["two-hop"]:
            direction, name = asked["question"].removeprefix("What color is the shape just ")[:-1].split(" the ")
            (row, column), words = next(shape[2:] for shape in scene if shape.name == name), direction.split()[0]
            cell = row + (words == "below") - (words == "above"), column + (words == "right") - (words == "left")
            assert seen[cell] == asked["answer"]


@pytest.fixture
def gqa_root(tmp_path):
    def thing(name, x, w, *edges):
        relations = [{"name": name, "object": other} for name, other in edges]
        return {"name": name, "x": x, "y": 5, "w": w, "h": 20, "attributes": ["red"], "relations": relations}

    def question(image="7", program=(), **more):
        steps = [{"operation": op, "argument": a, "dependencies": [i - 1][:i]} for i, (op, a) in enumerate(program)]
        return {"imageId": image, "question": "What is the cup on?", "answer": "desk", "semantic": steps} | more

    objects = {
        "1": thing("cup", 10, 20, ("on", "3"), ("on", "1"), ("to the left of", "2"), ("near", "4")),
        "2": thing("cup", 40, 20, ("on", "3")),
        "3": thing("desk", 50, 500),
        "4": thing("speck", 10, 0),
    }
    questions = {
        "01": question(program=[("select", "cup (2) "), ("relate", "_,on,o (3)"), ("query", "name")]),
        "02": question(program=[("select", "desk (3)"), ("choose rel", "cup,on|under,s (1)")]),
        "03": question(),
        "04": question(image="8"),
        "05": {"imageId": "7"},
    }
    (tmp_path / "images").mkdir()
    Image.new("RGB", (100, 50)).save(tmp_path / "images/7.jpg")
    (tmp_path / "val_sceneGraphs.json").write_text(json.dumps({"7": {"width": 100, "height": 50, "objects": objects}}))
    (tmp_path / "val_balanced_questions.json").write_text(json.dumps(questions))
    return tmp_path


def test_gqa_is_anchored_by_ids_or_else_by_name(gqa_root, capsys):
    call(prepare, "gqa", "--root", gqa_root, "--out", gqa_root / "made/gqa.jsonl")
    assert "3 kept, with targets; 1 dropped: no scene graph; 1 dropped: malformed record" in capsys.readouterr().out
    made = list(Corpus(gqa_root / "made/gqa.jsonl"))
    assert [e.targets for e in made] == [[("2", "on", "3")], [("1", "on", "3")], [("1", "on", "3"), ("2", "on", "3")]]
    assert made[0].question == "What is the cup on?\nAnswer with a single word or phrase."
    assert {id: o.box for id, o in made[0].objects.items()} == {
        "1": (10, 5, 30, 25),
        "2": (40, 5, 60, 25),
        "3": (50, 5, 100, 25),
    }


def test_a_failed_conversion_says_why_and_keeps_the_old_file(gqa_root):
    out = gqa_root / "gqa.jsonl"
    out.write_text("old")
    with pytest.raises(UserError, match="train_sceneGraphs.json: not found; GQA is at"):
        call(prepare, "gqa", "--root", gqa_root / "images", "--out", out)
    questions = gqa_root / "val_balanced_questions.json"
    questions.write_text(questions.read_text()[:-50])
    with pytest.raises(UserError, match="val_balanced_questions.json: broken JSON"):
        call(prepare, "gqa", "--root", gqa_root, "--out", out)
    assert out.read_text() == "old"


@pytest.mark.skipif(not GQA.exists(), reason="the GQA sample is not beside the project")
def test_every_real_gqa_question_converts_and_passes_the_check(tmp_path):
    counts = Counter()
    records = list(gqa.convert(GQA, GQA / "reduced/val_questions_reduced.json", tmp_path, counts))
    (tmp_path / "gqa.jsonl").write_text("\n".join(map(json.dumps, records)))
    corpus = Corpus(tmp_path / "gqa.jsonl")
    assert (len(corpus), len(corpus.images), counts.total()) == (1457, 270, 1457)
