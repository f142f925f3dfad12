"""prepare.py mix and show."""

import json
import random
import shutil
import zipfile
from collections import Counter
from io import BytesIO
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

import prepare
from common.console import UserError
from corpus.images import open_image, stack, thumbnail
from corpus.photos import ALIKE, SAME_COLOUR, Album, photo_of_each, signatures
from data import read_examples
from evaluation.benchmarks import BENCHMARKS
from sources.mix import make_multiple_choice, quotas, wrong_options
from sources.scene import BRIEFLY
from tests.fixtures import SHARED, full_disk, needs_samples, photo, put_on_hub, read_lines, split, write_lines
from tests.launching import call
from tests.test_benchmarks import THE_SIX, kit_row, write_all, write_table
from tests.test_layout import modules_loaded_by


def example(source, number, answer="red", question="What color is the cup?", **more):
    objects = [{"id": id, "name": name, "box": [0, 0, 9, 9]} for id, name in (("a", "cup"), ("b", "desk"))]
    asked = {"question": f"{question}\n{BRIEFLY}", "answer": answer, "objects": objects, "targets": [["a", "on", "b"]]}
    return {"id": f"{source}-{number}", "images": [f"{source}-{number}.jpg"], "source": source, **asked} | more


@pytest.fixture
def benchmarks(tmp_path, hub, monkeypatch):
    """The folders of the six, in the hub's cache as if they had been downloaded, and had two questions each."""
    root, folders = write_all(tmp_path / "benchmarks"), {}
    for name, benchmark in THE_SIX.items():
        monkeypatch.setitem(BENCHMARKS, name, benchmark._replace(size=2))
        repository = hub / f"datasets--{benchmark.hub.replace('/', '--')}"
        folders[name] = shutil.copytree(root / name, repository / "snapshots" / ("0" * 40))
        (repository / "refs").mkdir()
        (repository / "refs/main").write_text("0" * 40)
    return folders


@pytest.fixture
def data(tmp_path, monkeypatch, benchmarks):
    """Photos 0 to 99 in GQA; 50 to 99 again, smaller, in VSR; and 0 to 9 as other pixels but the same ids in PSG."""
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "data").mkdir()
    for source, numbers, size in (
        ("gqa", range(100), (96, 64)),
        ("vsr", range(50, 100), (48, 40)),
        ("psg", range(10), (96, 64)),
    ):
        records = []
        for n in numbers:
            photo(n + 1000 * (source == "psg"), size).save(folder / f"{source}-{n}.jpg")
            photos = {"gqa": [f"vg:{n}"], "vsr": [f"coco:{n}"], "psg": [f"vg:{n}", f"coco:{n}"]}[source]
            relation = {"gqa": "on top of", "vsr": "ON", "psg": "on"}[source]
            records.append(example(source, n, photos=photos, targets=[["a", relation, "b"]]))
        write_lines(folder / f"{source}.jsonl", records)
    photo(20, (200, 130)).save(folder / "test.jpg")
    (folder / "vsr.evaluation.json").write_text(json.dumps({"coco:3": None, "coco:777": "test.jpg"}))
    return folder


def mixed(data, *flags):
    call(prepare, "mix", *flags)
    return [read_lines(data / name) for name in ("train.jsonl", "train_held_out.jsonl")]


def numbers(records):
    return {int(record["id"].split("-")[1]) for record in records}


def test_the_papers_proportions(data, capsys):
    assert sum(quotas(351_139).values()) == 351_139
    training, _ = mixed(data, "--size", 117, "--held-out", 0)
    assert Counter(record["source"] for record in training) == {"gqa": 84, "psg": 2, "vsr": 1}
    assert "openimages: 0 of 16, 16 short" in capsys.readouterr().out


@pytest.mark.parametrize("seed", range(3))
def test_no_photo_is_on_both_sides_in_any_source(data, seed):
    training, held = mixed(data, "--seed", seed)
    assert len(held) == 15 and not numbers(training) & numbers(held)
    corpus = read_examples(data / "train.jsonl")
    assert corpus.relations == ["on"]
    first, second = (numbers(training[i] for i in side) for side in split(corpus))  # train.py's own split too
    assert second and not first & second
    assert mixed(data, "--seed", seed) == [training, held]


def test_evaluation_photos_stay_out_by_id_and_by_pixels(data):
    assert set(range(100)) - numbers(sum(mixed(data), [])) == {3, 20}
    assert len(sum(mixed(data, "--keep-evaluation-images"), [])) == 160


def jpeg(number):
    photo(number, (150, 90)).save(stored := BytesIO(), "JPEG", quality=60)
    return stored.getvalue()


def edit_table(path, edit):
    write_table(path, edit(pyarrow.parquet.read_table(path).to_pylist()))


def put_in_blink(benchmarks, number):
    table = benchmarks["blink"] / "Art_Style/val-0.parquet"
    edit_table(table, lambda rows: [rows[0] | {"image_4": None}, rows[1] | {"image_4": {"bytes": jpeg(number)}}])


def test_gqa_alone_loses_the_photos_of_each_benchmark(data, benchmarks, capsys):
    (benchmarks["vstar"] / "direct_attributes/1.png").write_bytes(jpeg(11))
    write_table(benchmarks["hrbench"] / "hr_bench_8k.tsv", [kit_row(i, jpeg(12)) for i in range(4)])
    (benchmarks["mmvp"] / "MMVP Images/2.jpg").write_bytes(jpeg(13))
    put_in_blink(benchmarks, 14)
    with zipfile.ZipFile(benchmarks["seed2plus"] / "text_rich.zip", "w") as archive:
        archive.writestr("text_rich/1.png", jpeg(15))
    table = benchmarks["hallusionbench"] / "data/image-0.parquet"
    edit_table(table, lambda rows: [rows[0] | {"image": {"bytes": jpeg(16)}}])
    assert set(range(100)) - numbers(sum(mixed(data, data / "gqa.jsonl"), [])) == set(range(11, 17))
    assert "compared 100 images with 10 evaluation images, and dropped 6 examples" in capsys.readouterr().out


@pytest.mark.parametrize(
    "marks",
    [
        {"source": "mine", "photos": ["coco:7"]},
        {"source": "llava"},
        {"source": "coco", "photos": ["roboflow:holiday_jpg"]},
        {"source": None},
        {"source": "mine", "images": ["gqa-9.jpg", "gqa-7.jpg"]},
    ],
)
def test_a_benchmarks_photo_is_dropped_whatever_its_source_or_name(data, benchmarks, marks):
    put_in_blink(benchmarks, 7)
    file = write_lines(data / "mine.jsonl", [example("gqa", 7) | marks, example("gqa", 8) | {"source": "mine"}])
    assert numbers(mixed(data, file)[0]) == {8}


@pytest.mark.parametrize(
    ("name", "absent", "cause"),
    [
        ("mmvp", "../..", "MMVP/MMVP: could not download"),
        ("blink", None, "has only 1 of BLINK's 2 questions"),
        ("hrbench", "hr_bench_8k.tsv", "has only 1 of HR-Bench's 2 questions"),
        ("hallusionbench", "data/image-0.parquet", "has only 1 of Hallusion's 2 questions"),
        ("mmvp", "MMVP Images/2.jpg", "2.jpg: a benchmark's image is missing"),
        ("vstar", "direct_attributes", "1.png: a benchmark's image is missing"),
        ("seed2plus", "text_rich.zip", "1.png: a benchmark's image is missing"),
    ],
)
def test_without_the_whole_of_a_benchmark_no_photo_is_mixed_unless_asked(data, benchmarks, name, absent, cause):
    if absent:
        path = (benchmarks[name] / absent).resolve()
        (shutil.rmtree if path.is_dir() else Path.unlink)(path)
    else:
        edit_table(benchmarks[name] / "Art_Style/val-0.parquet", lambda rows: rows[:1])
    file = write_lines(data / "one.jsonl", [example("gqa", 0) | {"source": "mine"}])
    with pytest.raises(UserError, match=f"(?s){cause}.*prepare.py fetch.*--keep-evaluation-images") as refusal:
        mixed(data, file)
    assert "--data" not in str(refusal.value) and not list(data.glob("*train*"))
    assert len(mixed(data, file, "--keep-evaluation-images")[0]) == 1


def test_a_benchmarks_damaged_image_stops_the_mix(data, benchmarks):
    (benchmarks["mmvp"] / "MMVP Images/2.jpg").write_bytes(jpeg(13)[:300])
    with pytest.raises(UserError, match="MMVP Images/2.jpg"):
        mixed(data)


def test_fetch_gives_the_model_and_the_six_benchmarks_or_names_what_it_lacks(qwen, benchmarks, hub, capsys):
    put_on_hub(qwen, "someone/tiny", hub)
    call(prepare, "fetch", "--model", "someone/tiny")
    model, *others = map(Path, capsys.readouterr().out.splitlines())
    assert any(model.glob("*.safetensors")) and others == list(benchmarks.values())
    with pytest.raises(UserError, match="Qwen/Qwen2.5-VL-7B-Instruct: "):
        call(prepare, "fetch")


@pytest.mark.slow
def test_mixing_text_alone_loads_no_benchmark_and_no_model(data):
    file = write_lines(data / "mine.jsonl", [{"id": 1, "images": [], "question": "Q", "answer": "A"}])
    loaded = modules_loaded_by("prepare", "mix", file, "--out", data / "train.jsonl")
    assert "sources" in loaded and not loaded & {"evaluation", "transformers"}


def frames(count, movers, seed):
    """Thumbnails from a fixed camera, with some noise, and with small things that move."""
    rng = np.random.default_rng(seed)
    noisy = thumbnail(photo(0)) + rng.integers(-3, 4, (count, 16, 16, 3))
    for _ in range(movers):
        rows, columns = rng.integers(3, size=(2, count))
        noisy[np.arange(count), rows, columns, 2] += rng.choice([-70, -35, 35, 70], count)
    return stack(noisy.clip(0, 255))


@pytest.mark.parametrize("movers", [0, 1, 3, 5])
def test_few_pairs_link_a_fixed_cameras_frames_just_as_all_pairs_do(movers):
    these, those = frames(70, movers, 1), frames(90, movers, 2)
    alike = signatures(these) @ signatures(those).T >= ALIKE
    every = np.argwhere(alike & (np.abs(these[:, None].astype(int) - those).max((2, 3, 4)) <= SAME_COLOUR))
    found = list(Album(those).copies_of(these))

    def photos(pairs):
        names = [[f"this {i}"] for i in range(70)] + [[f"that {j}"] for j in range(90)]
        return photo_of_each(names + [[f"this {i}", f"that {j}"] for i, j in pairs])[:160]

    assert alike.all() and 0 < len(found) < 160 and photos(found) == photos(every)


def test_exclude_finds_resized_copies_in_files_and_tables(data, tmp_path):
    (benchmark := tmp_path / "benchmark").mkdir()
    with pytest.raises(UserError, match="holds no image"):
        mixed(data, "--exclude", benchmark)
    photo(60, (300, 300)).save(benchmark / "x.HEIC")
    photo(30, (40, 30)).save(stored := BytesIO(), "JPEG", quality=50)
    pyarrow.parquet.write_table(pyarrow.table({"image_1": [{"bytes": stored.getvalue()}]}), benchmark / "x.parquet")
    assert set(range(100)) - numbers(sum(mixed(data, "--exclude", benchmark), [])) == {3, 20, 30, 60}


def test_ones_own_file_is_taken_whole_and_never_replaced(data):
    write_lines(data / "mine.jsonl", [{"id": i, "images": [], "question": "Q", "answer": 1} for i in range(7)])
    assert len(mixed(data, data / "mine.jsonl", "--size", 1)[0]) == 7
    with pytest.raises(UserError, match="one of the files to mix"):
        mixed(data, data / "mine.jsonl", "--out", data / "mine.jsonl")
    (data / "mine.jsonl").replace(data / "train.jsonl")
    with pytest.raises(UserError, match="will not replace it"):
        mixed(data)


@pytest.mark.parametrize("files", [["gqa", "vsr"], ["both"]], ids=["across files", "within a file"])
def test_resized_copies_without_a_source_or_ids_stay_together(data, files):
    bare = {
        name: [r | {"source": ["x"], "photos": []} for r in read_lines(data / f"{name}.jsonl")]
        for name in ("gqa", "vsr")
    }
    bare["both"] = bare["gqa"] + bare["vsr"]
    training, held = mixed(data, *(write_lines(data / f"my-{name}.jsonl", bare[name]) for name in files))
    assert len(held) >= 14 and not numbers(training) & numbers(held)


def test_targets_are_found_before_relations_are_renamed(data):
    record = example("gqa", 0)
    record |= {"source": "mine", "question": "What is the cup beside?", "answer": "it", "targets": None}
    record["relations"] = [["a", "beside", "b"], ["a", "on", "b"]]
    (training,), _ = mixed(data, write_lines(data / "mine.jsonl", [record]))
    assert training["targets"] == [["a", "next to", "b"]]


def test_two_files_may_use_one_id_but_an_example_is_taken_once(data, capsys):
    own = [example("gqa", n) | {"source": "mine", "id": id} for n, id in ((0, "x"), (1, "x"), (0, "x"), (2, "x#2"))]
    training, _ = mixed(data, *(write_lines(data / f"{n}.jsonl", [record]) for n, record in enumerate(own)))
    assert {r["images"][0]: r["id"] for r in training} == {"gqa-0.jpg": "x", "gqa-1.jpg": "x#2", "gqa-2.jpg": "x#2#2"}
    assert "1 dropped: a repeated example; the first is x, " in capsys.readouterr().out
    assert len(read_examples(data / "train.jsonl")) == 3


def test_a_disk_that_fills_at_any_write_leaves_the_old_pair(data):
    before, size = mixed(data), (data / "train.jsonl").stat().st_size
    for room in (100, size // 2, size - 200):
        with full_disk(room), pytest.raises(OSError):
            call(prepare, "mix", "--seed", 1)
        assert [read_lines(data / name) for name in ("train.jsonl", "train_held_out.jsonl")] == before
    assert not list(data.glob(".*.partial")) and mixed(data, "--seed", 1) != before


def test_lettered_options_hold_the_answer_once_in_any_place():
    colors = ["red", "blue", "green", "white", "black"]
    answers = [random.Random(i).choice(colors) for i in range(1000)]
    records = [example("clevr", i, answer, choices=colors) for i, answer in enumerate(answers)]
    assert make_multiple_choice(records, 0.8, random.Random(0)) == 800
    letters = Counter(record["answer"] for record in records)
    assert all(160 < letters[letter] < 240 for letter in "ABCD")
    for record, answer in zip(records, answers, strict=True):
        if record["answer"] != answer:
            options = dict(line.split() for line in record["question"].splitlines()[1:-1])
            assert options[f"({record['answer']})"] == answer and len(set(options.values())) == 4


@pytest.mark.parametrize(
    ("question", "answer", "choices", "wrong"),
    [
        ("Is it red?", "yes", None, {"no"}),
        ("How many cups are there?", "0", None, {"1", "2", "3"}),
        ("Count the cups.", "zero", None, {"one", "two", "three"}),
        ("Is the cup red or blue?", "red", ["blue", "red"], {"blue"}),
        ("Which digit is on the sign?", "4", None, set()),  # it may show several
        ("Is the cup red or blue?", "green", ["blue", "red"], set()),
        ("What is it?", "cat", "a cat or a dog", set()),
    ],
)
def test_wrong_options_follow_from_the_answer_or_are_listed(question, answer, choices, wrong):
    assert set(wrong_options(example("gqa", 0, answer, question, choices=choices), random.Random(0))) == wrong


@pytest.mark.parametrize(
    ("question", "answers"),
    [
        ("What animal is it?", ["kitten", "cat"]),
        ("What is he wearing?", ["shoes", "sneakers", "shirt"]),
        ("What is on the floor?", ["box", "boxes"]),
        ("Who is jumping?", ["skateboarder", "man"]),
        ("What color is the zebra?", ["black", "white"]),
        ("What is the chair made of?", ["wood", "leather"]),
        ("Where are the trees?", ["left", "right"]),
    ],
)
def test_a_question_that_could_have_two_true_answers_stays_open(question, answers):
    records = [example("gqa", i, answer, question) for i, answer in enumerate(answers)]
    assert make_multiple_choice(records, 1, random.Random(0)) == 0


def test_show_counts_and_draws(data, capsys):
    call(prepare, "show", data / "psg.jsonl")
    assert "10 examples\n       10  psg\ntargets, by relation\n       10  on" in capsys.readouterr().out
    assert np.asarray(Image.open(data / "psg.sheet.png")).std() > 10


@needs_samples
def test_real_photos_match_their_small_copies_and_not_each_other():
    def copy(path):
        Image.open(path).convert("RGB").resize((112, 112)).save(stored := BytesIO(), "JPEG", quality=40)
        return stored

    paths = sorted((SHARED / "sources/gqa/images").iterdir())
    originals, copies = (stack(thumbnail(open_image(s)) for s in sources) for sources in (paths, map(copy, paths)))
    alike = signatures(originals) @ signatures(copies).T
    others = (alike - 2 * np.eye(len(paths))).max()
    print(alike.diagonal().min(), others)
    assert others < ALIKE <= alike.diagonal().min()
    assert list(Album(originals).copies_of(copies)) == [(i, i) for i in range(len(paths))]
