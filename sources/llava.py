"""LLaVA and ShareGPT conversations (Liu et al., 2023): an example for each reply, which trains the answer alone.

A record with a field that is not known here is dropped: "rejected" holds a bad reply, and "video" what the question
is about.
"""

import hashlib
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from common.records import IMAGE_FIELDS, Row, image_names, json_records
from corpus.examples import list_of, text_of
from sources.scene import TOO_LONG, Asked, Drop, Job, Scene, measure, path_in, photo_ids

DOWNLOAD = "https://huggingface.co/datasets/liuhaotian/LLaVA-Instruct-150K"
SPEAKERS = {"system": "System", "human": "User", "user": "User", "gpt": "Assistant", "assistant": "Assistant"}
VERDICTS = ("label", "weight", "loss_weight")  # of a reply or a record; it is an answer only if they are true or 1
HARMLESS = ("id", "uid", "source", "data_source", "dataset", "split", "category", "model", "width", "height")
IMAGE = "<image>"
OTHER_MEDIA = re.compile(rf"</img>|(?!{IMAGE})(?i:<\|?(?:image|video|audio|vision)[\w|-]*>)")  # <video>, <|image_1|>


class Turn(NamedTuple):
    speaker: str
    text: str  # with IMAGE wherever an image comes
    is_good: bool = True


def either(row: Row, key: str, other: str) -> Any:
    """A field that goes by two names."""
    if key in row and other in row and row[key] != row[other]:
        raise Drop(f'both "{key}" and "{other}"')
    return row[other] if other in row else row[key]


def is_good(row: Row) -> bool:
    return all(row.get(verdict, 1) == 1 for verdict in VERDICTS)


def text_of_part(job: Job, where: str, given: Any, names: list[str]) -> str:
    """Text, or IMAGE for an image. If the part gives that image's path, it is added to `names`."""
    part = job.fields_of(where, given, ("type", "text", "value", "image", "image_url", "url", "path"), HARMLESS)
    kind = part.pop("type", "text" if "text" in part else "image")
    if kind == "text" and part.keys() <= {"text", "value"}:
        return either(part, "text", "value") if part else ""
    if kind not in ("image", "image_url") or "text" in part:
        raise Drop("a part that is neither text nor an image", f"{given!r:.100}")
    for path in part.values():
        names.append(text_of(path["url"] if isinstance(path, dict) else path, "an image").removeprefix("file://"))
    return IMAGE


def read_turns(job: Job, record: Row) -> tuple[list[Turn], list[str]]:
    """The turns, and the paths of the images that they hold."""
    turns = [Turn("System", record.text(key)) for key in ("system", "system_prompt") if key in record]
    names: list[str] = []
    for given in list_of(either(record, "conversations", "messages"), "the turns"):
        turn = job.fields_of(record.where, given, ("from", "role", "value", "content", *VERDICTS), HARMLESS)
        speaker = SPEAKERS.get(str(either(turn, "from", "role")).strip().lower())
        if not speaker:
            raise Drop("a conversation with another speaker, such as a tool", f"{given!r:.100}")
        content = either(turn, "value", "content") if turn.keys() & {"value", "content"} else ""
        if isinstance(content, list):
            content = "\n".join(text_of_part(job, record.where, part, names) for part in content)
        if speaker == "System" and not str(content).strip():
            continue
        text = text_of(content, 'a turn\'s "value" or "content"')
        if markup := OTHER_MEDIA.search(text):
            raise Drop("markup for a video, a sound or an image", f"{markup[0]:.40}; only {IMAGE} is understood")
        if speaker == "Assistant" and IMAGE in text:
            raise Drop("a reply that holds an image")
        turns.append(Turn(speaker, text, is_good(record) and is_good(turn)))
    return turns, names


def question_of(turns: list[Turn]) -> str:
    """Our prompt puts the images first. Where it matters which came when, the text says "[image 2]" in its place."""
    together, numbers = re.compile(rf"(?:{IMAGE}\s*)+"), itertools.count(1)
    before = [turn.text[: found.start()].rstrip(" ") for turn in turns for found in together.finditer(turn.text)]
    if len(before) == 1 and re.search(r"(^|[\n.?!:])\Z", before[0]):  # all at once, and not inside a sentence
        texts = [together.sub("", turn.text).strip() for turn in turns]
    else:
        spaced = (re.sub(rf"{IMAGE}\b", f"{IMAGE} ", turn.text) for turn in turns)
        texts = [re.sub(IMAGE, lambda _: f"[image {next(numbers)}]", text) for text in spaced]
    if len(turns) == 1:
        return texts[0]
    return "\n".join(f"{turn.speaker}: {text}" for turn, text in zip(turns, texts, strict=True))


def convert_conversation(job: Job, id: str, given: Row) -> Iterator[Asked]:
    known = "conversations", "messages", "system", "system_prompt", *IMAGE_FIELDS, *VERDICTS
    record = job.fields_of(given.where, given, known, HARMLESS)
    turns, in_turns = read_turns(job, record)
    names = image_names(record) or in_turns
    marked = sum(turn.text.count(IMAGE) for turn in turns)
    if marked not in (0, len(names)) or in_turns not in ([], names):
        raise Drop("images that do not match the turns", f"{marked} of {IMAGE}, for the images {names!r:.100}")
    if any("###" in name for name in names):
        raise Drop("Visual CoT's path###[box] form", "convert its *_cot_train.jsonl files with `prepare.py visualcot`")
    if not {"User", "Assistant"} <= {turn.speaker for turn in turns}:
        raise Drop("a conversation with no question or no reply")
    paths = [path_in(job.root, name) for name in names]
    for path in paths:
        measure(path)
    # A later turn quotes the earlier replies, so even with no photo, a conversation is held out as one.
    opening = next(turn.text for turn in turns if turn.speaker == "User")
    conversation = [f"conversation:{hashlib.sha256(ascii(opening).encode()).hexdigest()[:16]}"]
    photos = [photo for path in paths for photo in photo_ids(Path(path))] if paths else conversation

    question = ""
    for number, reply in ((number, turn) for number, turn in enumerate(turns) if turn.speaker == "Assistant"):
        with job.record(f"{record.where}, turn {number + 1}"):
            if len(question) > job.max_text_bytes:  # and each question holds the one before it
                raise Drop(TOO_LONG)
            if not reply.is_good:
                raise Drop('a reply whose "label" or "weight" is not true or 1')
            if not number or turns[number - 1].speaker != "User":
                raise Drop("a reply that follows no question")
            question = question_of(earlier := turns[:number])
            shown = paths[: sum(turn.text.count(IMAGE) for turn in earlier)] if marked else paths
            scene = Scene(id, shown, {}, [], photos)
            yield Asked(f"{id}-{number}", scene, question, reply.text, set(), [], brief=False)


def questions(job: Job) -> Iterator[Asked]:
    assert job.questions
    for number, record in enumerate(json_records(job.questions), 1):
        with job.record(record.where):
            yield from convert_conversation(job, f"{job.questions.stem}-{number}", record)
