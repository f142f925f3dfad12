"""What to tell someone who gave, in place of a file of examples, a folder or a file that needs converting."""

import shlex
from pathlib import Path

COCO_FILES = (
    "annotations/instances*.json",  # COCO and CVAT
    "*/_annotations.coco.json",  # Roboflow, with its splits or one of them
    "_annotations.coco.json",
    "result.json",  # Label Studio
    "labels.json",  # FiftyOne
    "*/labels.json",
)


def converting(what: str, *words: object) -> str:
    command = shlex.join(["python", "prepare.py", *map(str, words)])
    return f"{what}, not our examples; convert it with `{command}`, then give --data data/{words[0]}.jsonl"


def advice_on_file(path: Path) -> str | None:
    with path.open("rb") as file:
        start = file.read(100_000)
    root = path.parents[1] if path.parent.name in ("annotations", "viscot_dataset", "metadata") else path.parent
    if b'"bboxs"' in start:
        return converting("a Visual CoT file", "visualcot", "--root", root, "--questions", path)
    if b'"conversations"' in start or b'"messages"' in start:
        return converting("a file of conversations", "llava", "--root", root, "--questions", path)
    if any(key in start for key in (b'"categories"', b'"file_name"', b'"category_id"')):
        return converting("a COCO file", "coco", "--root", root, "--annotations", path)
    return None


def advice_on_folder(path: Path) -> str:
    if any(any(path.glob(pattern)) for pattern in COCO_FILES):
        return converting("a folder in COCO's format", "coco", "--root", path)
    if any(path.glob("*/*_cot_train.jsonl")):
        return converting("a folder of Visual CoT", "visualcot", "--root", path)
    if found := sorted(path.glob("*.json*")):
        return f"a folder; give a file in it, such as {found[0]}"
    return (
        "a folder, with no questions, answers or boxes for its photos. Draw boxes in CVAT, Roboflow or Label Studio "
        "and convert their COCO export with `python prepare.py coco --root DIR`, or write examples as in docs/data.md"
    )
