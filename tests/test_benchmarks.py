"""The benchmarks' layouts, and published scores from other models' saved replies."""

import base64
import csv
import json
import re
import shutil
import tracemalloc
import zipfile
from io import BytesIO

import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

import eval as evaluate
from common.console import UserError
from corpus import images
from corpus.images import stack
from corpus.photos import Seen
from evaluation import benchmarks
from evaluation.scores import share
from tests.fixtures import SHARED, needs_samples, photo, read_lines, write_lines
from tests.launching import (
    call,
    finish,
    launch,
)

REAL = SHARED / "benchmarks"

THE_SIX = {name: benchmarks.BENCHMARKS[name] for name in benchmarks.PAPER}


def png(shade):
    Image.new("RGB", (60, 40), (shade, 0, 0)).save(stored := BytesIO(), "PNG")
    return stored.getvalue()


def write_table(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
        return path
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0], delimiter="\t" if path.suffix == ".tsv" else ",")
        writer.writeheader()
        writer.writerows(rows)
    return path


def kit_row(index, image, **more):
    cell = base64.b64encode(image).decode() if isinstance(image, bytes) else image
    options = {"A": "None", "B": "NA", "C": "", "answer": "B", "category": "single"}
    return {"index": index, "question": "Which?", **options, "image": cell} | more


def write_all(root):
    """Each of the six as the hub has it, with two questions."""
    for name in ("vstar/direct_attributes/1.png", "mmvp/MMVP Images/1.jpg", "mmvp/MMVP Images/2.jpg"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(png(sum(name.encode()) % 256))
    asked = {"image": "direct_attributes/1.png", "text": "Which?\n(A) x\n(B) y", "category": "direct_attributes"}
    write_lines(root / "vstar/test_questions.jsonl", [asked | {"question_id": i, "label": "A"} for i in "01"])
    write_table(root / "hrbench/hr_bench_4k.tsv", [kit_row(0, png(4))])
    write_table(root / "hrbench/hr_bench_8k.tsv", [kit_row(0, png(8))])
    asked = {"Question": "Open?", "Options": " (a) Open (b) Shut", "Correct Answer": "(b)"}
    write_table(root / "mmvp/Questions.csv", [{"Index": i} | asked for i in (1, 2)])
    asked = {"prompt": "Which?", "choices": ["x", "y"], "answer": "(A)", "image_3": None}
    asked |= {f"image_{i}": {"bytes": png(i), "path": None} for i in (1, 2)}
    write_table(root / "blink/Art_Style/val-0.parquet", [{"idx": f"val_Art_Style_{i}"} | asked for i in (1, 2)])
    asked = {"data_id": "text_rich/1.png", "question": "?", "answer": "D", "question_image_type": "map"}
    asked |= {f"choice_{letter}": f"{letter}{letter}" for letter in "ABCD"}
    (root / "seed2plus").mkdir()
    (root / "seed2plus/SEED-Bench-2-plus-text-rich.json").write_text(
        json.dumps([asked | {"question_id": i} for i in "01"])
    )
    with zipfile.ZipFile(root / "seed2plus/text_rich.zip", "w") as archive:
        archive.writestr("text_rich/1.png", png(9))
    asked = {
        "category": "VS",
        "subcategory": "map",
        "set_id": "0",
        "question_id": "0",
        "question": "?",
        "gt_answer": "1",
    }
    for split, visual, image in (("image", "1", {"bytes": png(7)}), ("non_image", "0", None)):
        row = asked | {"visual_input": visual, "figure_id": visual, "image": image}
        write_table(root / f"hallusionbench/data/{split}-0.parquet", [row])
    return root


@pytest.fixture
def scored(tmp_path, capsys):
    def score(benchmark, data, replies, *flags):
        pairs = replies.items() if isinstance(replies, dict) else replies
        file = write_lines(tmp_path / "replies.jsonl", [{"id": id, "prediction": reply} for id, reply in pairs])
        call(evaluate, "--benchmark", benchmark, "--data", data, "--predictions", file, "--json", *flags)
        return json.loads(capsys.readouterr().out)

    return score


def test_each_layout_gives_its_images_and_answers(tmp_path):
    write_all(tmp_path)
    read = {name: benchmarks.read(name, tmp_path / name, images=True) for name in benchmarks.PAPER}
    shades = {name: [[Image.open(i).getpixel((0, 0))[0] for i in q.images] for q in read[name]] for name in read}
    assert [shades[name] for name in ("hrbench", "blink", "seed2plus", "hallusionbench")] == [
        [[4], [8]],
        [[1, 2], [1, 2]],
        [[9], [9]],
        [[7], []],
    ]
    assert [questions[0].answer for questions in read.values()] == ["A", "B", "B", "A", "D", "yes"]
    assert [q.key for q in read["hrbench"]] == ["4k/0", "8k/0"] and len({q.unit for q in read["hrbench"]}) == 1
    assert (
        read["mmvp"][0].text
        == "Open?\n(A) Open\n(B) Shut\nAnswer with the option's letter from the given choices directly."
    )


@pytest.mark.parametrize("suffix", [".tsv", ".parquet"])
def test_vlmevalkits_cells(tmp_path, suffix):
    both = str([base64.b64encode(png(shade)).decode() for shade in (5, 6)])
    rows = [kit_row(1_000_001, "1", hint="Look."), kit_row(1, png(3), hint=""), kit_row(2, both, hint="")]
    first, second, third = benchmarks.read("tsv", write_table(tmp_path / f"x{suffix}", rows), images=True)
    assert first.options == {"A": "None", "B": "NA"} and first.text.startswith("Look.\nWhich?\n(A) None")
    assert (first.images, first.unit) == (second.images, second.unit)
    assert [path.read_bytes() for path in third.images] == [png(5), png(6)]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"answer": "C"}, "is not one of two or more options"),
        ({"index": 1}, "also at .*line 2"),
        ({"image": ""}, "is empty, though other rows have one"),
        ({"image": "7"}, "no row of that index"),
        ({"image": "A" * 65}, "not base64"),
        ({"image": "[" + "A" * 70 + "]"}, "not a list"),
        ({"question": " "}, "not empty"),
    ],
)
def test_a_bad_row_is_named(tmp_path, change, cause):
    with pytest.raises(UserError, match=f"x.tsv, line 3: .*{cause}"):
        benchmarks.read("tsv", write_table(tmp_path / "x.tsv", [kit_row(1, png(1)), kit_row(2, "1") | change]), True)


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_any_line_end_and_a_byte_order_mark_read_alike_and_other_encodings_are_refused(tmp_path, end):
    path = write_table(tmp_path / "x.tsv", [kit_row(1, "", question="Où?"), kit_row(2, "")])
    clean, text = benchmarks.read("tsv", path, images=True), path.read_text(encoding="utf-8").replace("\n", end)
    path.write_bytes(text.encode("utf-8-sig"))
    assert benchmarks.read("tsv", path, images=True) == clean
    path.write_bytes(text.encode("cp1252"))
    with pytest.raises(UserError, match="line 2: not UTF-8"):
        benchmarks.read("tsv", path, images=True)


def test_mmvps_misspelled_header_is_read(tmp_path):
    table = write_all(tmp_path) / "mmvp/Questions.csv"
    table.write_text(table.read_text().replace("Index", "lndex"))
    assert [question.id for question in benchmarks.read("mmvp", table.parent, images=True)] == ["1", "2"]


def test_a_wrong_folder_names_the_file_that_was_expected(tmp_path):
    for name in benchmarks.PAPER:
        with pytest.raises(UserError, match=r"not a folder that holds .*\.(json|csv|parquet)"):
            benchmarks.read(name, tmp_path, images=True)


def test_a_large_table_is_streamed(tmp_path):
    path = write_table(tmp_path / "x.tsv", [kit_row(i, bytes([i]) * 300_000) for i in range(100)])
    tracemalloc.start()
    questions, peak = benchmarks.read("tsv", path, images=True), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(questions) == 100 and peak < path.stat().st_size / 5


def test_all_six_from_a_local_copy_of_the_hub(qwen, tmp_path, monkeypatch):
    write_all(tmp_path)
    for name, benchmark in THE_SIX.items():
        repository = tmp_path / "hub" / f"datasets--{benchmark.hub.replace('/', '--')}"
        shutil.copytree(tmp_path / name, repository / "snapshots" / ("0" * 40))
        (repository / "refs").mkdir()
        (repository / "refs/main").write_text("0" * 40)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    out, _ = finish(launch("eval.py", "--checkpoint", qwen, "--benchmark", "all", "--max-new-tokens", 2, cwd=tmp_path))
    assert out.count("PARTIAL, 2 of") == 6 and out.splitlines()[-4].endswith("none: partial")
    assert f"revision: MMVP/MMVP@{'0' * 40}" in out


def test_the_mean_is_of_whole_runs_only(qwen, tmp_path, monkeypatch, capsys):
    flags = ["--checkpoint", qwen, "--benchmark", "all", "--data", write_all(tmp_path), "--out", tmp_path / "out"]
    for name, benchmark in THE_SIX.items():
        monkeypatch.setitem(benchmarks.BENCHMARKS, name, benchmark._replace(size=2))
    call(evaluate, *flags, "--max-new-tokens", 1, "--json")
    capsys.readouterr()
    for path in (tmp_path / "out").glob("*-mmvp-*.jsonl"):  # as if an interrupted evaluation had got these right
        write_lines(path.with_suffix(".unfinished"), [record | {"right": True} for record in read_lines(path)])
    call(evaluate, *flags, "--max-new-tokens", 1, "--json")
    result = json.loads(capsys.readouterr().out)
    accuracies = [one["accuracy"] for one in result["benchmarks"].values()]
    assert accuracies[2] == 100 and result["mean"] == pytest.approx(sum(accuracies) / 6, abs=1e-3)
    call(evaluate, *flags, "--max-new-tokens", 1, "--json", "--limit", 1)
    assert json.loads(capsys.readouterr().out)["mean"] is None


def test_the_papers_rows_stand_under_ours_and_are_marked_as_reported(qwen, tmp_path, capsys):
    flags = "--checkpoint", qwen, "--data", write_all(tmp_path), "--out", tmp_path / "out", "--max-new-tokens", 1

    def last_rows(*names):
        call(evaluate, *flags, "--benchmark", *names)
        *_, ours, base, theirs, note = capsys.readouterr().out.splitlines()
        assert ours.startswith(qwen) and "not measured here" in note
        return [re.split(r"  +", row) for row in (ours, base, theirs)]

    ours, base, theirs = last_rows("all")
    assert ours[3].endswith(", none) partial")  # no question of V*'s second part was asked
    assert base[:3] == ["Qwen2.5-VL-7B, as reported", "76.44 (79.13, 72.37)", "64.88 (68.00, 61.75)"]
    assert (base[-1], theirs[-1]) == ("65.17", "70.20")  # the means that the paper prints,
    _, base, theirs = last_rows("blink", "mmvp", "vstar")
    assert (base[-1], theirs[-1], theirs[1]) == ("67.93", "72.91", "61.81")  # and those of its ablations


def test_a_benchmarks_score_says_how_many_of_its_photos_were_trained_on(run, examples, tmp_path, capsys):
    held_out = {record["id"] for record in read_lines(run / "held_out.jsonl")}
    trained = [r["images"][0] for r in read_lines(examples) if r["images"] and r["id"] not in held_out]
    same, small, grey = (examples.with_name(name) for name in trained[:3])

    def saved_anew(image):
        image.save(stored := BytesIO(), "JPEG", quality=95)
        return {"bytes": stored.getvalue()}

    new, itself = saved_anew(photo(1000)), {"bytes": same.read_bytes()}
    resized = saved_anew(Image.open(small).resize([2 * side for side in Image.open(small).size]))
    shown = [
        (new, None),
        (itself, None),
        (new, itself),
        (resized, None),
        (saved_anew(Image.open(grey).convert("L")), None),
    ]
    asked = {"prompt": "Which?", "choices": ["x", "y"], "answer": "(A)"}
    rows = [{"idx": f"val_Jigsaw_{i}", "image_1": a, "image_2": b} | asked for i, (a, b) in enumerate(shown)]
    write_table(write_all(tmp_path) / "blink/Art_Style/val-0.parquet", rows)

    def said(model, *flags):
        more = "--data", tmp_path, "--max-new-tokens", 1, "--out", tmp_path / "out"
        call(evaluate, "--checkpoint", model, "--benchmark", "blink", "mmvp", *more, *flags)
        out = capsys.readouterr().out
        return json.loads(out)["benchmarks"] if "--json" in flags else out

    blink, mmvp = said(run, "--json").values()
    assert blink["trained_photos"] == {"found": 3, "of": 4, "complete": True}
    assert blink["trained_on"] == [f"val_Jigsaw_{i}" for i in (1, 2, 3, 4)] and mmvp["trained_on"] == []
    assert said(run, "--json", "--limit", 1)["blink"]["trained_photos"] == {"found": 0, "of": 1, "complete": True}
    for text in (said(run), said(run, "--latent-steps", 1, 2)):
        assert "on 3 of these 4 photos" in text and "4 questions are NOT HELD OUT" in text and "on 0 of these 2" in text

    record = shutil.copytree(run, tmp_path / "copy") / "trained_photos.npz"
    with record.open("wb") as file:  # as the starter's is
        Seen.read(run / record.name)._replace(thumbnails=stack([]), has_thumbnails=False).write(file)
    assert "at least 1 of these 4 photos" in said(record.parent)
    record.unlink()
    assert "an unknown number of these 4 photos" in said(record.parent)
    assert said(record.parent, "--json")["blink"]["trained_on"] is None


def test_a_benchmarks_image_is_decoded_once_for_all_checks_and_a_bad_one_is_named(run, qwen, tmp_path, monkeypatch):
    decoded, thumbnail = [], images.thumbnail
    monkeypatch.setattr(images, "thumbnail", lambda image: (decoded.append(image.size), thumbnail(image))[1])
    data = write_all(tmp_path) / "mmvp"
    flags = "--checkpoint", qwen, run, "--benchmark", "mmvp", "--data", data, "--max-new-tokens", 1, "--out", tmp_path
    call(evaluate, *flags)
    assert len(decoded) == 2
    (data / "MMVP Images/2.jpg").write_text("no image")
    with pytest.raises(UserError, match=r"Questions.csv, line 3: .*2.jpg: not a readable image"):
        call(evaluate, *flags)


def test_saved_replies_may_be_one_json_list(tmp_path, capsys):
    data, file = write_table(tmp_path / "x.tsv", [kit_row(i, png(i)) for i in range(4)]), tmp_path / "replies.json"
    rows = [{"id": i, "prediction": letter, "right": letter == "B"} for i, letter in enumerate("BBBA")]
    file.write_text(json.dumps(rows, indent=2), encoding="utf-8-sig")
    call(evaluate, "--benchmark", "tsv", "--data", data, "--predictions", file, "--json")
    assert json.loads(capsys.readouterr().out)["accuracy"] == 75
    call(evaluate, "--compare", file, file)
    assert "on 4 independent questions" in capsys.readouterr().out


def test_rows_of_a_table_that_show_one_image_are_one_unit(tmp_path, scored):
    rows = [kit_row(i, image) for i, image in enumerate([png(1), png(1), "0", png(2), "3", png(3)])]
    result = scored("tsv", write_table(tmp_path / "x.tsv", rows), dict(enumerate("BBBAAB")))
    expected = share([True, True, True, False, False, True], list("aaabbc"))
    assert (result["units"], result["intervals"]["accuracy"]) == (3, pytest.approx(expected[2:], abs=1e-3))


def test_saved_replies_with_missing_repeated_and_unknown_ids(tmp_path, scored):
    data = write_table(tmp_path / "x.tsv", [kit_row(i, "no image") for i in range(4)])
    result = scored("tsv", data, [(0, "B"), (1, "B"), (1, "B"), (2, "B"), (2, "A"), (9, "B")])
    assert (result["missing"], result["repeated"], result["unknown"]) == (["3"], ["1", "2"], ["9"])
    assert (result["accuracy"], result["counts"]["accuracy"], result["unreadable"]) == (66.6667, 3, 1)
    assert result["partial"]


def test_replies_to_both_of_hrbenchs_files_must_say_which(tmp_path, scored):
    with pytest.raises(UserError, match='line 1: needs "part"'):
        scored("hrbench", write_all(tmp_path) / "hrbench", {0: "B"})


@needs_samples
@pytest.mark.parametrize(
    ("model", "official", "right"),
    [("GPT4o", 60.04, 1139), ("QwenVLMax", 40.28, 751), ("llava_v1.5_13b", 42.66, 805), ("llava-v1.6-34b", 46.80, 878)],
)
def test_blinks_published_scores(scored, model, official, right):
    saved = json.loads((REAL / f"blink/outputs/val_predictions/{model}.json").read_text())
    # Four extracted answers are "(C) Point C", which BLINK's exact match takes for no option, and we would read as C.
    result = scored("blink", REAL / "blink", {id: "(Z)" if len(said) > 3 else said for id, said in saved.items()})
    assert (round(result["task_mean"], 2), result["accuracy"]) == (official, round(100 * right / 1901, 4))
    assert not result["partial"] and len(result["subsets"]["counts"]) == 14
    assert "OLD" in result["answer_key"]


@needs_samples
def test_blinks_old_answer_key_is_known_in_a_table_too_and_no_other_is_taken_for_it(tmp_path, scored, capsys):
    old = {id: said[1] for id, said in json.loads((REAL / "blink/val_answers.json").read_text()).items()}
    for answers, is_old in ((old, True), (old | {"val_Relative_Reflectance_134": "A"}, False)):
        rows = [kit_row(id, "", C="x", answer=answers[id]) for id in answers if "Reflectance" in id]
        result = scored("tsv", write_table(tmp_path / "BLINK.tsv", rows), {rows[0]["index"]: "A"})
        judged = write_lines(tmp_path / "a.jsonl", [{"id": id, "answer": answers[id], "right": True} for id in answers])
        call(evaluate, "--compare", judged, judged)
        assert ("answer_key" in result) == ("OLD answers" in capsys.readouterr().out) == is_old


@needs_samples
@pytest.mark.parametrize(
    ("model", "scores", "misread"), [("13b", [58.0442, 28.6127, 28.1319], 1), ("8b", [52.2608, 22.2543, 20.6593], 3)]
)
def test_hallusionbenchs_published_scores(scored, model, scores, misread):
    saved = read_lines(REAL / f"hallusionbench/outputs/vila_{model}_HallusionBench.jsonl")
    # The publishers' rule cannot read "Yes, ... with no potatoes present." Those replies are blanked, as they did.
    unknown = {row["index"] for row in saved if row["extracted"] == "Unknown" and row["prediction"].startswith("Yes,")}
    assert len(unknown) == misread
    replies = {row["index"]: "" if row["index"] in unknown else row["prediction"] for row in saved}
    result = scored("hallusionbench", REAL / "hallusionbench", replies)
    assert [result[name] for name in ("aAcc", "fAcc", "qAcc")] == scores
    assert [result["counts"][name] for name in ("aAcc", "fAcc", "qAcc")] == [951, 346, 455]
    assert result["partial"] and len(result["missing"]) == 178


@needs_samples
def test_vstars_published_score(scored):
    # The saved run gives a place in its own list of sentences, where 0 is right. The official options are shuffled.
    saved = json.loads((REAL / "vstar/outputs/seal_eval_result_from_paper.json").read_text())
    chosen = {f"{kind}/{row['image']}": row["option_chosen"] for kind, rows in saved.items() for row in rows}
    replies = {}
    for row in read_lines(REAL / "vstar/test_questions.jsonl"):
        replies[row["question_id"]] = "AB"[row["label"] == "A"] if chosen[row["image"]] else row["label"]
    result = scored("vstar", REAL / "vstar", replies)
    figures = result["accuracy"], result["subsets"]["direct_attributes"], result["subsets"]["relative_position"]
    assert [round(figure, 2) for figure in figures] == [75.39, 74.78, 76.32] and not result["partial"]


@needs_samples
def test_hrbenchs_score_from_a_saved_run(scored):
    saved = read_lines(REAL / "hrbench/outputs/llava-v1.5-7b_hr_4k_baseline.jsonl")
    result = scored(
        "hrbench", REAL / "hrbench", {row["index"] + k: row["output"][k] for row in saved for k in range(4)}
    )
    assert [result["subsets"][name] for name in ("4k", "single", "cross")] == [37.125, 39.25, 35]
    assert result["accuracy"] == 37.125 and result["partial"]


@needs_samples
def test_one_constant_answer_gets_half_of_mmvp_and_no_pair(scored):
    result = scored("mmvp", REAL / "mmvp", dict.fromkeys(range(1, 301), "(a)"))
    assert (result["accuracy"], result["pair_accuracy"], result["counts"]["pair_accuracy"]) == (50, 0, 150)


@needs_samples
def test_the_real_seed_and_blink_records_read():
    (seed,), blink = (benchmarks.read(name, REAL / name, images=True) for name in ("seed2plus", "blink"))
    assert (seed.options["D"], seed.answer, seed.subsets) == ("8,950", "D", ("chart",))
    assert (len(blink), sum(len(q.images) for q in blink)) == (36, 60)


def test_examples_about_one_photo_are_one_unit(tmp_path):
    shown = [
        ("a", ["p"]),
        ("b", ["q"]),
        ("c", ["q", "p"]),
        ("a", []),
        ("d", []),
        ("", ["chat"]),
        ("", ["chat"]),
        ("", []),
    ]
    records = [
        {"id": id, "images": [image] if image else [], "question": "?", "answer": "a", "photos": photos}
        for id, (image, photos) in enumerate(shown)
    ]
    units = [q.unit for q in benchmarks.read("examples", write_lines(tmp_path / "e.jsonl", records), images=False)]
    assert [units.index(unit) for unit in units] == [0, 0, 0, 0, 4, 5, 5, 7]


@pytest.mark.parametrize("kind", ["one file", "copies", "resized copies", "as second images"])
def test_an_interval_rests_on_the_photos_however_they_are_stored(tmp_path, capsys, kind):
    records = []
    for i in range(60):
        names = [f"{i % 3 if kind == 'one file' else i}.jpg"]
        photo(i % 3).resize((96 + i * (kind == "resized copies"), 64)).save(tmp_path / names[0])
        if kind == "as second images":
            names.insert(0, f"other-{i}.jpg")
            photo(100 + i).save(tmp_path / names[0])
        records.append({"id": i, "images": names, "question": "?", "answer": "yes"})
    replies = write_lines(tmp_path / "r.jsonl", [{"id": i, "prediction": "yes" if i % 3 else "no"} for i in range(60)])
    data = "--data", write_lines(tmp_path / "e.jsonl", records)
    call(evaluate, *data, "--predictions", replies)
    out = capsys.readouterr().out
    assert "66.67 [20.8, 93.9]" in out and "on 3 photos" in out  # Wilson's interval for 2 of 3
    call(evaluate, *data, "--compare", replies, replies)
    assert "on 3 photos" in capsys.readouterr().out

    (tmp_path / "0.jpg").unlink()
    call(evaluate, *data, "--predictions", replies)
    assert "copies of one photo count as independent" in capsys.readouterr().out


def test_questions_without_images_are_not_called_photos(tmp_path, capsys):
    asked = [{"id": i, "images": [], "question": "?", "answer": "a", "prediction": "a"} for i in range(4)]
    for records, said in (
        (asked, "4 independent questions"),
        ([r | {"photos": ["p"]} for r in asked], "1 independent g"),
    ):
        call(evaluate, "--data", file := write_lines(tmp_path / "e.jsonl", records), "--predictions", file)
        assert f"on {said}" in capsys.readouterr().out


def test_questions_for_infer_keep_their_ids_and_images(tmp_path):
    records = [{"id": 7, "image": "a.png", "images": []}, {"id": "007", "images": [], "image_path": "b.png"}]
    file = write_lines(tmp_path / "q.jsonl", [record | {"question": "?"} for record in records])
    expected = [(7, [tmp_path / "a.png"]), ("007", [tmp_path / "b.png"])]
    assert [(question.id, question.images) for question in benchmarks.unlabelled(file)] == expected


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"id": "7"}, "the id '7' is also at .*line 1"),
        ({"image": "b.png"}, "name different images"),
        ({"question": "x" * 4_000_000}, "longer than the limit of 4,000,000 bytes"),
    ],
)
def test_a_question_for_infer_that_is_ambiguous_or_too_long_is_refused(tmp_path, fields, cause):
    record = {"question": "?", "images": ["a.png"]}
    with pytest.raises(UserError, match=f"line 2: .*{cause}"):
        benchmarks.unlabelled(write_lines(tmp_path / "q.jsonl", [record | {"id": 7}, record | fields]))
