"""LLaVA and ShareGPT conversations (Liu et al., 2023): an example for each reply, which trains the answer alone."""

import hashlib
import re
from collections.abc import Iterator
from typing import Any

from common.examples import text_of
from common.records import json_lines, json_list
from sources.scene import TURNED, Asked, Drop, Job, Scene, measure, photo_ids, size_of

DOWNLOAD = "https://huggingface.co/datasets/liuhaotian/LLaVA-Instruct-150K"
SPEAKERS = {"system": "System", "human": "User", "user": "User", "gpt": "Assistant", "assistant": "Assistant"}


def turns_of(record: dict[str, Any]) -> list[tuple[str, str]]:
    """Who speaks, and what they say."""
    turns = [("system", record["system"])] if record.get("system") else []
    if "conversations" in record:
        turns += [(turn["from"], turn["value"]) for turn in record["conversations"]]
    else:
        turns += [(turn["role"], turn["content"]) for turn in record["messages"]]
    turns = [(speaker.strip().lower(), text_of(text, "a turn")) for speaker, text in turns]
    if any(speaker not in SPEAKERS for speaker, _ in turns):
        raise Drop("a conversation with another speaker, such as a tool")
    return [(SPEAKERS[speaker], text) for speaker, text in turns]


def ask(job: Job, id: str, record: dict[str, Any]) -> Iterator[Asked]:
    turns, names = turns_of(record), record.get("image") or record.get("images") or []
    paths = [job.root / name for name in ([names] if isinstance(names, str) else names)]
    if any(record.get(key) for key in ("video", "videos", "audio", "audios")):
        raise Drop("a conversation about a video or a sound")
    if not paths and any("<image>" in text for _, text in turns):
        raise Drop("no image")
    for path in map(str, paths):
        if measure(path) != TURNED:  # with no boxes, a turned photo does no harm
            size_of(path)
    # A later turn quotes the earlier replies, so even with no photo, a conversation is held out as one.
    opening = [text for speaker, text in turns if speaker == "User"][0]
    conversation = [f"conversation:{hashlib.sha256(ascii(opening).encode()).hexdigest()[:16]}"]
    photos = [photo for path in paths for photo in photo_ids(path)] if paths else conversation
    scene, said = Scene(id, list(map(str, paths)), {}, [], photos), list[tuple[str, str]]()
    for number, (speaker, text) in enumerate(turns):
        if speaker == "Assistant" and said and said[-1][0] == "User":
            question = said[0][1] if len(said) == 1 else "\n".join(f"{who}: {what}" for who, what in said)
            yield Asked(f"{id}-{number}", scene, question, text, set(), [], brief=False)
        said.append((speaker, re.sub(r"<image>\s*", "", text).strip()))  # our prompt puts the images first


def questions(job: Job) -> Iterator[Asked]:
    assert job.questions
    records = json_lines(job.questions) if job.questions.suffix == ".jsonl" else json_list(job.questions)
    for number, record in enumerate(records, 1):
        with job.record():
            yield from ask(job, f"{job.questions.stem}-{number}", record)
