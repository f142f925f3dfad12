"""The forms that a researcher's own data comes in: COCO's boxes, Visual CoT, and conversations."""

import json
import re
import shlex
from pathlib import Path

import pytest
from PIL import ExifTags, Image

import prepare
import train
from common.corpus import Corpus
from common.errors import UserError
from common.photos import Seen
from common.split import held_out_examples
from sources.scene import BRIEFLY, photo_ids
from tests.fixtures import SHARED, metrics_of, needs_samples, photo, read_lines, tiny_flags, write_lines
from tests.launching import call
from tests.test_sources import blank, convert, facts

BOXES = [("cup", [0, 0, 20, 20]), ("Wine_Glass", [30, 0, 20, 20]), ("dog", [60, 0, 10, 20]), ("dog", [80, 0, 10, 20])]
LAYOUTS = {  # the annotations, the image, and what the first calls the second
    "COCO": ("annotations/instances_val2017.json", "val2017/a.jpg", "a.jpg"),
    "CVAT": ("annotations/instances_default.json", "images/default/day/a.jpg", "day/a.jpg"),
    "older CVAT": ("annotations/instances_default.json", "images/a.jpg", "a.jpg"),
    "Roboflow": ("train/_annotations.coco.json", "train/a_jpg.rf.1f.jpg", "a_jpg.rf.1f.jpg"),
    "Label Studio": ("result.json", "images/a.jpg", "images\\a.jpg"),
    "Label Studio 1.16": ("result.json", "images/a.jpg", "..\\..\\label-studio\\media\\upload\\4\\a.jpg"),
}


def write_coco(root, layout="COCO", boxes=BOXES, **of_the_last):
    file, image, name = LAYOUTS.get(layout, layout)
    names = sorted({name for name, _ in boxes})
    annotations = [{"image_id": 0, "category_id": names.index(name), "bbox": box} for name, box in boxes]
    annotations[-1] |= of_the_last
    content = {"images": [{"id": 0, "file_name": name, "width": "100", "height": 50}], "annotations": annotations}
    blank(root / image)
    (root / file).parent.mkdir(exist_ok=True)
    (root / file).write_text(json.dumps(content | {"categories": [{"id": i, "name": n} for i, n in enumerate(names)]}))
    return root / file


@pytest.mark.parametrize("layout", LAYOUTS)
def test_coco_by_hand(tmp_path, layout):
    write_coco(tmp_path, layout)
    made = convert("coco", tmp_path, tmp_path / "out.jsonl")
    left, right = [("cup", "left of", "wine glass")], [("wine glass", "right of", "cup")]
    assert {e.answer: facts(e) for e in made} == {"left": left, "cup": left, "right": right, "wine glass": right}
    assert {thing.box for thing in made[0].objects.values()} == {(0, 0, 20, 20), (30, 0, 50, 20)}


@pytest.mark.parametrize(
    ("last", "changes"),
    [
        (("cup", [90, 40, 2, 2]), {}),
        (("cup", [70, 0, 20, 20]), {"iscrowd": 1}),
        (("coffee cup", [0, 0, 50, 20]), {}),
        (("hat", [70, 0, 20, 20]), {"bbox": None}),
        (("hat", [70, 0, 20, 20]), {"category_id": 99}),
    ],
)
def test_a_name_that_might_mean_two_things_is_not_asked_about(tmp_path, last, changes):
    write_coco(tmp_path, boxes=[*BOXES, last], **changes)
    with pytest.raises(UserError, match="no usable question"):
        convert("coco", tmp_path, tmp_path / "out.jsonl")


@pytest.mark.parametrize("changes", [{"iscrowd": 1}, {"attributes": {"rotation": 40}}, {"bbox": [19, 0, 20, 20]}])
def test_nor_is_a_crowd_a_rotated_box_or_an_overlap(tmp_path, changes):
    write_coco(tmp_path, boxes=BOXES[:2], **changes)
    with pytest.raises(UserError, match="no usable question"):
        convert("coco", tmp_path, tmp_path / "out.jsonl")


def test_a_test_split_is_converted_only_when_named(tmp_path):
    files = [write_coco(tmp_path, (f"{s}/_annotations.coco.json", f"{s}/a.jpg", "a.jpg")) for s in ("train", "test")]
    for flags, split in (([], "train"), (["--annotations", files[1]], "test")):
        assert {e.images[0] for e in convert("coco", tmp_path, tmp_path / "out.jsonl", *flags)} == {f"{split}/a.jpg"}


def test_a_phones_photo_is_taken_only_if_its_boxes_are_known_to_be_upright(tmp_path):
    write_coco(tmp_path)
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    Image.new("RGB", (50, 100)).save(tmp_path / "val2017/a.jpg", exif=exif)
    assert len(convert("coco", tmp_path, tmp_path / "out.jsonl")) == 4
    Image.new("RGB", (100, 50)).save(tmp_path / "val2017/a.jpg", exif=exif)
    with pytest.raises(UserError, match="stored turned"):
        convert("coco", tmp_path, tmp_path / "out.jsonl")


@needs_samples
def test_every_answer_on_real_coco_follows_from_the_words_and_the_original_boxes(tmp_path):
    boxes = {}
    for file in (SHARED / "sources/coco/annotations").iterdir():
        content = json.loads(file.read_text())
        names = {category["id"]: category["name"] for category in content["categories"]}
        for thing in content["annotations"]:
            boxes.setdefault((f"coco:{thing['image_id']}", names[thing["category_id"]]), []).append(thing["bbox"])
    made = convert("coco", SHARED / "sources/coco", tmp_path / "out.jsonl")
    for example in made:
        question, centres = example.question.splitlines()[0], {}
        for name in re.findall(r"the (?!left|right|middle|picture)([a-z ]+?)(?=,|\?| to | or | above | in )", question):
            ((x, y, width, height),) = boxes[example.photos[0], name]
            centres[name] = y + height / 2 if "above" in question else x + width / 2
        order, is_first = sorted(centres, key=centres.get), min(centres, key=centres.get) == next(iter(centres))
        answers = {"middle": order[1], "further left": order[0], "further right": order[-1]}
        answers |= {"above": "above" if is_first else "below", "to the left": "left" if is_first else "right"}
        assert [example.answer] == [answer for words, answer in answers.items() if words in question]
    assert len(made) > 200 and any(len(example.targets) == 2 for example in made)


def write_visual_cot(root):
    blank(root / "cot/gqa/12.jpg")
    row = {"question": "Is it red?", "answer": "Yes", "image": "12.jpg", "width": 100, "height": 50, "dataset": "gqa"}
    boxes = {"bboxs": [[10, 5, 30, 60], [10, 5, 30, 60], ["50", 0, 60, 9]]}
    rows = [row | boxes, row | boxes | {"answer": "It is a dark red."}, row | boxes | {"width": 200}, row]
    (root / "metadata").mkdir()
    return write_lines(root / "metadata/gqa_cot_train.jsonl", rows)


def test_visual_cot_by_hand_and_it_trains(qwen, tmp_path, capsys):
    write_visual_cot(tmp_path)
    brief, long = convert("visualcot", tmp_path, tmp_path / "out.jsonl")
    assert "1 dropped: image of another size than its annotation; 1 dropped: malformed" in capsys.readouterr().out
    assert (brief.question, brief.answer, long.question) == (f"Is it red?\n{BRIEFLY}", "yes", "Is it red?")
    assert brief.targets == [("0", "look here", "0"), ("1", "look here", "1")] and brief.photos == ("vg:12",)
    assert brief.rationale() == "region-look_here-10,5,30,50; region-look_here-50,0,60,9"
    call(train, *tiny_flags(qwen, tmp_path / "out.jsonl"), "--out", tmp_path / "run")
    assert metrics_of(tmp_path / "run")[0]["attn"] > 0


def turns(*texts):
    return [{"from": ("human", "gpt")[i % 2], "value": text} for i, text in enumerate(texts)]


def write_conversations(root, suffix=".json"):
    blank(root / "pics/a.jpg")
    chat = [
        {"role": role, "content": text} for role, text in (("System", "Be kind."), ("user", "Hi"), ("assistant", "Yo"))
    ]
    records = [
        {
            "id": 1,
            "image": "pics/a.jpg",
            "conversations": turns("<image>\nWhat is it?", "A wall.", "Colour?", "White."),
        },
        {"id": 1, "messages": chat},
        {"conversations": turns("What is it?\n<image>", "Its image is lost.")},
        {"image": "gone.jpg", "conversations": turns("?", "!")},
        {"video": "a.mp4", "conversations": turns("?", "!")},
    ]
    if suffix == ".jsonl":
        return write_lines(root / "chat.jsonl", records)
    (root / "chat.json").write_text(json.dumps(records, indent=2), encoding="utf-8-sig")
    return root / "chat.json"


@pytest.mark.parametrize("suffix", [".json", ".jsonl"])
def test_conversations_by_hand(tmp_path, suffix):
    made = convert("llava", tmp_path, tmp_path / "out.jsonl", "--questions", write_conversations(tmp_path, suffix))
    assert [(e.images, e.question, e.answer, e.targets) for e in made] == [
        (["pics/a.jpg"], "What is it?", "A wall.", []),
        (["pics/a.jpg"], "User: What is it?\nAssistant: A wall.\nUser: Colour?", "White.", []),
        ([], "System: Be kind.\nUser: Hi", "Yo", []),
    ]


def test_a_conversation_without_a_photo_is_held_out_whole(tmp_path):
    chats = write_lines(tmp_path / "c.jsonl", [{"conversations": turns(f"{i}?", "a", "b?", "c")} for i in range(50)])
    convert("llava", tmp_path, tmp_path / "out.jsonl", "--questions", chats)
    call(prepare, "mix", tmp_path / "out.jsonl", "--out", tmp_path / "train.jsonl")
    corpus = Corpus(tmp_path / "out.jsonl")
    for held in (Corpus(tmp_path / "train_held_out.jsonl"), [corpus[i] for i in held_out_examples(corpus, 9, Seen())]):
        ids = [example.id.rpartition("-")[0] for example in held]
        assert ids and len(ids) == 2 * len(set(ids))


def test_they_join_the_mix_only_when_named_and_keep_blinks_photos_out(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_coco(tmp_path, ("annotations/instances_val2017.json", "val2017/000000000007.jpg", "000000000007.jpg"))
    photo(0, (100, 50)).save("val2017/000000000007.jpg")
    call(prepare, "coco", "--root", ".")
    with pytest.raises(UserError, match="no converted source"):
        call(prepare, "mix")
    with pytest.raises(UserError, match="BLINK"):
        call(prepare, "mix", "data/coco.jsonl")
    call(prepare, "mix", "data/coco.jsonl", "--keep-evaluation-images", "--multiple-choice", 1)
    assert [record["answer"] in "AB" for record in read_lines("data/train.jsonl")] == [True] * 4


def test_copies_of_a_photo_are_known_by_their_names():
    names = [
        "train2014/COCO_train2014_000000000009.jpg",
        "train/000000000009_jpg.rf.a1.jpg",
        "/vg/VG_100K_2/5.jpg",
        "5.jpg",
    ]
    expected = [["coco:9"], ["roboflow:000000000009_jpg", "coco:9"], ["vg:5"], []]
    assert [photo_ids(Path(name)) for name in names] == expected


@pytest.mark.parametrize("write", [write_coco, write_visual_cot, write_conversations])
@pytest.mark.parametrize("as_folder", [False, True])
def test_training_on_a_file_that_needs_converting_gives_a_command_that_works(
    qwen, tmp_path, monkeypatch, write, as_folder
):
    monkeypatch.chdir(tmp_path)
    (root := tmp_path / "my data").mkdir()
    file = write(root)
    with pytest.raises(UserError) as refusal:
        call(train, *tiny_flags(qwen, root if as_folder else file))
    if as_folder and write is write_conversations:
        assert str(file) in str(refusal.value)
        return
    command, data = re.search(r"`python prepare.py (.*)`, then give --data (.*)", str(refusal.value)).groups()
    call(prepare, *shlex.split(command))
    assert len(Corpus(data)) > 1 and not Path("out").exists()


def test_a_folder_of_photos_is_told_what_it_lacks(qwen, tmp_path):
    blank(tmp_path / "a.jpg")
    with pytest.raises(UserError, match="no questions, answers or boxes"):
        call(train, *tiny_flags(qwen, tmp_path))
