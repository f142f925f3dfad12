"""Visual Genome (Krishna et al., 2017), versions 1.2 and 1.4. Its questions have no links, so anchors go by name."""

import pickle
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from common.console import progress
from common.records import json_list
from corpus.examples import Object
from data import find_anchors, find_targets
from sources.scene import Asked, Drop, Job, Scene, clip, edges, size_of, tidy_name, tidy_relation

DOWNLOAD = "https://homes.cs.washington.edu/~ranjay/visualgenome/api.html"
NOTHING = pickle.dumps([])


def brief(o: dict[str, Any]) -> tuple[Any, ...]:
    name = o.get("name") or (o.get("names") or [""])[0]  # one file mixes both
    return str(o["object_id"]), tidy_name(name), (o["x"], o["y"], o["x"] + o["w"], o["y"] + o["h"])


PARTS: dict[str, Callable[[Any], Any]] = {
    "objects": lambda o: (brief(o), o.get("merged_object_ids", ())),
    "relationships": lambda r: (brief(r["subject"]), tidy_relation(r["predicate"]), brief(r["object"])),
    "attributes": lambda o: (str(o["object_id"]), [tidy_name(a) for a in o.get("attributes") or ()]),
}


class Graphs:
    """The three large files, cut down to what a scene needs and packed by image."""

    def __init__(self, job: Job) -> None:
        paths = {part: job.find(f"{part}.json")[0] for part in ("image_data", *PARTS)}
        self.root, self.images = job.root, {}
        self.packed: dict[tuple[str, int], bytes] = {}
        for number, image in enumerate(json_list(paths["image_data"]), 1):
            with job.record(f"{paths['image_data']}, record {number}"):
                self.images[image["image_id"]] = image
        for part, cut in PARTS.items():
            entries = progress(json_list(paths[part]), f"reading {part}", total=len(self.images))
            for number, entry in enumerate(entries, 1):
                with job.record(f"{paths[part]}, record {number}"):
                    self.packed[part, entry["image_id"]] = pickle.dumps([cut(item) for item in entry[part]])

    def scene(self, id: int) -> Scene:
        if id not in self.images:
            raise Drop("no scene graph")
        about = self.images[id]
        image = f"{self.root}/{about['url'].split('/')[-2]}/{id}.jpg"
        if not Path(image).exists():  # in case the link names the wrong one of the two folders
            image = next((str(path) for path in self.root.glob(f"VG_100K*/{id}.jpg")), image)
        size = size_of(image, (about["width"], about["height"]))
        listed, related, described = (pickle.loads(self.packed.get((part, id), NOTHING)) for part in PARTS)
        merged = {str(old): thing[0] for thing, olds in listed for old in olds}
        objects: dict[str, Object] = {}
        # A relation's ends may be missing from the list of objects, but carry their own boxes.
        for key, name, corners in [thing for thing, _ in listed] + [end for s, _, o in related for end in (s, o)]:
            if merged.get(key, key) not in objects and name and (box := clip(corners, size)):
                objects[merged.get(key, key)] = Object(name, box)
        for key, attributes in described:
            key = merged.get(key, key)
            if thing := objects.get(key):
                joined = dict.fromkeys([*thing.attributes, *(a for a in attributes if a not in ("", thing.name))])
                objects[key] = thing._replace(attributes=tuple(joined))
        relations = edges(((merged.get(s[0], s[0]), r, merged.get(o[0], o[0])) for s, r, o in related), objects)
        photos = [f"vg:{id}", *([f"coco:{about['coco_id']}"] if about.get("coco_id") else [])]
        return Scene(str(id), [image], objects, relations, photos)


def scenes(job: Job) -> Iterator[Scene]:
    graphs = Graphs(job)
    for id in graphs.images:
        with job.record(f"the image {id}"):
            yield graphs.scene(id)


def questions(job: Job) -> Iterator[Asked]:
    path = job.questions or job.find("question_answers.json")[0]
    graphs = Graphs(job)
    for number, entry in enumerate(json_list(path), 1):
        with job.record(where := f"{path}, record {number}"):
            scene = None
            for qa in entry["qas"]:
                with job.record(where):
                    scene = scene or graphs.scene(entry["id"])
                    text, answer = qa["question"], qa["answer"].strip().removesuffix(".")
                    answer = answer.lower() if answer[1:].islower() else answer  # "Green", but not "New York"
                    anchors = find_anchors(scene.objects, text, answer)
                    if not (targets := find_targets(scene.objects, scene.relations, text, answer, anchors)):
                        raise Drop("about no fact in the graph")
                    yield Asked(str(qa["qa_id"]), scene, text, answer, anchors, targets)
