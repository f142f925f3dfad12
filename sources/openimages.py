"""Open Images' visual relationships (Kuznetsova et al., 2020). A row is one triplet; there are no questions."""

import random
from collections import defaultdict
from collections.abc import Iterator

from common.console import UserError, progress
from common.records import cells
from corpus.examples import Object
from corpus.images import Size
from sources.scene import SAME_BOX, Job, Scene, clip, edges, overlap, size_of, tidy_name, tidy_relation
from sources.templates import PEOPLE, fair_questions

DOWNLOAD = "https://storage.googleapis.com/openimages/web/download_v6.html"
SPLITS = ("train", "validation")
HEADER = "ImageID,LabelName1,LabelName2,XMin1,XMax1,YMin1,YMax1,XMin2,XMax2,YMin2,YMax2,RelationshipLabel"
# V6 gives its verbs bare. "hang" is left so, and gets no question: nothing says which of the two hangs.
PREDICATES = {
    **{"catch": "catching", "cut": "cutting", "drink": "drinking", "hug": "hugging", "kick": "kicking"},
    **{"kiss": "kissing", "read": "reading", "throw": "throwing", "talk_on_phone": "talking on"},
    **{"skateboard": "skateboarding on", "ski": "skiing on", "snowboard": "snowboarding on", "surf": "surfing on"},
    **{"dance": "dancing with", "handshake": "shaking hands with", "highfive": "high-fiving"},
    "holding_hands": "holding hands with",
}
RENAMED = {  # classes whose name is a heading, which nobody would call one object
    **{"kitchen & dining room table": "dining table", "luggage and bags": "bag", "personal care": "toiletry"},
    **{"moths and butterflies": "moth or butterfly", "rays and skates": "ray", "fax": "fax machine"},
    "power plugs and sockets": "plug or socket",
}


def identify(objects: dict[str, Object], name: str, box: tuple[float, ...] | None) -> str:
    """The rows have no object ids. One person may even be boxed twice, as a girl and as a woman."""
    if box is None:
        return ""
    for id, known in objects.items():
        if (known.name == name or {known.name, name} <= PEOPLE) and overlap(known.box, box) >= SAME_BOX:
            if known.name != name:
                objects[id] = known._replace(name="person")
            return id
    id = str(len(objects))
    objects[id] = Object(name, box)
    return id


def read_scene(job: Job, id: str, image: str, size: Size, rows: list[str], names: dict[str, str]) -> Scene:
    (width, height), relations = size, []
    objects: dict[str, Object] = {}
    for row in rows:
        with job.record(f"the row {id},{row}"):
            first, second, *numbers, relation = row.split(",")
            boxes = [  # fractions of the image, with both x before both y
                clip((x1 * width, y1 * height, x2 * width, y2 * height), (width, height))
                for x1, x2, y1, y2 in (map(float, numbers[:4]), map(float, numbers[4:]))
            ]
            label, subject = names[second], identify(objects, names[first], boxes[0])
            if relation != "is":
                relation = tidy_relation(PREDICATES.get(relation, relation))
                relations.append((subject, relation, identify(objects, label, boxes[1])))
            elif subject and label not in objects[subject].attributes:
                objects[subject] = objects[subject]._replace(attributes=(*objects[subject].attributes, label))
    return Scene(id, [image], objects, edges(relations, objects))


def read_names(job: Job) -> dict[str, str]:
    """By label. These files have no header, so with another number of columns nothing says which is the name."""
    names = {}
    for path in job.find("*class-descriptions*.csv") + job.find("*attributes-description.csv"):
        for where, row in cells(path):
            label, name, *more = (*map(str.strip, row), "")
            if any(more) or not tidy_name(name) or name.startswith("/"):
                raise UserError(f"{where}: must be a label and its name, as in /m/01mzpv,Chair, not {row!r:.100}")
            names[label] = RENAMED.get(tidy_name(name), tidy_name(name))
    return names


def tables(job: Job) -> Iterator[tuple[str, dict[str, list[str]]]]:
    """Each split that is there, with its rows by image."""
    files = {split: paths for split in SPLITS if (paths := sorted(job.root.glob(f"*-{split}-*vrd.csv")))}
    for split, paths in (files or {"train": job.find("oidv6-train-annotations-vrd.csv")}).items():
        by_image = defaultdict(list)
        for path in paths:
            rows = cells(path)
            where, header = next(rows, (path, []))
            if ",".join(map(str.strip, header)) != HEADER:
                raise UserError(f"{where}: the columns must be {HEADER}")
            for _, (id, *row) in progress(rows, f"reading {path.name}"):
                by_image[id.strip()].append(",".join(map(str.strip, row)))  # joined, they take less memory
        yield split, by_image


def scenes(job: Job) -> Iterator[Scene]:
    names = read_names(job)
    for split, by_image in tables(job):
        for id, rows in by_image.items():
            with job.record(f"the image {id}"):
                image = f"{job.root}/{split}/{id}.jpg"
                yield read_scene(job, id, image, size_of(image), rows, names)


def photos_to_fetch(job: Job, wanted: int) -> tuple[str, list[str], int]:
    """A split, enough of its photos for this many questions, and how many they give. One that gives none is skipped."""
    names, (split, by_image) = read_names(job), next(tables(job))
    ids, examples, size = [], 0, (1000, 1000)  # boxes are fractions of the photo, so any size will do
    for id in random.Random(job.seed).sample(list(by_image), len(by_image)):
        if questions := fair_questions(read_scene(job, id, "", size, by_image[id], names), size):
            ids.append(id)
            examples += min(len(questions), job.per_scene)
        if examples >= wanted:
            break
    if not ids:
        raise UserError(f"{job.root}: no photo of the {split} split gives a question: {job.summary()}")
    return split, sorted(ids), examples
