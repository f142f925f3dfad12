"""One public source to a file of examples."""

import json
import os
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from types import ModuleType
from typing import Any

from common.errors import UserError
from common.examples import objects_in, text_of
from common.images import MAX_IMAGES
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


def from_templates(scenes: Iterator[Scene], job: Job, seed: int, per_scene: int) -> Iterator[Asked]:
    for scene in scenes:
        with job.record():
            if not (asked := templates.write_questions(scene, seed, per_scene)):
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
    if len(scene.images) > MAX_IMAGES:
        raise Drop("too many images")
    words = (word for thing in objects.values() for word in (thing.name, *thing.attributes))
    for text in (asked.question, asked.answer, *objects, *words, *(relation for _, relation, _ in targets)):
        text_of(text, "text")  # what training would refuse is dropped here
    record = {
        "id": f"{source}-{asked.id}",
        "images": [f"{relative(folder, home)}/{name}" for folder, name in map(os.path.split, scene.images)],
        "question": f"{asked.question.strip()}\n{BRIEFLY}" if asked.brief else asked.question,
        "answer": asked.answer,
        "objects": [{"id": id} | thing._asdict() for id, thing in objects.items()],
        "targets": targets,
    }
    marks = {"source": source, "photos": scene.photos, "writer": asked.writer, "family": asked.family}
    return record | {key: mark for key, mark in marks.items() if mark}


def convert(source: str, job: Job, asked: Iterator[Asked], out: Path, all_targets: bool, limit: int | None) -> str:
    """Write `out`, completely or not at all. Returns the count of what was kept and dropped."""
    home, seen = out.parent.resolve(), set[str]()
    paths = [out, evaluation_file(out)] if source == "vsr" else [out]
    with writing(paths, source) as (file, *notes):
        for one in progress(asked, "converting", unit=" examples"):
            with job.record():
                record = to_record(source, one, home, all_targets)
                if one.id in seen:
                    raise Drop("a repeated id")
                file.write(json.dumps(record) + "\n")
                seen.add(one.id)
                job.counts["kept, with targets" if record["targets"] else "kept, without targets"] += 1
            if len(seen) == limit:
                break
        ordered = sorted(job.counts.items(), key=lambda item: (not item[0].startswith("kept"), -item[1]))
        summary = "; ".join(f"{count:,} {what}" for what, count in ordered)
        for note in notes:
            noted = {photo: os.path.relpath(name, home) if name else None for photo, name in job.evaluation.items()}
            json.dump(noted, note, indent=2)
        if not seen:
            raise UserError(f"{job.questions or job.root}: no usable question ({summary or 'none found'})")
    return f"{out}: {summary}"
