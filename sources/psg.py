"""The Panoptic Scene Graph data set (Yang et al., 2022), on COCO's 2017 images. It has no questions."""

import re
from collections.abc import Iterator

from common.records import json_list
from corpus.examples import Object
from sources.scene import Drop, Job, Scene, clip, edges, size_of, tidy_relation

DOWNLOAD = "https://github.com/Jingkang50/OpenPSG"
RENAMED = {"window-blind": "window blind", "playingfield": "playing field"}


def plain(name: str) -> str:
    """ "sky-other-merged" is "sky", and "wall-brick" is "brick wall"."""
    return RENAMED.get(name) or " ".join(reversed(re.sub("-(merged|other|stuff)", "", name).split("-")))


def scenes(job: Job) -> Iterator[Scene]:
    (path,) = job.find("psg.json")
    # Dicts, since in a list an index of -1 would mean the last.
    names = dict(enumerate(plain(name) for key in ("thing_classes", "stuff_classes") for name in json_list(path, key)))
    predicates = dict(enumerate(map(tidy_relation, json_list(path, "predicate_classes"))))
    test = set(map(str, json_list(path, "test_image_ids")))
    folder = job.root / "coco" if (job.root / "coco").is_dir() else job.root
    for number, scene in enumerate(json_list(path, "data"), 1):
        with job.record(f"{path}, record {number}"):
            id, image, objects = str(scene["image_id"]), f"{folder}/{scene['file_name']}", {}
            if id in test:
                raise Drop("in PSG's test split")
            size = size_of(image, (scene["width"], scene["height"]))
            for i, thing in enumerate(scene["annotations"]):
                if thing.get("bbox_mode", 0) != 0:
                    raise Drop('a "bbox_mode" other than 0, which is x1, y1, x2, y2')
                if box := clip(thing["bbox"], size):
                    objects[str(i)] = Object(names[thing["category_id"]], box)
            relations = edges(((str(s), predicates[r], str(o)) for s, o, r in scene["relations"]), objects)
            photos = [f"vg:{id}", f"coco:{int(scene['coco_image_id'])}"]
            yield Scene(id, [image], objects, relations, photos, complete=True)
