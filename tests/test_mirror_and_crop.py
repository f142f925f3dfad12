"""The copies' boxes and questions, checked against their pixels. Each object is a block of one pure colour."""

import json

import numpy as np
import pytest
from PIL import Image

import prepare
from common.console import UserError
from experiments import mirror_and_crop
from tests.fixtures import read_lines
from tests.launching import call

BOXES = {"dog": (20, 70, 60, 50), "cat": (150, 60, 50, 70), "cup": (280, 0, 40, 40)}  # red, green and blue
SIZE, PHOTOS = (320, 200), 12


@pytest.fixture
def coco(tmp_path):
    photo = Image.new("RGB", SIZE)
    for colour, (x, y, width, height) in zip(("red", "lime", "blue"), BOXES.values(), strict=True):
        photo.paste(colour, (x, y, x + width, y + height))
    record = {"images": [], "annotations": [], "categories": [{"id": i, "name": n} for i, n in enumerate(BOXES)]}
    for id in range(PHOTOS):
        photo.save(tmp_path / f"{id:012}.png")
        record["images"].append({"id": id, "file_name": f"{id:012}.png", "width": SIZE[0], "height": SIZE[1]})
        for category, box in enumerate(BOXES.values()):
            record["annotations"].append(
                {"image_id": id, "category_id": category, "bbox": box, "area": box[2] * box[3]}
            )
    (tmp_path / "boxes.json").write_text(json.dumps(record))
    return tmp_path / "boxes.json"


@pytest.fixture
def copies(coco):
    call(mirror_and_crop, coco, coco.parent, "--out", coco.with_name("copies"))
    return coco.with_name("copies")


def painted(path):
    """By name, the box of each object that shows."""
    pixels, found = np.asarray(Image.open(path).convert("YCbCr")).astype(int), {}
    for channel, name in enumerate(BOXES):
        colour = np.asarray(Image.open(path)).argmax(-1) == channel
        rows, columns = np.nonzero(colour & (pixels[..., 0] > (38, 75, 15)[channel]))  # half of its brightness
        if len(rows):
            found[name] = [columns.min(), rows.min(), np.ptp(columns) + 1, np.ptp(rows) + 1]
    return found


def test_every_box_is_where_its_object_is_and_one_mostly_cut_off_is_a_crowd(copies):
    record = json.loads((copies / "annotations/instances_copies.json").read_text())
    assert len(record["images"]) == 4 * PHOTOS
    for image in record["images"]:
        found = painted(copies / "images" / image["file_name"])
        listed = {list(BOXES)[a["category_id"]]: a for a in record["annotations"] if a["image_id"] == image["id"]}
        assert {name: annotation["bbox"] for name, annotation in listed.items()} == found
        for name, (_, _, width, height) in found.items():
            assert listed[name]["area"] == pytest.approx(width * height)
            assert listed[name].get("iscrowd", 0) == (width * height < 0.4 * BOXES[name][2] * BOXES[name][3])
    assert any("iscrowd" in a for a in record["annotations"]) and len(record["annotations"]) < 4 * PHOTOS * len(BOXES)
    assert sum((image["width"], image["height"]) == SIZE for image in record["images"]) == 2 * PHOTOS


def test_left_and_right_are_true_of_each_copy_and_copies_name_their_original(copies, tmp_path):
    call(prepare, "coco", "--root", copies, "--per-scene", 30, "--out", tmp_path / "asked.jsonl")
    examples, dog_and_cat = read_lines(tmp_path / "asked.jsonl"), set()
    for example in (example for example in examples if example["kind"] == "left-right"):
        found = painted(tmp_path / example["images"][0])
        names = {thing["id"]: thing["name"] for thing in example["objects"]}
        ((subject, relation, other),) = example["targets"]
        assert relation == ("left of" if found[names[subject]][0] < found[names[other]][0] else "right of")
        if (names[subject], names[other]) == ("dog", "cat"):
            dog_and_cat.add(relation)
    assert dog_and_cat == {"left of", "right of"}
    assert len({tuple(example["photos"]) for example in examples}) == PHOTOS


@pytest.mark.parametrize(
    ("listed", "wrong", "cause"),
    [("images", {"width": 640}, "record 2: .* is 320 × 200"), ("annotations", {"bbox": [1]}, "record 2: .*four")],
)
def test_a_wrong_size_or_box_is_named_and_leaves_no_folder(coco, listed, wrong, cause):
    record = json.loads(coco.read_text())
    record[listed][1] |= wrong
    coco.write_text(json.dumps(record))
    with pytest.raises(UserError, match=cause):
        call(mirror_and_crop, coco, coco.parent, "--out", coco.with_name("copies"))
    assert not list(coco.parent.glob("*copies*"))
