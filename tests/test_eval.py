"""eval.py with a model: batches, ranks, saved replies, grounding and the interventions."""

import json
import os
import random
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

import eval as evaluate
import infer
import prepare
import runs
import train
from ask import ask_one, read_steps
from backbones.decoder import Decoder
from common.console import UserError
from corpus.examples import Example, Object
from evaluation.answerer import Question, make_prompts
from evaluation.benchmarks import read
from evaluation.interventions import INTERVENTIONS, Condition, Latents, find_donors
from evaluation.loop import append_file
from evaluation.scores import Score, add_grounding, difference, grounding, judge, triplets_found, truth_of
from tests.fixtures import edited_code, read_lines, tiny_flags, write_lines
from tests.launching import (
    ROOT,
    call,
    finish,
    fork,
    launch,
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
        | {"grounding_exchanged": grounding(peaks[i][::-1], truths[i])}
        for i in range(2)
    }
    add_grounding(result := Score({}, {}, 2, records), [Question(id, "", "", "", []) for id in records], truths)
    # Own: 4 of 4 and 2 of 4. Swapped: 2 of 4 and 1 of 4. Fixed: token 0 or 2 is right for one role in each.
    # Exchanged: 0 of 4 and 0 of 4.
    assert [round(figure.value, 2) for figure in result.figures.values()] == [75, 0, 37.5, 50, 33.33]


def under_torchrun(script, *flags, ranks, config):
    torchrun = sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"
    return start_process(*torchrun, "--nproc-per-node", ranks, ROOT / script, *flags)


@pytest.mark.parametrize("start", [fork, *(pytest.param(s, marks=pytest.mark.slow) for s in (under_torchrun, launch))])
def test_batches_and_ranks_change_no_reply(run, examples, scores, tmp_path, start):
    flags = "--intervene", "all"
    scores(*flags, "--batch-size", 1, out="single")
    scores(*flags, out="batched")
    flags += "--checkpoint", run, "--data", examples, "--max-new-tokens", 4, "--batch-size", 5, "--json"
    out, _ = finish(start("eval.py", *flags, "--out", tmp_path / "ranks", ranks=2, config=None))
    single, *others = (files_in(tmp_path / name) for name in ("single", "batched", "ranks"))
    assert others == [single] * 2 and len(single) == 6 and out.count('"conditions"') == 1
    assert len({json.dumps([r["prediction"] for r in records]) for records in single.values()}) == 6


def test_a_reply_is_the_one_that_infer_gives(run, examples, scores):
    model, prompter, _ = runs.load(str(run))
    alone = [ask_one(model, prompter, q.text, q.images, 4).text for q in read("examples", examples, images=False)]
    assert [record["prediction"] for record in read_lines(scores()["predictions"])] == alone


@pytest.fixture
def passes(monkeypatch):
    """The number of prompts in each pass that the decoder has made over some."""
    counts, prompt_pass = [], Decoder.prompt_pass

    def counted(self, prompt, past):
        counts.append(len(prompt))
        return prompt_pass(self, prompt, past)

    monkeypatch.setattr(Decoder, "prompt_pass", counted)
    return counts


def test_a_killed_run_goes_on_where_it_stopped_and_a_finished_one_is_never_reused(scores, passes):
    path = Path(scores("--intervene", "swap")["predictions"])
    complete = path.read_text()
    path.rename(unfinished := path.with_suffix(".unfinished"))
    unfinished.write_text("".join(complete.splitlines(keepends=True)[:20]) + '{"id": "e20", "predic')
    passes.clear()
    scores("--intervene", "swap")
    assert (sum(passes), path.read_text()) == (23 + 3, complete)  # all for their steps, and three to answer

    path.write_text(edited := complete.replace("false", "true"))
    again = scores("--intervene", "swap")
    assert (again["accuracy"], Path(again["predictions"]).read_text(), path.read_text()) == (0, complete, edited)


def test_edited_code_does_not_finish_the_old_codes_evaluation(run, examples, tmp_path):
    code = edited_code(tmp_path / "code")
    flags = "--checkpoint", run, "--data", examples, "--max-new-tokens", 4, "--limit", 4, "--json", "--out", tmp_path
    before = Path(json.loads(finish(fork(code / "eval.py", *flags))[0])["predictions"])
    shutil.copy(before, before.with_suffix(".unfinished"))
    (code / "mine.py").write_text("print('a script of my own')")
    (code / "model.py").write_text((code / "model.py").read_text() + "# A comment changes no reply.\n")
    assert "4 questions were answered before" in finish(fork(code / "eval.py", *flags))[1]
    shutil.copy(before, before.with_suffix(".unfinished"))
    (code / "model.py").write_text((code / "model.py").read_text() + "Decoder.forward = lambda _, h, past: 0 * h\n")
    after = json.loads(finish(fork(code / "eval.py", *flags))[0])["predictions"]
    assert [old["prediction"] for old in read_lines(before)] != [new["prediction"] for new in read_lines(after)]


@pytest.mark.parametrize(
    ("question", "answer", "right", "wrong"),
    [
        ("Which?\n(A) cat\n(B) dog\nAnswer with the letter.", "B", ["Answer: B", "dog", "(b)"], ["A", "cat"]),
        ("Which?\nA. cat\nB. dog", "(B)", ["It is B", "B. dog"], ["A. cat"]),
        ("Which? (a) cat (b) dog", "a", ["A cat is there.", "A"], ["A dog."]),
        ("Is it red?", "Yes", ["Yes, it is."], ["No.", "Yes and no"]),
        ("What is it?", "a dog", ["<answer>Dog</answer>", "The answer is dog.", "\\boxed{dog}"], ["a hot dog"]),
        ("Which vitamin?", "B", ["b"], ["B+"]),
        ("Which two?\n(A) cat\n(B) dog\n(C) cow", "A, C", ["A, C"], ["C", "cow"]),
        ("Which?\n(A) cat\n(B) dog", "dog", ["B", "(B) dog", "Dog."], ["A", "(A) dog"]),
    ],
)
def test_examples_are_read_as_benchmarks_are(tmp_path, capsys, question, answer, right, wrong):
    replies = [{"id": i, "prediction": reply} for i, reply in enumerate(right + wrong)]
    asked = [{"id": i, "images": [], "question": question, "answer": answer} for i in range(len(replies))]
    files = write_lines(tmp_path / "asked.jsonl", asked), write_lines(tmp_path / "replies.jsonl", replies)
    for limit, expected in ((len(right), 100), (len(replies), 100 * len(right) / len(replies))):
        call(evaluate, "--data", files[0], "--predictions", files[1], "--limit", limit, "--json")
        assert json.loads(capsys.readouterr().out)["accuracy"] == pytest.approx(expected, abs=1e-3)


def test_a_score_on_photos_that_were_trained_on_says_so(run, scores, tmp_path, capsys):
    held_out = {record["id"] for record in read_lines(run / "held_out.jsonl")}
    assert set(scores()["trained_on"]) == {f"e{i}" for i in range(23)} - held_out
    assert scores("--data", run / "held_out.jsonl")["trained_on"] == []


@pytest.fixture
def decoded(monkeypatch, tmp_path):
    """A file that lists the images that Pillow opens, and the process that opens each. The cache starts empty."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    log, open_file = tmp_path / "decoded.log", Image.open

    def note(path):
        with log.open("a") as file:
            print(json.dumps({"path": str(path), "process": os.getpid()}), file=file)
        return open_file(path)

    monkeypatch.setattr(Image, "open", note)
    return log


def test_the_interventions_share_one_pass_over_a_prompt_and_a_worker_decodes_an_image_once(
    scores, examples, passes, decoded
):
    read("examples", examples, images=True)  # so that the file's check is in the cache
    passes.clear()
    decoded.unlink()
    scores("--intervene", "all", "--latent-steps", 2, 4)
    assert sum(passes) == 2 * 23  # once for the steps that others borrow, and once for all twelve answers
    opened = read_lines(decoded)
    assert len(opened) == len({line["path"] for line in opened}) == 23
    assert os.getpid() not in {line["process"] for line in opened}


def test_a_worker_decodes_the_images_of_a_file_of_questions(run, examples, decoded):
    call(infer, "--checkpoint", run, "--questions", examples, "--max-new-tokens", 1)
    by_us = [line["process"] == os.getpid() for line in read_lines(decoded)]
    assert by_us == [True] * 23 + [False] * 23  # all are checked first


def swapped_one_at_a_time(run, examples, T):
    """`grounding_swapped` by its definition, from each question's own pass."""
    model, prompter, _ = runs.load(str(run), T, probe=True)
    prompts = make_prompts(read("examples", examples, images=True), prompter, T)
    replies = [ask_one(model, prompter, p.question.text, p.question.images, 1) for p in prompts]
    values = []
    for prompt, reply, donor in zip(prompts, replies, find_donors([p.marks for p in prompts]), strict=True):
        if (example := prompt.question.example).targets:
            peaks = read_steps(model, [], replies[donor].z, reply.v).alpha.argmax(-1)
            values.append(grounding(peaks, truth_of(example, prompt.sizes, prompt.grids)))
    return values


@pytest.mark.parametrize(("visual_layer", "room"), [(0, 0), (1, 10_000), (1, 10**9)])
def test_grounding_swapped_gets_donors_that_come_later(
    run, qwen, examples, scores, passes, tmp_path, monkeypatch, visual_layer, room
):
    monkeypatch.setattr("evaluation.interventions.KEPT_V_BYTES", room)
    if visual_layer:
        call(train, *tiny_flags(qwen, examples), "--visual-layer", 1, "--steps", 1, "--out", run := tmp_path / "run")
    passes.clear()
    rows = scores("--latent-steps", 4, 2, "--batch-size", 5, checkpoint=run)["conditions"]
    assert 23 < sum(passes) <= 23 + 12 if room == 10_000 else sum(passes) == 23
    for row in rows:
        ours = [record["grounding_swapped"] for record in read_lines(row["predictions"]) if "grounding" in record]
        assert ours == swapped_one_at_a_time(run, examples, row["latent_steps"]) and len(set(ours)) > 1


@pytest.mark.parametrize("batches", [2, 5])
def test_grounding_survives_an_interruption_with_one_pass(scores, passes, monkeypatch, tmp_path, batches):
    whole = scores("--batch-size", 5, out="whole")
    appended = []

    def append_and_stop(*arguments):
        appended.append(append_file(*arguments))
        if len(appended) == batches:
            raise KeyboardInterrupt

    monkeypatch.setattr("evaluation.loop.append_file", append_and_stop)
    with pytest.raises(KeyboardInterrupt):
        scores("--batch-size", 5)
    (unfinished,) = (tmp_path / "out").glob("*.unfinished")
    assert any("grounding" in record and "grounding_swapped" not in record for record in read_lines(unfinished))
    passes.clear()
    resumed = scores("--batch-size", 5)
    assert Path(resumed["predictions"]).read_text() == Path(whole["predictions"]).read_text()
    assert (sum(passes), len(appended)) == (23, 5)


def test_ranks_lend_each_other_their_steps_without_an_intervention(run, examples, scores, tmp_path):
    scores("--intervene", "none", "swap", out="two-passes")
    flags = "--checkpoint", run, "--data", examples, "--max-new-tokens", 4, "--batch-size", 5
    finish(fork("eval.py", *flags, "--out", tmp_path / "ranks", ranks=2, config=None))
    ((name, records),) = files_in(tmp_path / "ranks").items()
    assert records == files_in(tmp_path / "two-passes")[name]


def test_nothing_else_reuses_saved_replies(run, examples, scores, tmp_path):
    copy, data = (
        shutil.copytree(run, tmp_path / "run"),
        shutil.copytree(examples.parent, tmp_path / "data") / examples.name,
    )

    def name(*flags):
        return scores("--data", data, "--limit", 2, *flags, checkpoint=copy)["predictions"]

    names = [name(), name("--latent-steps", 2), name("--max-new-tokens", 2), name("--intervene", "zero")]
    names += [name("--min-visual-tokens", 9), name("--max-visual-tokens", 9)]
    (copy / "scores.json").write_text("{}")
    assert name("--batch-size", 1) == names[0]
    weights = {key: w + (key == "lm_head.weight") for key, w in load_file(copy / "model.safetensors").items()}
    save_file(weights, copy / "model.safetensors")
    names.append(name())
    (copy / "relations.json").write_text('["has attribute", "under", "on"]')
    names.append(name())
    data.write_text(data.read_text().replace("the cup", "the mug"))
    names.append(name())
    Image.open(data.with_name("0-0.png")).rotate(180).save(data.with_name("0-0.png"))
    assert len({*names, name()}) == 10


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


def test_the_donors_are_those_of_stored_predictions():
    def by_whole_shuffles(i, marks):
        rng, Q = random.Random(i), len(marks)
        drawn = [*rng.sample(range(Q), min(16, Q)), *rng.sample(range(Q), Q)]
        return next((j for j in drawn if not marks[i] & marks[j]), None)

    rng = random.Random(0)
    for count in range(1, 200, 7):
        marks = [{*rng.choices("abcd", [100, 2, 1, 1]), str(i // 2)} for i in range(count)]
        assert find_donors(marks) == [by_whole_shuffles(i, marks) for i in range(count)]


@pytest.mark.parametrize("with_images", [0, 100])
def test_finding_donors_takes_a_few_draws_a_question_however_many_have_no_image(monkeypatch, with_images):
    draws, draw = [], random.Random.getrandbits
    monkeypatch.setattr(random.Random, "getrandbits", lambda rng, bits: draws.append(bits) or draw(rng, bits))
    donors = find_donors([{f"image {i}" if i < with_images else "no image", f"unit {i}"} for i in range(2000)])
    assert len(draws) < 50 * 2000 and donors.count(None) == (0 if with_images else 2000)


def test_finding_donors_takes_a_few_draws_a_question_when_nearly_all_share_a_photo(monkeypatch):
    draws, draw = [], random.Random.getrandbits
    monkeypatch.setattr(random.Random, "getrandbits", lambda rng, bits: draws.append(bits) or draw(rng, bits))
    donors = find_donors([{f"image {min(i, 3)}", f"unit {i}"} for i in range(3000)])
    assert len(draws) < 5 * 3000 and set(donors[3:]) == {0, 1, 2} and None not in donors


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
    with pytest.raises(UserError, match="will not replace it"):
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


def test_several_models_get_one_verdict(run, qwen, examples, tmp_path, capsys):
    """The right answers are the run's own replies, so it scores 100. The stock model's replies are others."""
    model, prompter, _ = runs.load(str(run))
    records = [record for record in read_lines(examples) if record["images"]]
    for i, record in enumerate(records):
        said = ask_one(model, prompter, record["question"], [examples.with_name(n) for n in record["images"]], 4).text
        record |= {"answer": said, "kind": "ab"[i % 2]}
    records = [
        record for record in records if judge(Question("", "", "", record["answer"], []), record["answer"])["right"]
    ]
    twin, n = shutil.copytree(run, tmp_path / "twin"), len(records)
    flags = "--data", write_lines(examples.with_name("own.jsonl"), records), "--max-new-tokens", 4, "--out", tmp_path

    call(evaluate, "--checkpoint", qwen, run, "--intervene", "none", "swap", *flags, "--json")
    rows = json.loads(capsys.readouterr().out)["conditions"]
    cases = [(row["checkpoint"], row["intervene"], row["units"]) for row in rows]
    assert cases == [(qwen, "none", n), (str(run), "none", n), (str(run), "swap", n)]
    assert (rows[1]["difference"], rows[1]["subsets"]["b"]) == (100, 100) and "trained_on" not in rows[0]

    call(evaluate, "--checkpoint", run, twin, qwen, *flags)
    text = capsys.readouterr().out
    assert f"{twin} is 0.0 points above {run}, on {n} photos. The interval includes zero" in text
    assert f"{qwen} is 100.0 points below {run}, on {n} photos. The interval excludes zero" in text
    assert [qwen, "0", "none", "0", "0"] in [line.split() for line in text.splitlines()]  # its accuracy by kind
    assert f"{twin}: " in text and "NOT HELD OUT" in text

    call(evaluate, "--checkpoint", qwen, run, "--max-new-tokens", 1, "--out", tmp_path)
    assert capsys.readouterr().out.startswith("Examples: 4 questions")  # those that the run held out


def test_a_comparison_says_when_replies_were_cut_or_images_had_other_sizes(run, qwen, examples, tmp_path, capsys):
    def compared(*flags):
        call(evaluate, *flags)
        return capsys.readouterr().out

    flags = "--checkpoint", qwen, run, "--data", examples, "--limit", 2, "--max-new-tokens", 1, "--out"
    text = compared(*flags, tmp_path / "own")
    assert f"{qwen}: visual tokens an image: 128 to 8,192" in text and f"{run}: visual tokens an image: 4 to 24" in text
    files = sorted((tmp_path / "own").glob("*.jsonl"))
    for said in (text, compared("--compare", *files), compared("--compare", *files, "--data", examples)):
        assert "on 2 photos" in said and said.count("But 2 of the replies") == 2
        assert "for 2 of the questions, the two got DIFFERENT NUMBERS" in said
    result = json.loads(compared("--compare", *files, "--json"))
    assert (result["units"], result["cut_short"], result["other_resolution"]) == (2, [2, 2], 2)

    same = "--min-visual-tokens", 4, "--max-visual-tokens", 24
    assert "DIFFERENT" not in compared(*flags, tmp_path / "same", *same)
    for limits, said in (((), (True, 2)), (same, (False, 0)), (("--max-visual-tokens", 4), (False, 0))):
        first, second = json.loads(compared(*flags, tmp_path / "json", *limits, "--json"))["conditions"]
        assert (second["other_limits"], second["other_resolution"]) == said and "other_limits" not in first
    whole = write_lines(tmp_path / "whole.jsonl", [record | {"cut_short": False} for record in read_lines(files[0])])
    assert "But" not in compared("--compare", whole, whole)


def test_the_limits_on_visual_tokens_reach_the_model_and_are_reported(qwen, run, smol, examples, scores):
    stock = transformers.AutoProcessor.from_pretrained(qwen).image_processor
    image = Image.open(examples.with_name("0-0.png"))
    for model, flag, limits in ((qwen, "--max-visual-tokens", [6, 6]), (run, "--min-visual-tokens", [70, 70])):
        result = scores("--limit", 1, flag, limits[0], checkpoint=model)  # the other limit has to make way
        size = {"shortest_edge": limits[0] * 28**2, "longest_edge": limits[1] * 28**2}
        expected = stock([image], size=size, return_tensors="pt").image_grid_thw.prod().item() // 4
        assert (result["visual_token_limits"], read_lines(result["predictions"])[0]["visual_tokens"]) == (
            limits,
            expected,
        )
    assert scores("--limit", 1, "--max-visual-tokens", 6, checkpoint=smol)["visual_token_limits"] == [16, 16]


def test_a_difference_on_few_photos_claims_little():
    photos = ["a"] * 40, ["a"] * 20 + ["b"] * 20, [str(i // 2) for i in range(40)]
    one, two, many = (difference([False] * 40, [True] * 20 + [False] * 20, units) for units in photos)
    assert (one.low, one.high) == (-100, 100) and two.low < 0 < many.low


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--benchmark all tsv", "one benchmark at a time"),
        ("--compare a b --predictions c", "not both"),
        ("--predictions a --max-visual-tokens 9", "--max-visual-tokens needs a model"),
        ("--min-visual-tokens 9 --max-visual-tokens 8", "is past --max-visual-tokens"),
        ("--checkpoint {run} {run}/.", "one model twice"),
        ("--checkpoint {run} {qwen} --sheet x.png", "one model at a time"),
        ("--checkpoint {run} --limit 1 --intervene mean", "more than one question"),
    ],
)
def test_flags_that_would_be_lost_or_mean_nothing_are_refused(run, qwen, tmp_path, flags, cause):
    given = flags.format(run=run, qwen=qwen).split()
    with pytest.raises(UserError, match=cause):
        call(evaluate, *([] if "--checkpoint" in given else ["--checkpoint", run]), *given, "--out", tmp_path)


def test_an_error_while_a_worker_decodes_ends_the_command(run, examples, tmp_path):
    one_photo = [read_lines(examples)[0] | {"id": i} for i in range(8)]
    flags = "--data", write_lines(examples.with_name("one.jsonl"), one_photo), "--batch-size", 1, "--out", tmp_path
    process = fork("eval.py", "--checkpoint", run, "--intervene", "swap", *flags)
    assert finish(process, fails=True)[1].endswith("swap needs questions about different images\n")


def test_a_run_that_went_on_from_a_shared_copy_does_not_claim_that_photos_are_new(run, scores, tmp_path, capsys):
    call(prepare, "export", run, "--out", tmp_path / "shared")
    other = write_lines(tmp_path / "other.jsonl", [{"id": 1, "images": [], "question": "New?", "answer": "yes"}])
    flags = "--steps", 1, "--lambda-rel", 0, "--lambda-attn", 0, "--out", tmp_path / "next"
    call(train, *tiny_flags(tmp_path / "shared", other), *flags)
    capsys.readouterr()
    assert scores("--limit", 4, checkpoint=tmp_path / "next")["trained_on"] is None


def test_relations_that_were_never_taught_are_not_reported(qwen, examples, scores, tmp_path, capsys):
    call(train, *tiny_flags(qwen, examples), "--steps", 1, "--lambda-rel", 0, "--out", run := tmp_path / "run")
    result = scores("--limit", 2, checkpoint=run)
    assert result["triplet_recall"] is None and result["grounding"] is not None
    asked = "--image", examples.with_name("0-0.png"), "--question", "?", "--max-new-tokens", 1, "--json"
    call(infer, "--checkpoint", run, *asked, "--probe", tmp_path / "probe.png")
    assert json.loads(capsys.readouterr().out)["relations"] == []


def test_roles_are_exchanged_only_where_they_differ(examples, scores):
    first, second = read_lines(examples)[:2]
    one_role = second | {"targets": [["a", "has attribute", "red"]], "kind": "colour"}
    result = scores("--data", write_lines(examples.with_name("roles.jsonl"), [first | {"kind": "pair"}, one_role]))
    assert {"pair grounding_exchanged", "colour grounding"} <= result["subsets"].keys()
    assert "colour grounding_exchanged" not in result["subsets"]
