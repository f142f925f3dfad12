"""Made-up files in each source's layout, with the real fields and numbers of records, and tiny images."""

import json
import random
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from PIL import Image

from sources.openimages import HEADER
from sources.words import COLORS

SIZE, RELATIONS = (64, 48), ["to the left of", "to the right of"] * 16 + ["on", "holding", "wearing", "near"]
rng = random.Random(0)
NAMES, LOOKS = ["".join(rng.choices("abcdefghiklmnoprtu", k=6)) for _ in range(1700)], sorted(COLORS)


def write(path: Path, items: Iterable[str], opening: str = "[", closing: str = "]") -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w") as file:
        file.write(opening)
        file.writelines(("," if i else "") + item for i, item in enumerate(items))
        file.write(closing)


def draw(folder: Path, names: Iterable[str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        Image.frombytes("L", SIZE, rng.randbytes(SIZE[0] * SIZE[1])).save(folder / name)


def thing(scene: int, i: int) -> dict[str, Any]:
    box = {"x": i % 30, "y": i % 20, "w": 12, "h": 12}
    return {"name": NAMES[(scene * 31 + i * i) % len(NAMES)], **box, "attributes": [LOOKS[(scene + i) % len(LOOKS)]]}


def asked(scene: int) -> str:
    a, b = (thing(scene, rng.randrange(17))["name"] for _ in range(2))
    return f"What is the {a} that is {rng.choice(RELATIONS)} the {b} holding?"


def gqa(root: Path, n: int = 85_000) -> None:
    def scene(s: int) -> str:
        edges = [
            [{"name": rng.choice(RELATIONS), "object": str((i + j) % 17)} for j in range(1, 4 + i % 2)]
            for i in range(17)
        ]
        objects = {i: thing(s, i) | {"relations": edges[i]} for i in range(17)}
        return f'"{s}":' + json.dumps({"width": SIZE[0], "height": SIZE[1], "objects": objects})

    def question(i: int) -> str:
        steps = [("select", "a (1)", []), ("relate", "_,to the left of,o (2)", [0]), ("query", "name", [1])]
        s = rng.randrange(n)
        record = {"imageId": str(s), "question": asked(s), "answer": rng.choice(NAMES)}
        more = {"semantic": [dict(zip(("operation", "argument", "dependencies"), step, strict=True)) for step in steps]}
        rest = {"annotations": {"question": {"3": "1"}, "answer": {"0": "2"}}, "entailed": ["01708751"] * 20}
        return f'"{i}":' + json.dumps(record | more | rest | {"semanticStr": "x" * 200})

    draw(root / "images", (f"{s}.jpg" for s in range(n)))
    write(root / "train_sceneGraphs.json", map(scene, range(n)), "{", "}")
    write(root / "train_balanced_questions.json", map(question, range(943_000)), "{", "}")


def visualgenome(root: Path, n: int = 108_077) -> None:
    def full(s: int, i: int) -> dict[str, Any]:
        return thing(s, i) | {"object_id": 40 * s + i, "synsets": ["thing.n.01"]}

    def related(s: int, i: int) -> dict[str, Any]:
        return {"predicate": rng.choice(RELATIONS[-5:]), "subject": full(s, i), "object": full(s, i + 1)}

    def qa(s: int, i: int) -> dict[str, Any]:
        return {
            "qa_id": 20 * s + i,
            "question": asked(s),
            "answer": rng.choice(LOOKS),
            "q_objects": [],
            "a_objects": [],
        }

    draw(root / "VG_100K", (f"{s}.jpg" for s in range(n)))
    about = {"width": SIZE[0], "height": SIZE[1], "url": "VG_100K/x.jpg"}
    write(root / "image_data.json", (json.dumps(about | {"image_id": s, "coco_id": s}) for s in range(n)))
    for file, key, make, count in (
        ("objects", "objects", full, 24),
        ("attributes", "attributes", full, 35),
        ("relationships", "relationships", related, 22),
        ("question_answers", "qas", qa, 16),
    ):
        entries = ({"image_id": s, "id": s, key: [make(s, i) for i in range(count)]} for s in range(n))
        write(root / f"{file}.json", map(json.dumps, entries))


def openimages(root: Path, n: int = 126_000) -> None:
    def row(s: int, i: int) -> str:
        a, b = (f"{j / 13:.6f},{j / 13 + 0.06:.6f},0.123456,0.654321" for j in (i % 12, (i + 5) % 12))
        return f"{s:016x},/m/{(s + i % 12) % 600},/m/{(s + (i + 5) % 12) % 600},{a},{b},{'holds' if i < 8 else 'is'}\n"

    draw(root / "train", (f"{s:016x}.jpg" for s in range(n)))
    for name in ("class-descriptions-boxable.csv", "oidv6-attributes-description.csv"):
        (root / name).write_text("".join(f"/m/{i},{name}\n" for i, name in enumerate(NAMES)))
    with (root / "oidv6-train-annotations-vrd.csv").open("w") as file:
        file.writelines([HEADER + "\n"])
        file.writelines(row(s, i) for s in range(n) for i in range(25))


def clevr(root: Path, n: int = 85_000) -> None:
    (images := root / "images/train").mkdir(parents=True)
    Image.new("RGB", (480, 320), "gray").save(root / "x.png")
    look = {"shape": "cube", "size": "large", "material": "metal", "3d_coords": [0.5, 0.5, 0.7], "rotation": 1.2345}
    objects = [look | {"color": LOOKS[i], "pixel_coords": [60 * i + 50, 150, 11.2345]} for i in range(7)]
    relationships = dict.fromkeys(("left", "right", "front", "behind"), [list(range(i)) for i in range(7)])
    scene = {
        "split": "train",
        "objects": objects,
        "relationships": relationships,
        "directions": {"right": [0.6, 0.8, 0]},
    }
    chain = ["scene", "filter_size large", f"filter_color {LOOKS[6]}", "unique", "relate left", "filter_material metal"]
    chain += [f"filter_color {LOOKS[4]}", "unique", "relate behind", "filter_shape cube", "filter_size large", "count"]
    program = [
        {"function": f, "value_inputs": v, "inputs": [i - 1] if i else []}
        for i, (f, *v) in enumerate(map(str.split, chain))
    ]
    question = {"split": "train", "program": program, "question": "How many " + "things " * 15, "answer": "4"}
    for s in range(n):
        (images / f"{s}.png").symlink_to(root / "x.png")
    scenes = (scene | {"image_filename": f"{s}.png"} for s in range(n))
    questions = (question | {"image_filename": f"{i // 10}.png", "question_index": i} for i in range(10 * n))
    for name, records in (("scenes", scenes), ("questions", questions)):
        write(root / name / f"CLEVR_train_{name}.json", map(json.dumps, records), f'{{"{name}": [', "]}")


def psg(root: Path, n: int = 48_749) -> None:
    def scene(s: int) -> str:
        things = [{"bbox": [4 * i, 0, 4 * i + 9, 30], "category_id": (s + i) % 133} for i in range(11)]
        about = {"image_id": s, "coco_image_id": s, "file_name": f"{s}.jpg", "width": SIZE[0], "height": SIZE[1]}
        return json.dumps(
            about | {"annotations": things, "segments_info": things, "relations": [[i, i + 1, 0] for i in range(6)]}
        )

    draw(root, (f"{s}.jpg" for s in range(n)))
    classes = json.dumps({"thing_classes": NAMES[:133], "predicate_classes": ["on"]})
    write(root / "psg.json", map(scene, range(n)), '{"data": [', f"], {classes[1:]}")


def mgrounding(root: Path, n: int = 630_000) -> None:
    def record(s: int) -> str:
        said = "It's in the third image. <|box_start|>(316,58),(764,999)<|box_end|>"
        finds = (f"Give the box of: <|object_ref_start|>a {name}<|object_ref_end|>." for name in rng.sample(NAMES, 3))
        turns = [{"from": "human", "value": text} for find in finds for text in (find, said)]
        return json.dumps(
            {"images": [f"./MGrounding-630k/{(s + i) % 20_000}.jpg" for i in range(4)], "conversations": turns}
        )

    draw(root, (f"{s}.jpg" for s in range(20_000)))
    write(root / "MGrounding-630k.json", map(record, range(n)))


def vsr(root: Path) -> None:
    draw(root / "train2017", (f"{s:012}.jpg" for s in range(10_972)))
    (root / "splits/random").mkdir(parents=True)
    for split, numbers in (("train", range(8777)), ("test", range(8777, 10_972))):
        rows = (
            {"image": f"{s:012}.jpg", "caption": "The a is on the b.", "relation": "on", "label": s % 2}
            for s in numbers
        )
        (root / f"splits/random/{split}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    outline, classes = json.dumps([[239.97] * 52]), '], "categories": [{"id": 0, "name": "a"}, {"id": 1, "name": "b"}]}'
    for split, count in (("train", 860_000), ("val", 0)):
        things = (
            f'{{"segmentation": {outline}, "image_id": {i // 2}, "category_id": {i % 2}, "bbox": [1, 1, 9, 9]}}'
            for i in range(count)
        )
        write(root / f"annotations/instances_{split}2017.json", things, '{"annotations": [', classes)
