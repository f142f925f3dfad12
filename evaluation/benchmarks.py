"""The paper's six benchmarks, VLMEvalKit's files and our own examples, each read into a list of Questions.

A reader takes a folder in the official layout. With `images` false it touches no image, which is enough for scoring.
"""

import base64
import hashlib
import re
import string
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from common import hub
from common.console import UserError, progress
from common.files import cache_folder, replacing
from common.records import Row, image_names, items, json_dict, json_lines, json_rows, parquet, table
from corpus.corpus import Corpus, numbered_examples
from corpus.examples import BY_LETTER, Parser, text_of, with_options
from corpus.photos import Album, photo_of_each
from data import parse_example
from evaluation.answerer import Question
from evaluation.matching import normalize
from evaluation.replies import options_in, read_choice
from saving.older_formats import parser_for


def choice(
    row: Row, id: str, text: str, options: dict[str, str], answer: str, images: list[Path], **more: Any
) -> Question:
    letter = row.text(answer).strip("()").upper()
    if len(options) < 2 or letter not in options:
        raise UserError(
            f"{row.where}: the answer {row[answer]!r:.40} is not one of two or more options {list(options)}"
        )
    return Question(row.text(id), row.where, text, letter, images, options, **more)


def unpack(data: bytes) -> Path:
    """An image from inside a table, as a file in the cache, so that a table's images need not fit in memory."""
    name = hashlib.sha256(data).hexdigest()[:32]
    with suppress(OSError):
        path = cache_folder() / "images" / name
        if not path.exists() or path.read_bytes() != data:
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path, binary=True) as file:
                file.write(data)
        return path
    (path := Path(scratch_folder().name) / name).write_bytes(data)
    return path


@cache
def scratch_folder() -> TemporaryDirectory:
    """For where there can be no cache. It is removed when the command ends."""
    return TemporaryDirectory()


def find(folder: Path, *patterns: str) -> list[Path]:
    """The files that match the first pattern that has any."""
    for pattern in patterns:
        if found := sorted(folder.glob(pattern)):
            return found
    raise UserError(f"{folder}: not a folder that holds {' or '.join(patterns)}")


def vstar(folder: Path, images: bool) -> Iterator[Question]:
    # Not the JSON file beside each image: those always list the right option first.
    for row in json_lines(find(folder, "test_questions.jsonl")[0]):
        text, image = row.text("text"), folder / row.text("image")
        options = dict(re.findall(r"(?m)^\(([A-Z])\) (.*)$", text))
        yield choice(row, "question_id", text, options, "label", [image], subsets=(row.text("category"),))


def hrbench(folder: Path, images: bool) -> Iterator[Question]:
    find(folder, "hr_bench_[48]k*.tsv", "hr_bench_[48]k*.parquet")
    for part in ("4k", "8k"):
        files = [
            path for end in (".tsv", ".parquet", "_*.tsv") for path in sorted(folder.glob(f"hr_bench_{part}{end}"))
        ]
        for q in vlmevalkit(files[0], images) if files else ():
            rotations = "|".join([q.text.splitlines()[0], *sorted(q.options.values())])
            yield replace(q, part=part, unit=rotations, subsets=(part, *q.subsets))


def mmvp(folder: Path, images: bool) -> Iterator[Question]:
    for row in table(find(folder, "Questions.csv")[0]):
        if "lndex" in row:  # as some copies of the file spell it
            row["Index"] = row["lndex"]
        index, (_, *parts) = row.text("Index"), re.split(r"\(([a-d])\)", row.text("Options"))
        if not index.isdecimal():
            raise UserError(f'{row.where}: "Index" must be a whole number, not {index!r:.40}')
        options = {letter.upper(): text.strip() for letter, text in zip(parts[::2], parts[1::2], strict=True)}
        text, pair = with_options(row.text("Question"), options), f"pair {(int(index) + 1) // 2}"
        image = folder / "MMVP Images" / f"{index}.jpg"
        yield choice(row, "Index", text, options, "Correct Answer", [image], unit=pair, groups={"pair_accuracy": pair})


def blink(folder: Path, images: bool) -> Iterator[Question]:
    def task(id: str) -> tuple[str]:
        return (id.removeprefix("val_").rpartition("_")[0],)

    # BLINK's repository has a file of the answers alone. With it, replies can be scored by their letters.
    listed = not images and (folder / "val_answers.json").exists()
    answers = dict(json_dict(folder / "val_answers.json")) if listed else {}
    columns = [f"image_{i}" for i in range(1, 5)]
    for path in sorted(folder.glob("*/val-*.parquet")) if listed else find(folder, "*/val-*.parquet"):
        for row in parquet(path, leave_out=() if images else columns):
            files = [unpack(row[column]["bytes"]) for column in columns if row.get(column)]
            options = dict(zip(string.ascii_uppercase, row["choices"], strict=False))
            text = f"{row.text('prompt')}\n{BY_LETTER}"
            yield choice(row, "idx", text, options, "answer", files, subsets=task(row.text("idx")))
            answers.pop(row["idx"], None)
    for id, answer in answers.items():
        row = Row(f"{folder / 'val_answers.json'}, {id}", {"idx": id, "answer": answer})
        yield choice(row, "idx", "", dict.fromkeys("ABCD", ""), "answer", [], subsets=task(id))


# BLINK's authors corrected the answers to its 134 questions of Relative_Reflectance in September 2025, on the hub
# (github.com/zeyofu/BLINK_Benchmark/issues/13). This is a digest of the old ones, from their val_answers.json.
OLD_BLINK_KEY = "4fb892cf7d480280"


def answer_key_note(answers: Mapping[str, Any]) -> dict[str, str]:
    """From the right answers by id, whichever file they were read from."""
    letters = "".join(str(answers.get(f"val_Relative_Reflectance_{number}")) for number in range(1, 135))
    if not hashlib.sha256(letters.encode()).hexdigest().startswith(OLD_BLINK_KEY):
        return {}
    return {"answer_key": "BLINK's OLD answers to Relative_Reflectance, which its authors corrected in September 2025"}


def seed2plus(folder: Path, images: bool) -> Iterator[Question]:
    zipped = images and not (folder / "text_rich").exists() and (folder / "text_rich.zip").exists()  # as on the hub
    try:
        archive = zipfile.Path(folder / "text_rich.zip") if zipped else None
        for row in json_rows(find(folder, "SEED-Bench-2-plus-text-rich.json")[0]):
            name, options = row.text("data_id"), {letter: str(row[f"choice_{letter}"]).strip() for letter in "ABCD"}
            image = unpack((archive / name).read_bytes()) if archive else folder / name
            text, kind = with_options(row.text("question"), options), row.text("question_image_type")
            yield choice(row, "question_id", text, options, "answer", [image], unit=name, subsets=(kind,))
    except (zipfile.BadZipFile, KeyError) as error:
        raise UserError(f"{folder / 'text_rich.zip'}: damaged ({error})") from None


def hallusionbench(folder: Path, images: bool) -> Iterator[Question]:
    for path in find(folder, "HallusionBench.json", "data/*image-*.parquet"):  # GitHub's layout, or the hub's
        for row in json_rows(path) if path.suffix == ".json" else parquet(path, leave_out=() if images else ["image"]):
            fields = ("category", "subcategory", "visual_input", "set_id", "figure_id", "question_id")
            category, subcategory, visual, set_id, figure, question = id = [row.text(name) for name in fields]
            if row.text("gt_answer") not in ("0", "1"):
                raise UserError(f'{row.where}: "gt_answer" must be "0" or "1", not {row["gt_answer"]!r:.40}')
            unit, files = f"{category} {subcategory} {set_id}", []
            groups = {"qAcc_all": f"{unit} {question}"}
            if visual != "0":
                groups = {"aAcc": "_".join(id), "qAcc": f"{unit} {question}", "fAcc": f"{unit} {figure}"} | groups
                stored = row.get("image")
                files = [unpack(stored["bytes"]) if stored else folder / "hallusion_bench" / row.text("filename")]
            text = f"{row.text('question')}\nAnswer yes or no."
            answer = "yes" if row.text("gt_answer") == "1" else "no"
            yield Question("_".join(id), row.where, text, answer, files, yes_no=True, unit=unit, groups=groups)


def vlmevalkit(path: Path, images: bool) -> list[Question]:
    if path.suffix not in (".tsv", ".parquet") or not path.is_file():
        raise UserError(f"{path}: not a .tsv or .parquet file")
    questions, borrowed = [], []
    rows = table(path) if path.suffix == ".tsv" else parquet(path, leave_out=() if images else ["image"])
    for row in progress(rows, f"reading {path.name}", unit=" rows"):
        options = {letter: row.text(letter) for letter in string.ascii_uppercase if is_filled(row, letter)}
        asked = (f"{row.text('hint')}\n" if is_filled(row, "hint") else "") + row.text("question")
        index, subsets = row.text("index"), (row.text("category"),) if is_filled(row, "category") else ()
        unit = str(int(index) % 1_000_000) if index.isdecimal() else index  # how the format numbers rotations
        question = choice(row, "index", with_options(asked, options), options, "answer", [], unit=unit, subsets=subsets)
        questions.append(question)
        if images and "image" not in row and "image_path" not in row:
            raise UserError(f'{row.where}: no "image" among its fields {list(row)!r:.200}')
        if images and not is_filled(row, "image") and is_filled(row, "image_path"):
            question.images = [path.parent / name for name in items(row, "image_path")]
        elif images and is_filled(row, "image") and len(row.text("image")) <= 64:  # another row's index
            borrowed.append((question, row.text("image")))
        elif images and is_filled(row, "image"):
            try:
                question.images = [unpack(base64.b64decode(text)) for text in items(row, "image")]
            except ValueError as error:
                raise UserError(f'{row.where}: "image" is not base64 ({error})') from None
    owners = {question.id: question.images for question in questions if question.images}
    for question, index in borrowed:
        if index not in owners:
            raise UserError(f'{question.where}: "image" is {index!r}, but no row of that index holds an image')
        question.images = owners[index]
    if owners and (bare := [question for question in questions if not question.images]):
        raise UserError(f'{bare[0].where}: "image" is empty, though other rows have one')
    return questions


def tsv(path: Path, images: bool) -> list[Question]:
    questions = vlmevalkit(path, images)
    return by_photo(questions, [list(map(str, question.images)) for question in questions])


def by_photo(questions: list[Question], photos: Sequence[Sequence[str]]) -> list[Question]:
    """Questions on one photo are not independent, so their units are joined. `photos` names those of each question."""
    joined = photo_of_each([[f"unit {q.unit}", *names] for q, names in zip(questions, photos, strict=True)])
    first_unit: dict[str, str] = {}
    for question, photo in zip(questions, joined, strict=True):
        question.named_unit, question.unit = question.unit, first_unit.setdefault(photo, question.unit)
    return questions


def is_filled(row: Row, column: str) -> bool:
    return row.get(column) is not None and bool(str(row[column]).strip())


def parser_of(path: Path) -> Parser:
    """A run's held-out examples are read as that run read them."""
    return parser_for(path.parent) if path.name == "held_out.jsonl" else parse_example


def examples(path: Path, images: bool, limit: int | None = None) -> list[Question]:
    corpus = Corpus(path, parser_of(path)) if images else None  # with boxes checked against their images
    listed, questions = list(islice(numbered_examples(path, parser_of(path)), limit)), []
    units = photo_of_each([[*e.images[:1], *(f"photo {photo}" for photo in e.photos)] for _, e in listed])
    for i, ((line, e), unit) in enumerate(zip(listed, units, strict=True)):
        files = [path.parent / name for name in e.images]
        question = Question(e.id, f"{path}, line {line}", e.question, e.answer, files, unit=unit, example=e)
        question.subsets = (e.kind,) if e.kind else ()
        options = options_in(e.question)
        question.options = options if read_choice(e.answer, options) else {}  # which may be a letter or its text
        question.yes_no = normalize(e.answer) in (["yes"], ["no"])
        if corpus:
            question.checked, question.full_size = corpus.images_of(i), len(corpus)
        questions.append(question)
    return by_photo(questions, photos_in(corpus)[:limit] if corpus else [e.images for _, e in listed])


def photos_in(corpus: Corpus) -> list[list[str]]:
    """A name for each image of each example. Copies share theirs, even at another size or compression."""
    digests = [[image.digest] for image in corpus.images]
    for i, j in Album(corpus.thumbnails).copies_of(corpus.thumbnails):
        digests[i].append(corpus.images[j].digest)
    photos = photo_of_each(digests)
    return [[photos[image] for image in entry.images] for entry in corpus.entries]


def unlabelled(path: Path) -> list[Question]:
    """For infer.py --questions. A line must name its images, so that a misspelt field cannot drop them unseen."""
    questions = []
    for number, row in enumerate(json_lines(path), 1):
        if "images" not in row and "image" not in row:
            raise UserError(f'{row.where}: no "images" among its fields {list(row)!r:.200}')
        id = row.get("id", str(number))  # it comes back as it was given, so that 7 does not become "7"
        text_of(id, f'{row.where}: "id"')
        text = text_of(row["question"], f'{row.where}: "question"')
        questions.append(Question(id, row.where, text, "", [path.parent / name for name in image_names(row)]))
    return distinct(questions, path)


class Benchmark(NamedTuple):
    title: str
    read: Callable[[Path, bool], Iterable[Question]]
    size: int | None = None  # questions in a full run
    hub: str = ""
    download: str = "*"
    task_mean: str = ""  # the name of the figure that is a mean over tasks, if it has one


BENCHMARKS = {
    "vstar": Benchmark("V*", vstar, 191, "craigwu/vstar_bench"),
    "hrbench": Benchmark("HR-Bench", hrbench, 1600, "DreamMr/HR-Bench", "hr_bench_?k.tsv", task_mean="accuracy"),
    "mmvp": Benchmark("MMVP", mmvp, 300, "MMVP/MMVP"),
    "blink": Benchmark("BLINK", blink, 1901, "BLINK-Benchmark/BLINK", "*/val-*", task_mean="task_mean"),
    "seed2plus": Benchmark("SEED-2-Plus", seed2plus, 2277, "AILab-CVC/SEED-Bench-2-plus"),
    "hallusionbench": Benchmark("Hallusion", hallusionbench, 1129, "lmms-lab-encoder/HallusionBench"),
    "tsv": Benchmark("TSV", tsv),
    "examples": Benchmark("Examples", examples),
}
PAPER = ("vstar", "hrbench", "mmvp", "blink", "seed2plus", "hallusionbench")  # `--benchmark all`, and the paper's mean


def download(name: str) -> Path:
    """A benchmark's folder in the hub's cache. The folder's name is its revision."""
    benchmark = BENCHMARKS[name]
    failure = "could not download it; give a copy as --data"
    return hub.fetch(benchmark.hub, failure, repo_type="dataset", allow_patterns=benchmark.download)


def read(name: str, path: Path, images: bool, limit: int | None = None) -> list[Question]:
    """A file of examples may be a whole training set, so no more of it is read than the limit."""
    return distinct(examples(path, images, limit) if name == "examples" else BENCHMARKS[name].read(path, images), path)


def distinct(found: Iterable[Question], path: Path) -> list[Question]:
    """There must be some questions, each with an id of its own."""
    questions: dict[str, Question] = {}
    for question in found:
        if (first := questions.setdefault(question.key, question)) is not question:
            raise UserError(f"{question.where}: the id {question.id!r} is also at {first.where}")
    if not questions:
        raise UserError(f"{path}: holds no question")
    return list(questions.values())
