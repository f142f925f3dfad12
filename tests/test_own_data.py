"""The forms that a researcher's own data comes in: COCO's boxes, Visual CoT, and conversations."""

import json
import re
from pathlib import Path
from unittest import mock

import pytest
from PIL import ExifTags, Image
from PIL.PngImagePlugin import PngInfo

import prepare
import train
from backbones.prompt import Prompter
from common.console import UserError
from corpus.photos import Seen, held_out_examples
from data import read_examples
from sources import llava
from sources.scene import BRIEFLY, MAX_TEXT_BYTES, photo_ids
from tests.fixtures import metrics_of, photo, read_lines, tiny_flags, write_lines
from tests.launching import call
from tests.test_sources import blank, convert

BOXES = [("cup", [0, 0, 20, 20]), ("Wine_Glass", [30, 0, 20, 20]), ("dog", [60, 0, 10, 20]), ("dog", [80, 0, 10, 20])]
LAYOUTS = {  # the annotations, the image, and what the first calls the second
    "COCO": ("annotations/instances_val2017.json", "val2017/a.jpg", "a.jpg"),
    "CVAT": ("annotations/instances_default.json", "images/default/day/a.jpg", "day/a.jpg"),
    "older CVAT": ("annotations/instances_default.json", "images/a.jpg", "a.jpg"),
    "Roboflow": ("train/_annotations.coco.json", "train/a_jpg.rf.1f.jpg", "a_jpg.rf.1f.jpg"),
    "FiftyOne": ("labels.json", "data/a.jpg", "a.jpg"),
    "FiftyOne with splits": ("train/labels.json", "train/data/a.jpg", "a.jpg"),
    "photos under the root": ("annotations/instances_val.json", "a.jpg", "a.jpg"),
    "an iPhone's photos": ("result.json", "images/a.HEIC", "a.HEIC"),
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


def edit(file, change):
    content = json.loads(file.read_text())
    change(content)
    file.write_text(json.dumps(content))


def boxes_of(root, *flags):
    made = convert("coco", root, root / "out.jsonl", "--per-scene", 99, *flags)
    return {(thing.name, thing.box) for example in made for thing in example.objects.values()}


PAIR = {("cup", (0, 0, 20, 20)), ("wine glass", (30, 0, 50, 20))}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_coco_by_hand(tmp_path, layout):
    write_coco(tmp_path, layout, BOXES[:2])
    assert boxes_of(tmp_path) == PAIR


@pytest.mark.parametrize(
    ("part", "changes"),
    [
        ("images", {"width": None, "height": None}),
        ("images", {"id": 0.0, "width": "100.0"}),
        ("annotations", {"image_id": "0", "iscrowd": "0", "attributes": ["red"]}),
        ("annotations", {"attributes": {"rotation": "0.0", "keyframe": False}, "area": None}),
        ("annotations", {"iscrowd": 1, "attributes": {"occluded": False}}),  # CVAT's masks
        ("annotations", {"attributes": {"occluded": True, "track_id": 3, "Lane": "left", "parked": False}}),
        ("annotations", {"ignore": 0, "segmentation": []}),  # Label Studio's
        ("annotations", {"score": 1.0, "supercategory": "x", "IsOccluded": True, "IsGroupOf": False}),  # FiftyOne's
        ("images", {"license": 1, "date_captured": 0, "extra": {"name": "a.jpg"}}),  # Roboflow's
        ("categories", {"supercategory": "Cup"}),  # Roboflow's project may have the name of one of its classes
    ],
)
def test_coco_as_other_tools_spell_it(tmp_path, part, changes):
    edit(write_coco(tmp_path, boxes=BOXES[:2]), lambda content: [row.update(changes) for row in content[part]])
    assert boxes_of(tmp_path) == PAIR


def add(part, **changes):
    return lambda content: content[part].append(content[part][0] | changes)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (add("images", file_name="b.jpg"), '"images", record 1: "id" is 0'),
        (add("images", id=1), "listed twice: first at .*record 1: .*val2017/a.jpg"),
        (add("categories", name="hat"), "record 4: the \"id\" 0 is both 'wine glass' and 'hat'"),
        (add("annotations", bbox=None), 'record 5: a box in "bbox" must be four numbers'),
        (add("annotations", bbox=[0, 0, "nan", 9]), 'record 5: a box in "bbox" must be four numbers'),
        (add("annotations", bbox=[50, 20, -20, -9]), 'record 5: "bbox" has a negative width'),
        (add("annotations", bbox=[0.1, 0.2, 0.3, 0.4]), 'record 5: "bbox" must be in pixels'),
        (add("annotations", bbox=[95, 0, 40, 20]), "mostly outside its image: first at .*the cup runs from"),
        (add("annotations", category_id=9), 'record 5: no category has its "category_id", 9'),
        (add("annotations", iscrowd="maybe"), 'record 5: "iscrowd" must be a number'),
        (lambda c: c["annotations"].clear(), "a photo with no annotation"),
        (lambda c: c["images"][0].update(id=5), 'record 1: no image has its "image_id", 0'),
        (lambda c: c["images"][0].update(file_name="b.jpg"), "record 1: tried .*images/val2017/b.jpg"),
        (lambda c: c["images"][0].update(not_exhaustive_category_ids=[]), "not every object has a box"),
        (lambda c: [a.update(iscrowd=1) for a in c["annotations"]], "its objects are crowds"),
        (lambda c: [a.update(bbox=[70, 30, 90, 45]) for a in c["annotations"]], r"looks like \[x1, y1, x2, y2\]"),
        (
            lambda c: [
                add("images", id=1, file_name="b", width=9)(c),
                add("annotations", attributes={"keyframe": False})(c),
            ],
            "track mode copied from another photo: first at .*record 5",
        ),
    ],
)
def test_boxes_that_may_be_wrong_give_no_question_and_the_cause_is_named(tmp_path, change, cause):
    edit(write_coco(tmp_path), change)
    with pytest.raises(UserError, match=cause):
        convert("coco", tmp_path, tmp_path / "out.jsonl")


@pytest.mark.parametrize(
    ("part", "changes", "field"),
    [
        ("annotations", {"score": 0.01}, "score"),
        ("annotations", {"score": 0}, "score"),
        ("annotations", {"ignore": 1}, "ignore"),
        ("annotations", {"IsDepiction": True}, "isdepiction"),
        ("annotations", {"bbox_mode": 0}, "bbox_mode"),
        ("annotations", {"Valid": False}, "Valid"),
        ("annotations", {"attributes": {"confidence": "0.3"}}, "confidence"),
        ("annotations", {"attributes": {"false positive": True}}, "false positive"),
        ("images", {"fully_labelled": False}, "fully_labelled"),
    ],
)
def test_what_could_change_a_boxs_meaning_drops_its_photo_by_name(tmp_path, part, changes, field):
    edit(write_coco(tmp_path, boxes=BOXES[:2]), lambda content: content[part][-1].update(changes))
    with pytest.raises(UserError, match=f'(?s)1 dropped: [^;]*"{field}".*record .*give --ignore {field}'):
        boxes_of(tmp_path)
    assert boxes_of(tmp_path, "--ignore", field) == PAIR


def counts_in(root):
    made = convert("coco", root, root / "out.jsonl", "--per-scene", 99)
    return [(e.question, e.answer) for e in made if e.kind == "count"]


def test_what_is_in_brackets_stays_in_a_name(tmp_path):
    names = "Helmet (worn)", "helmet_(missing)", "helmet_(missing)"
    write_coco(tmp_path, boxes=[(name, box) for name, (_, box) in zip(names, BOXES, strict=False)])
    assert {name for name, _ in boxes_of(tmp_path)} == {"worn helmet", "missing helmet"}
    ((question, answer),) = counts_in(tmp_path)
    assert "missing helmets" in question and answer == "2"


@pytest.mark.parametrize(("mark", "counts"), [({}, ["2"]), ({"IsGroupOf": True}, []), ({"rotation": 40}, [])])
def test_a_group_or_a_rotated_box_is_not_counted_as_fiftyone_marks_it(tmp_path, mark, counts):
    write_coco(tmp_path, "FiftyOne", **mark)
    assert [answer for _, answer in counts_in(tmp_path)] == counts


def test_a_category_and_its_parent_may_not_both_have_boxes(tmp_path):
    file = write_coco(tmp_path, boxes=[("car", BOXES[0][1]), ("vehicle", BOXES[1][1])])
    edit(file, lambda content: content["categories"][0].update(supercategory="Vehicle"))
    with pytest.raises(UserError, match="'vehicle' has boxes, and is also the \"supercategory\" of 'car'"):
        boxes_of(tmp_path)
    assert len(boxes_of(tmp_path, "--ignore", "supercategory")) == 2


@pytest.mark.parametrize("other", ["val", "test"])
def test_two_splits_never_share_a_file(tmp_path, other):
    for split in ("train", other):
        write_coco(tmp_path, (f"annotations/instances_{split}.json", "images/a.jpg", "a.jpg"))
    with pytest.raises(UserError, match="a photo that is listed twice"):
        convert("coco", tmp_path, tmp_path / "out.jsonl")


def test_a_missing_photo_is_not_taken_from_another_folder(tmp_path, capsys):
    file = write_coco(tmp_path)
    edit(file, lambda c: [add("images", id=1, file_name="b.jpg")(c), add("annotations", image_id=1)(c)])
    blank(tmp_path / "images/b.jpg")
    assert {e.images[0] for e in convert("coco", tmp_path, tmp_path / "out.jsonl")} == {"val2017/a.jpg"}
    assert "val2017/b.jpg: no such image" in capsys.readouterr().out


@pytest.mark.parametrize(("source", "flag"), [("coco", "--annotations"), ("llava", "--questions"), ("gqa", "--root")])
def test_a_second_input_is_refused_and_not_ignored(source, flag, capsys):
    with pytest.raises(SystemExit):
        call(prepare, source, flag, "a", flag, "b")
    assert f"{flag} may be given only once" in capsys.readouterr().err


def test_two_exports_of_one_tool_can_be_mixed(tmp_path):
    for name in "ab":
        write_coco(tmp_path / name, "CVAT")
        convert("coco", tmp_path / name, tmp_path / f"{name}.jsonl")
    call(
        prepare,
        "mix",
        tmp_path / "a.jsonl",
        tmp_path / "b.jsonl",
        "--out",
        tmp_path / "both.jsonl",
        "--keep-evaluation-images",
    )
    assert len(read_examples(tmp_path / "both.jsonl")) == 8  # from each, a pair in both orders, a position and a count


def test_a_test_split_is_converted_only_when_named(tmp_path):
    files = [write_coco(tmp_path, (f"{s}/_annotations.coco.json", f"{s}/a.jpg", "a.jpg")) for s in ("train", "test")]
    for flags, split in (([], "train"), (["--annotations", files[1]], "test")):
        assert {e.images[0] for e in convert("coco", tmp_path, tmp_path / "out.jsonl", *flags)} == {f"{split}/a.jpg"}


def test_a_phones_photo_is_taken_only_if_its_boxes_are_known_to_be_upright(tmp_path):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    for folder, size in (("upright", (50, 100)), ("stored", (100, 50))):
        write_coco(tmp_path / folder, boxes=BOXES[:2])
        Image.new("RGB", size).save(tmp_path / folder / "val2017/a.jpg", exif=exif)
    assert boxes_of(tmp_path / "upright") == PAIR
    with pytest.raises(UserError, match="stored turned"):
        boxes_of(tmp_path / "stored")


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif"])
def test_a_photo_is_known_to_be_turned_wherever_its_file_says_so(tmp_path, name):
    write_coco(tmp_path, ("result.json", name, name))
    xmp, text = '<x:xmpmeta><rdf:Description tiff:Orientation="3"/></x:xmpmeta>', PngInfo()
    text.add_itxt("XML:com.adobe.xmp", xmp)
    options = {"a.jpg": {"xmp": xmp.encode()}, "a.png": {"pnginfo": text}, "a.tif": {"tiffinfo": {274: 3}}}
    Image.new("RGB", (100, 50)).save(tmp_path / name, **options[name])
    with pytest.raises(UserError, match=f"stored turned: first at .*{name}"):
        convert("coco", tmp_path, tmp_path / "out.jsonl")


def test_a_photo_that_training_would_refuse_is_dropped(tmp_path):
    write_coco(tmp_path)
    Image.effect_noise((100, 50), 50).save(image := tmp_path / "val2017/a.jpg")
    image.write_bytes(image.read_bytes()[:-500])
    with pytest.raises(UserError, match="unreadable image: first at .*a.jpg.*truncated"):
        convert("coco", tmp_path, tmp_path / "out.jsonl")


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


def test_visual_cot_finds_textcaps_photos_and_keeps_only_boxes_that_are_in_them(tmp_path, capsys):
    blank(tmp_path / "cot/textvqa/a.jpg")
    row = {"question": "?", "answer": "a", "image": "a.jpg", "dataset": "textcap"}
    boxes = [[[0, 0, 9, 9]], [[95, 0, 200, 9]], [[0, 0, 9, 9], [50, 9, 20, 20]], [[0.1, 0.1, 0.5, 0.5]]]
    write_lines(tmp_path / "textcap_cot_train.jsonl", [row | {"bboxs": listed} for listed in boxes])
    blank(tmp_path / "b.jpg")
    write_lines(tmp_path / "textvqa_cot_train.jsonl", [row | {"bboxs": boxes[0], "image": "b.jpg"}])
    (made,) = convert("visualcot", tmp_path, tmp_path / "out.jsonl")
    assert (made.images, made.objects["0"].box) == (["cot/textvqa/a.jpg"], (0, 0, 9, 9))
    said = capsys.readouterr().out
    assert "2 dropped: a box that is empty or mostly outside its image; 1 dropped: a box in fractions" in said
    assert 'line 2: "bboxs" is [[95, 0, 200, 9]]' in said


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


def convert_chats(root, records, *flags, name="chats.jsonl"):
    for image in ("a.png", "b.png", "in/c.png"):
        blank(root / image)
    made = convert("llava", root, root / "out.jsonl", "--questions", write_lines(root / name, records), *flags)
    return [([Path(image).name for image in e.images], e.question, e.answer) for e in made]


def chat(*texts, **fields):
    return {"conversations": turns(*texts)} | fields


WHAT = {"type": "text", "text": "What?"}


@pytest.mark.parametrize(
    "record",
    [
        chat("<image>What?", "red", Image="a.png", video=None, label=True),
        chat("What? <image>", "red", image_path="a.png", images=[], id=3, source="mine"),
        chat("What?", "red", image="a.png", system=""),
        chat([{"type": "image", "image": "a.png"}, WHAT], [{"type": "text", "text": "red"}]),
        chat([WHAT, {"type": "image_url", "image_url": {"url": "a.png"}}], "red"),
        chat([{"type": "image", "text": None}, WHAT], "red", images=["a.png"]),
        {  # LlamaFactory's newer form
            "messages": [
                {"role": role, "content": [{"type": t, "value": v} for t, v in parts], "loss_weight": weight}
                for role, parts, weight in (
                    ("system", [("text", "")], 0.0),
                    ("user", [("image_url", "a.png"), ("text", "What?")], 0.0),
                    ("assistant", [("text", "red")], 1.0),
                )
            ]
        },
        {
            "image": "a.png",
            "conversations": [
                {"role": role, "content": text} for role, text in (("system", " "), ("user", "What?"), ("gpt", "red"))
            ],
        },
    ],
)
def test_each_way_to_write_one_conversation_gives_the_same_example(tmp_path, record):
    assert convert_chats(tmp_path, [record]) == [(["a.png"], "What?", "red")]


@pytest.mark.parametrize("name", ["chats.json", "chats.JSONL"])
def test_each_example_has_the_images_and_instructions_that_came_before_it(tmp_path, name):
    records = [
        chat("<image>Side?", "left", "<image>And here?", "right", images=["a.png", "b.png"]),
        chat("Is <image> darker than <image>?", "no", images=["a.png", "in\\c.png"]),
        chat("Colour?", "rouge", system_prompt="In French."),
    ]
    assert convert_chats(tmp_path, records, name=name) == [
        (["a.png"], "Side?", "left"),
        (["a.png", "b.png"], "User: [image 1] Side?\nAssistant: left\nUser: [image 2] And here?", "right"),
        (["a.png", "c.png"], "Is [image 1] darker than [image 2]?", "no"),
        ([], "System: In French.\nUser: Colour?", "rouge"),
    ]


def with_reply(**fields):
    return {"conversations": [*turns("?"), {"from": "gpt", "value": "bad"} | fields]}


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (chat("?", "bad", label=False), '"label" or "weight" is not true'),
        (with_reply(weight=0), '"label" or "weight" is not true'),
        (with_reply(loss_weight=0.0), '"label" or "weight" is not true'),
        (chat("?", [{"type": "reasoning", "value": "bad"}]), "neither text nor an image"),
        (with_reply(loss=False), 'the unknown field "loss"'),
        (chat("?", chosen="good", rejected="bad"), 'the unknown field "chosen"'),
        (chat("?", "bad", photo="a.png"), 'the unknown field "photo"'),
        (chat("?", "bad", messages=turns("?", "other")), 'both "conversations" and "messages"'),
        (chat("?"), "no question or no reply"),
        ({"conversations": turns("?", "bad")[::-1]}, "follows no question"),
        (chat("<img>a.png</img>?", "bad"), "markup for a video, a sound or an image"),
        (chat("<|image_1|>?", "bad"), "markup for a video, a sound or an image"),
        (chat([{"type": "input_audio"}, WHAT], "bad"), "neither text nor an image"),
        (chat("Draw it.", "<image>", image="a.png"), "a reply that holds an image"),
        (chat("<image><image>?", "bad", image="a.png"), "images that do not match the turns"),
        (chat("?", "bad", image="a.png", images=["b.png"]), "name different images"),
        (chat("?", "bad", image=["a.png", "a.png###[0, 0, 9, 9]"]), "###.*prepare.py visualcot"),
        (chat("?", "bad", image="https://example.org/a.png"), "a URL"),
        (chat("?", "bad", image="gone.png"), "gone.png: no such image"),
    ],
)
def test_what_could_change_a_conversations_meaning_drops_it_by_name(tmp_path, capsys, record, cause):
    assert convert_chats(tmp_path, [chat("?", "good"), record]) == [([], "?", "good")]
    counts, first = capsys.readouterr().out.splitlines()
    assert "; 1 dropped: " in counts and "chats.jsonl, line 2" in first and re.search(cause, first)


def test_a_field_can_be_declared_harmless(tmp_path):
    assert convert_chats(tmp_path, [chat("?", "a", topic="art")], "--ignore", "topic") == [([], "?", "a")]


def test_a_long_conversation_keeps_the_replies_that_any_backbone_can_train_on(smol, tmp_path, capsys):
    longest = "\x01" * (MAX_TEXT_BYTES - 1)  # a token for each byte
    records = [chat(longest, "a", "More?", "b", images=["a.png"] * 16)]
    ((images, question, answer),) = convert_chats(tmp_path, records)
    assert "1 dropped: a text that may be too long" in capsys.readouterr().out
    tokens = Prompter(smol, "regular", 4, 24).encode(question, [(8, 8)] * len(images), answer)
    assert MAX_TEXT_BYTES + 16 * 64 < len(tokens.prompt) + 64 + len(tokens.reply) < 8192
    assert len(convert_chats(tmp_path, records, "--max-text-bytes", 9000)) == 2


def test_a_conversation_is_not_quoted_again_once_it_is_too_long(tmp_path, capsys):
    with mock.patch.object(llava, "question_of", wraps=llava.question_of) as quoting:
        made = convert_chats(tmp_path, [chat(*["x" * 1000] * 400)])
    assert (len(made), quoting.call_count) == (2, 4)
    assert "198 dropped: a text that may be too long" in capsys.readouterr().out


def test_broken_json_is_named_by_its_line(tmp_path):
    (file := tmp_path / "chats.json").write_text('[\n{"id": 1},\n{"id": 2,},\n{"id": 3}\n]\n')
    with pytest.raises(UserError, match="chats.json, line 3: broken JSON"):
        convert("llava", tmp_path, tmp_path / "out.jsonl", "--questions", file)


def test_a_conversation_without_a_photo_is_held_out_whole(tmp_path):
    chats = write_lines(tmp_path / "c.jsonl", [{"conversations": turns(f"{i}?", "a", "b?", "c")} for i in range(50)])
    convert("llava", tmp_path, tmp_path / "out.jsonl", "--questions", chats)
    call(prepare, "mix", tmp_path / "out.jsonl", "--out", tmp_path / "train.jsonl", "--keep-evaluation-images")
    corpus = read_examples(tmp_path / "out.jsonl")
    for held in (
        read_examples(tmp_path / "train_held_out.jsonl"),
        [corpus[i] for i in held_out_examples(corpus, 9, Seen())],
    ):
        ids = [example.id.rpartition("-")[0] for example in held]
        assert ids and len(ids) == 2 * len(set(ids))


def test_they_join_the_mix_only_when_named_and_keep_blinks_photos_out(tmp_path, monkeypatch, hub):
    monkeypatch.chdir(tmp_path)
    write_coco(tmp_path, ("annotations/instances_val2017.json", "val2017/000000000007.jpg", "000000000007.jpg"))
    photo(0, (100, 50)).save("val2017/000000000007.jpg")
    call(prepare, "coco", "--root", ".")
    with pytest.raises(UserError, match="no converted source"):
        call(prepare, "mix")
    with pytest.raises(UserError, match="BLINK"):
        call(prepare, "mix", "data/coco.jsonl")
    call(prepare, "mix", "data/coco.jsonl", "--keep-evaluation-images", "--multiple-choice", 1)
    assert [record["answer"] in "ABCD" for record in read_lines("data/train.jsonl")] == [True] * 4


def test_copies_of_a_photo_are_known_by_their_names():
    names = [
        "train2014/COCO_train2014_000000000009.jpg",
        "train/000000000009_jpg.rf.a1.jpg",
        "/vg/VG_100K_2/5.jpg",
        "/data/GQA/images/6.JPG",
        "5.jpg",
    ]
    expected = [["coco:9"], ["roboflow:000000000009_jpg", "coco:9"], ["vg:5"], ["vg:6"], []]
    assert [photo_ids(Path(name)) for name in names] == expected


@pytest.mark.parametrize("write", [write_coco, write_visual_cot, write_conversations])
@pytest.mark.parametrize("as_folder", [False, True])
def test_training_on_a_file_that_needs_converting_says_so(qwen, tmp_path, monkeypatch, write, as_folder):
    monkeypatch.chdir(tmp_path)
    (root := tmp_path / "my data").mkdir()
    file = write(root)
    with pytest.raises(UserError, match="have to be converted first: see `python prepare.py --help`"):
        call(train, *tiny_flags(qwen, root if as_folder else file))
    assert not Path("out").exists()


def test_a_folder_of_photos_is_told_what_it_lacks(qwen, tmp_path):
    blank(tmp_path / "a.jpg")
    with pytest.raises(UserError, match="a folder, not a file of examples"):
        call(train, *tiny_flags(qwen, tmp_path))
