"""The toy's questions, held against its pixels; its latent steps in training; and the demo's scores."""

import functools
import json
import math
import statistics
import subprocess
import sys
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageColor

import eval as evaluate
import prepare
import train
from common.console import UserError
from common.records import json_lines
from config import make_config
from data import read_examples
from experiments import demo
from tests.fixtures import make_loader, tiny_flags
from tests.launching import ROOT, call
from toy import pretrain, scenes
from variants import draw_latent_steps

STEP_OF = {"left of": (0, -1), "right of": (0, 1), "above": (-1, 0), "below": (1, 0)}


@functools.cache
def read_scene(path):
    """By row and column: a shape's name or an arrow's step. And the cell of each colour."""
    pixels, contents, colored = np.asarray(Image.open(path)), {}, {}
    for cell in np.ndindex(5, 5):
        patch = pixels[28 * cell[0] :, 28 * cell[1] :][:28, :28]
        ink = (patch != patch[1, 1]).any(-1)
        colored |= {
            name: cell for name, color in scenes.COLORS.items() if ImageColor.getrgb(color) == (*patch[ink][0],)
        }
        offset = np.argwhere(ink).mean(0) - 14
        if not ink[14, 14] or ink[6, 6] and ink[22, 22]:
            contents[cell] = "ring" if not ink[14, 14] else "square" if ink[14, 5] else "cross"
        else:  # an arrow's head is heavier than its tail
            contents[cell] = tuple(int(np.sign(x)) if abs(x) == abs(offset).max() else 0 for x in offset)
    return contents, colored


def walk(contents, start):
    trail = [start]
    while contents[trail[-1]] in STEP_OF.values():
        (row, column), (down, right) = trail[-1], contents[trail[-1]]
        trail.append((row + down, column + right))
    return trail


def follow(path, question):
    contents, colored = read_scene(path)
    return walk(contents, colored[question.split()[3]]), contents


def test_answers_and_targets_are_true_of_the_pixels(tmp_path):
    scenes.write_examples(tmp_path / "test.jsonl", seed=0, count=30)
    kinds = Counter()
    for example in read_examples(tmp_path / "test.jsonl"):
        trail, contents = follow(tmp_path / example.images[0], example.question)
        cells = [[(o.box[1] // 28, o.box[0] // 28) for o in example.roles(target)] for target in example.targets]
        kinds[example.kind.split()[0]] += 1
        assert (example.answer, int(example.kind.replace("easy", "0").split()[0])) == (
            contents[trail[-1]],
            len(trail) - 1,
        )
        assert [subject for subject, _ in cells] == [*trail, trail[-1]]
        for (subject, other), (_, relation, _) in zip(cells[1:-1], example.targets[1:-1], strict=True):
            assert tuple(np.subtract(subject, other)) == STEP_OF[relation] == contents[other]
    assert set(kinds) == {"easy", *"12345678"} and kinds["easy"] <= kinds.total() / 5


def test_no_shortcut_answers_the_trails_of_four_to_eight_hops(tmp_path):
    scenes.write_examples(tmp_path / "examples.jsonl", seed=0, count=600)
    right = defaultdict(list)
    for example in json_lines(tmp_path / "examples.jsonl"):
        trail, contents = follow(tmp_path / example["images"][0], example["question"])
        arrows = Counter(walk(contents, cell)[-1] for cell in contents)
        straight = {shape: math.dist(shape, trail[0]) for shape in arrows}
        along_the_grid = {shape: abs(np.subtract(shape, trail[0])).sum() for shape in arrows}
        for name, measure in {"straight": straight, "grid": along_the_grid, "arrows": arrows}.items():
            for pick in (min, statistics.median, max):
                tied = [shape for shape in measure if measure[shape] == pick(measure.values())]
                right[len(trail) - 1, name, pick].append((trail[-1] in tied) / len(tied))
    assert len(right) == 9 * 3 * 3
    for (hops, name, pick), chances in right.items():
        assert hops < 4 or np.mean(chances) <= (0.52 if name == "arrows" else 0.40), (hops, name, pick)
    assert np.mean(right[1, "straight", min]) > 0.8  # this test does see a shortcut where there is one


@pytest.mark.parametrize("hops", [1, 8, 12])
def test_prepare_draws_a_trail_of_the_length_asked_for(tmp_path, capsys, hops):
    call(prepare, "scene", "--hops", hops, "--out", tmp_path / "scene.png")
    question, note = capsys.readouterr()
    trail, contents = follow(tmp_path / "scene.png", question)
    assert len(trail) == hops + 1 and f"answer is {contents[trail[-1]]}" in note


def test_extra_latent_steps_lengthen_half_of_the_optimiser_steps(qwen, examples):
    loader = make_loader(qwen, examples, latent_steps=10, extra_latent_steps=6)
    drawn = Counter(draw_latent_steps(loader.config, step) for step in range(1, 1001))
    assert set(drawn) == set(range(10, 17)) == set(loader.config.trained_latent_steps) and 450 < drawn[10] < 550


@pytest.mark.parametrize(
    ("given", "least", "most"),
    [
        ({}, 1, 16),
        ({"latent_steps": 20}, 20, 20),
        ({"latent_steps": 4, "extra_latent_steps": 2}, 4, 6),
        ({"extra_latent_steps": 6}, 10, 16),
        ({"mode": "sft"}, 0, 0),
        ({"vary_latent_steps": False}, 10, 10),
        ({"latent_steps": 4, "vary_latent_steps": True}, 1, 16),
    ],
)
def test_the_toy_varies_t_unless_the_flags_say_which_to_train_at(given, least, most):
    assert make_config({"preset": "toy"} | given).trained_latent_steps == range(least, most + 1)


@pytest.mark.parametrize("given", [{"mode": "text"}, {"vary_latent_steps": True}, {"latent_steps": 60}])
def test_extra_latent_steps_are_refused_where_they_cannot_be_taken(given):
    with pytest.raises(UserError, match="--extra-latent-steps"):
        make_config({"extra_latent_steps": 6} | given)


@pytest.mark.slow
def test_the_demo_prints_the_figures_of_eval_py(tmp_path, capsys):
    torch.manual_seed(0)
    processor = pretrain.make_processor(pretrain.toy_texts())
    pretrain.make_model(processor.tokenizer, layers=1).save_pretrained(model := tmp_path / "model")
    processor.save_pretrained(model)
    scenes.write_examples(data := tmp_path / "examples.jsonl", seed=0, count=50)
    flags = "--steps", 30, "--lr", 1e-2, "--held-out", 50, "--latent-steps", 3, "--out", (run := tmp_path / "run")
    call(train, *tiny_flags(model, data), *flags)
    capsys.readouterr()
    call(demo, run)
    printed = capsys.readouterr().out
    flags = "--checkpoint", run, "--out", tmp_path, "--max-new-tokens", 3, "--json", "--intervene", "none", "swap"
    call(evaluate, *flags, "--latent-steps", 2, 3, 4, 6, 16)
    scores = {(row["latent_steps"], row["intervene"]): row for row in json.loads(capsys.readouterr().out)["conditions"]}
    for T in (2, 3, 4, 6, 16):
        row = scores[T, "none"]
        by_hops = [f"{row['subsets'][scenes.kind_of(hops)]:.0f}" for hops in range(9)]
        assert ["T", "=", str(T), *by_hops, f"{row['accuracy']:.1f}"] in map(str.split, printed.splitlines())
    own, swapped = scores[3, "none"]["accuracy"], scores[3, "swap"]["accuracy"]
    assert f"{swapped:.0f}% in place of {own:.0f}%" in printed and own > 15  # or two scores of 0 would agree


@pytest.mark.slow
def test_make_demo_learns_on_a_hard_seed(tmp_path):
    """Trained at T = 10 or more from the start, this seed stays near guessing."""
    variables = f"BIN={Path(sys.executable).parent}", f"OUT={tmp_path / 'demo'}", "SEED=4711"
    done = subprocess.run(["make", "-o", "install", "demo", *variables], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    rows = [line.split() for line in done.stdout.splitlines() if line.startswith("  T =")]
    percent = {int(T): [float(figure) for figure in figures] for _, _, T, *figures in rows}  # by hops, and then all
    assert percent[10][-1] >= 95 and percent[16][-1] >= 95
    assert min(percent[4][:4]) >= 90 and max(percent[4][6:9]) < 60
    assert Image.open(tmp_path / "demo" / "probe.png").width > 500
