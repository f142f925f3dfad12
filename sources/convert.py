"""One public source to a file of examples."""

import json
import os
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from types import ModuleType
from typing import Any

from common.errors import UserError
from common.examples import objects_in, parse_example
from common.outputs import writing
from common.progress import progress
from data import touching
from sources import clevr, coco, gqa, llava, mgrounding, openimages, psg, templates, visualcot, visualgenome, vsr
from sources.mix import evaluation_file
from sources.scene import BRIEFLY, Asked, Drop, Job, Scene

# Each has `questions(job)`, `scenes(job)` for writing new questions, or both.
SOURCES: dict[str, ModuleType] = {
    "gqa": gqa,
    "openimages": openimages,
    "clevr": clevr,
    "visualgenome": visualgenome,
    "psg": psg,
    "mgrounding": mgrounding,
    "vsr": vsr,
    # Not among the paper's seven
    "coco": coco,
    "visualcot": visualcot,
    "llava": llava,
}


def from_templates(scenes: Iterator[Scene], job: Job) -> Iterator[Asked]:
    for scene in scenes:
        with job.record(f"the scene {scene.id}"):
            if not (asked := templates.write_questions(scene, job.seed, job.per_scene)):
                raise Drop("a scene with no question that has one answer")
            yield from asked


@lru_cache(maxsize=1024)
def relative(folder: str, home: Path) -> str:
    return os.path.relpath(folder, home)


def to_record(source: str, asked: Asked, home: Path, all_targets: bool) -> dict[str, Any]:
    """Of the scene graph, only the targets and their objects are written: the rest would take gigabytes."""
    scene = asked.scene
    targets = asked.targets
    if all_targets:
        targets = touching(scene.relations, asked.anchors) or targets
    objects = {id: scene.objects[id] for id in objects_in(targets)}
    record = {
        "id": f"{source}-{asked.id}",
        "images": [f"{relative(folder, home)}/{name}" for folder, name in map(os.path.split, scene.images)],
        "question": f"{asked.question.strip()}\n{BRIEFLY}" if asked.brief else asked.question,
        "answer": asked.answer,
        "objects": [{"id": id} | thing._asdict() for id, thing in objects.items()],
        "targets": targets,
    }
    marks = {"kind": asked.kind, "photos": scene.photos, "writer": asked.writer, "family": asked.family}
    return record | {"source": source} | {key: mark for key, mark in marks.items() if mark}


def check_trainable(line: str, most_bytes: int) -> None:
    """Training refuses a whole file for one bad example, so its own reader sees each line before it is written."""
    example = parse_example(line.encode())
    if (length := len((example.question + example.answer).encode())) > most_bytes:
        detail = f"{length:,} bytes; for a backbone with a long context, raise --max-text-bytes from {most_bytes:,}"
        raise Drop("a text that may be too long to train on", detail)


def convert(source: str, job: Job, asked: Iterator[Asked], out: Path, all_targets: bool, limit: int | None) -> str:
    """Write `out`, completely or not at all. Returns the count of what was kept and dropped."""
    home, seen = out.parent.resolve(), set[str]()
    paths = [out, evaluation_file(out)] if source == "vsr" else [out]
    with writing(paths, source) as (file, *notes):
        for one in progress(asked, "converting", unit=" examples"):
            with job.record(f"the example {one.id}"):
                record = to_record(source, one, home, all_targets)
                if one.id in seen:
                    raise Drop("a repeated id")
                check_trainable(line := json.dumps(record), job.max_text_bytes)
                file.write(line + "\n")
                seen.add(one.id)
                job.counts["kept, with targets" if record["targets"] else "kept, without targets"] += 1
            if len(seen) == limit:
                break
        for note in notes:
            noted = {photo: os.path.relpath(name, home) if name else None for photo, name in job.evaluation.items()}
            json.dump(noted, note, indent=2)
        if not seen:
            raise UserError(f"{job.questions or job.root}: no usable question: {job.summary()}")
    return f"{out}: {job.summary()}"
