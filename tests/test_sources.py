"""The seven converters: on small files made here, and on samples of the real ones."""

import json
import re
import shutil
from collections import Counter

import pytest
from PIL import Image

import prepare
import train
from common.console import UserError
from common.records import json_dict, json_list
from corpus.corpus import numbered_examples
from corpus.examples import HAS_ATTRIBUTE, Object
from data import find_anchors, parse_example, read_examples
from prepare import SOURCES
from sources import clevr, gqa, psg
from sources.scene import Job, Scene, tidy_relation
from sources.templates import candidates, verb, write_questions
from tests.fixtures import SHARED, metrics_of, needs_samples, read_lines, tiny_flags, write_lines
from tests.launching import (
    call,
)

REAL = SHARED / "sources"


def blank(path, size=(100, 50)):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size, "white").save(path)


def convert(source, root, out, *flags):
    call(prepare, source, "--root", root, "--out", out, *flags)
    assert read_examples(out)  # as training checks it
    return [example for _, example in numbered_examples(out, parse_example)]  # with its images as they are written


def facts(example):
    return [(s.name, r, o.name) for r, (s, o) in ((t[1], example.roles(t)) for t in example.targets)]


@pytest.fixture
def gqa_root(tmp_path):
    def thing(name, x, w, *edges):
        relations = [{"name": name, "object": other} for name, other in edges]
        return {"name": name, "x": x, "y": 5, "w": w, "h": 20, "attributes": ["red"], "relations": relations}

    def question(image="7", program=(), **more):
        steps = [{"operation": op, "argument": a, "dependencies": [i - 1][:i]} for i, (op, a) in enumerate(program)]
        return {"imageId": image, "question": "What is the cup on?", "answer": "desk", "semantic": steps} | more

    objects = {
        "1": thing("cup", 10, 20, ("on", "3"), ("on", "1"), ("to the left of", "2"), ("near", "4")),
        "2": thing("cup", 40, 20, ("on", "3")),
        "3": thing("desk", 50, 70),
        "4": thing("speck", 10, 0),
    }
    questions = {
        "01": question(program=[("select", "cup (2) "), ("relate", "_,on,o (3)"), ("query", "name")]),
        "02": question(program=[("select", "desk (3)"), ("choose rel", "cup,on|under,s (1)")]),
        "03": question(),
        "04": question(image="8"),
        "05": {"imageId": "7"},
    }
    (tmp_path / "images").mkdir()
    Image.new("RGB", (100, 50)).save(tmp_path / "images/7.jpg")
    (tmp_path / "val_sceneGraphs.json").write_text(json.dumps({"7": {"width": 100, "height": 50, "objects": objects}}))
    (tmp_path / "val_balanced_questions.json").write_text(json.dumps(questions))
    return tmp_path


def test_gqa_is_anchored_by_ids_or_else_by_name(gqa_root, capsys):
    call(prepare, "gqa", "--root", gqa_root, "--out", gqa_root / "made/gqa.jsonl")
    assert "3 kept, with targets; 1 dropped: no image; 1 dropped: malformed record" in capsys.readouterr().out
    made = list(read_examples(gqa_root / "made/gqa.jsonl"))
    assert [e.targets for e in made] == [[("2", "on", "3")], [("1", "on", "3")], [("1", "on", "3"), ("2", "on", "3")]]
    assert made[0].question == "What is the cup on?\nAnswer with a single word or phrase."
    assert {id: o.box for id, o in made[2].objects.items()} == {
        "1": (10, 5, 30, 25),
        "2": (40, 5, 60, 25),
        "3": (50, 5, 100, 25),
    }


@pytest.mark.parametrize(
    ("operation", "argument", "answer", "choices"),
    [
        ("choose color", "white|light blue", "white", ["white", "light blue"]),
        ("choose rel", "cup,to the left of|to the right of,s (1)", "left", ["left", "right"]),
        ("choose rel", "cup,behind|in front of,s (1)", "front", ["behind", "front"]),
        ("query", "hposition", "right", ["left", "right"]),
        ("choose material", "wood|metal", "wooden", []),
        ("query", "name", "name", []),
        ("query", "color", "white", []),
    ],
)
def test_gqas_choices_are_those_of_its_program(operation, argument, answer, choices):
    assert gqa.offered({"answer": answer, "semantic": [{"operation": operation, "argument": argument}]}) == choices


def test_a_failed_conversion_says_why_and_keeps_the_old_file(gqa_root):
    out = gqa_root / "gqa.jsonl"
    convert("gqa", gqa_root, out)
    before = out.read_text()
    with pytest.raises(UserError, match="sceneGraphs.json: not found; the data set is at"):
        call(prepare, "gqa", "--root", gqa_root / "images", "--generate", "--out", out)
    questions = gqa_root / "val_balanced_questions.json"
    questions.write_text(questions.read_text()[:-50])
    with pytest.raises(UserError, match="val_balanced_questions.json, line 1: broken JSON"):
        call(prepare, "gqa", "--root", gqa_root, "--out", out)
    assert out.read_text() == before


@pytest.mark.parametrize(
    "odd", [{"answer": " "}, {"question": ""}, {"answer": "\ud83d"}, {"answer": None}, {"semantic": 1}]
)
def test_an_odd_record_never_reaches_the_output(gqa_root, odd):
    file = gqa_root / "val_balanced_questions.json"
    questions = json.loads(file.read_text())
    file.write_text(json.dumps(questions | {"01": questions["01"] | odd}))
    assert [e.id for e in convert("gqa", gqa_root, gqa_root / "out.jsonl")][-2:] == ["gqa-02", "gqa-03"]


@pytest.mark.parametrize(
    "edit", [lambda text: text + text[: text.index("\n") + 1], lambda text: text.replace("desk", "bed")]
)
def test_a_converter_replaces_its_own_output_but_not_once_it_is_edited(gqa_root, edit):
    out = gqa_root / "gqa.jsonl"
    assert len(convert("gqa", gqa_root, out)) > len(convert("gqa", gqa_root, out, "--limit", 1))
    out.write_text(edited := edit(out.read_text()))
    with pytest.raises(UserError, match="will not replace it"):
        convert("gqa", gqa_root, out)
    assert out.read_text() == edited


def test_per_scene_is_refused_where_it_would_do_nothing(gqa_root):
    with pytest.raises(UserError, match="--per-scene is for questions from templates"):
        convert("gqa", gqa_root, gqa_root / "gqa.jsonl", "--per-scene", 3)


def test_mgroundings_archives_may_stay_as_they_unpack(tmp_path):
    for name in "ab":
        blank(tmp_path / f"home/someone/work/MGrounding-630k/Group_Grounding/{name}.jpg")
    turns = "Find <|object_ref_start|>a cat<|object_ref_end|>.", "Image-2: <|box_start|>(0,0),(500,500)<|box_end|>"
    record = {"images": [f"./MGrounding-630k/Group_Grounding/{name}.jpg" for name in "ab"]}
    (tmp_path / "MGrounding-630k.json").write_text(
        json.dumps([record | {"conversations": [{"value": t} for t in turns]}])
    )
    assert len(convert("mgrounding", tmp_path, tmp_path / "out.jsonl")) == 1


def test_all_targets_is_the_papers_rule(gqa_root):
    made = convert("gqa", gqa_root, gqa_root / "all.jsonl", "--targets", "all")
    assert made[0].targets == [("1", "on", "3"), ("1", "to the left of", "2"), ("2", "on", "3")]


def test_an_image_that_would_misplace_the_boxes_is_dropped(gqa_root, tmp_path_factory):
    exif = Image.Exif()
    exif[0x0112] = 3
    for size, options, cause in (((100, 50), {"exif": exif}, "stored turned"), ((50, 25), {}, "another size")):
        root = shutil.copytree(gqa_root, tmp_path_factory.mktemp("gqa"), dirs_exist_ok=True)
        Image.new("RGB", size).save(root / "images/7.jpg", **options)
        with pytest.raises(UserError, match=f"(?s)no usable question: .*{cause}"):
            convert("gqa", root, root / "out.jsonl")


@pytest.mark.parametrize("source", [name for name in SOURCES if name != "llava"])
def test_a_wrong_folder_says_what_was_expected_and_where_to_get_it(source, tmp_path):
    with pytest.raises(UserError, match=r"\.(json|jsonl|csv): not found; the data set is at https://"):
        convert(source, tmp_path, tmp_path / "out.jsonl")


def test_open_images_by_hand(tmp_path, capsys):
    blank(tmp_path / "train/00e1.jpg")
    (tmp_path / "class-descriptions-boxable.csv").write_text("/g,Girl\n/w,Woman\n/b,Bat (Sports)\n")
    (tmp_path / "oidv6-attributes-description.csv").write_text("/l,(made of)Leather\n")
    rows = [
        SOURCES["openimages"].HEADER,
        "00e1,/g,/b,0,.5,0,1,.5,.9,.2,.4,holds",
        "00e1,/w,/b,0,.51,0,1,.5,.9,.2,.4,holds",
    ]
    rows += ["00e1,/b,/l,.5,.9,.2,.4,.5,.9,.2,.4,is", "00e1,/b,/l,odd", "gone,/b,/l,0,1,0,1,0,1,0,1,is"]
    (tmp_path / "oidv6-train-annotations-vrd.csv").write_text("\r\n".join(rows))
    made = {e.question.splitlines()[0]: e for e in convert("openimages", tmp_path, tmp_path / "out.jsonl")}
    assert "1 dropped: malformed record; 1 dropped: no image" in capsys.readouterr().out
    assert made["What is the person holding?"].objects == {
        "0": Object("person", (0, 0, 50, 50)),
        "1": Object("bat", (50, 10, 90, 20), attributes=("leather",)),
    }
    assert made["What is the bat made of?"].answer == "leather"
    assert {record["writer"] for record in read_lines(tmp_path / "out.jsonl")} == {"template"}


def write_open_images(root, classes="/g,Girl\n/b,Bat\n"):
    """Of forty photos, every other one shows a bat too small to ask about."""
    (root / "class-descriptions-boxable.csv").write_text(classes)
    (root / "oidv6-attributes-description.csv").write_text("/l,(made of)Leather\n")
    rows = [f"{n:016x},/g,/b,0,.5,0,1,.5,{0.51 if n % 2 else 0.9},.2,.4,holds" for n in range(40)]
    (root / "oidv6-train-annotations-vrd.csv").write_text("\n".join([SOURCES["openimages"].HEADER, *rows]))


OPEN_IMAGES_V6 = {  # each predicate, with an object for it, and what a man who does that is
    "at": ("Desk", "at"),
    "catch": ("Ball", "catching"),
    "cut": ("Cake", "cutting"),
    "dance": ("Woman", "dancing with"),
    "drink": ("Juice", "drinking"),
    "eat": ("Cake", "eating"),
    "handshake": ("Woman", "shaking hands with"),
    "highfive": ("Woman", "high-fiving"),
    "hits": ("Ball", "hitting"),
    "holding_hands": ("Woman", "holding hands with"),
    "holds": ("Ball", "holding"),
    "hug": ("Woman", "hugging"),
    "inside_of": ("Car", "in"),
    "interacts_with": ("Dog", "interacting with"),
    "kick": ("Ball", "kicking"),
    "kiss": ("Woman", "kissing"),
    "on": ("Horse", "on"),
    "plays": ("Flute", "playing"),
    "read": ("Book", "reading"),
    "ride": ("Horse", "riding"),
    "skateboard": ("Skateboard", "skateboarding on"),
    "ski": ("Ski", "skiing on"),
    "snowboard": ("Snowboard", "snowboarding on"),
    "surf": ("Surfboard", "surfing on"),
    "talk_on_phone": ("Telephone", "talking on"),
    "throw": ("Ball", "throwing"),
    "under": ("Desk", "under"),
    "wears": ("Hat", "wearing"),
}


def asked_of_open_images(root, subject, predicate, other):
    """The questions about one triplet, with their answers."""
    blank(root / "train/1.jpg")
    (root / "class-descriptions-boxable.csv").write_text(f"/s,{subject}\n/o,{other}\n")
    (root / "oidv6-attributes-description.csv").write_text("/l,(made of)Leather\n")
    row = f"1,/s,/o,0,.4,0,1,.5,1,0,1,{predicate}"
    (root / "oidv6-train-annotations-vrd.csv").write_text(f"{SOURCES['openimages'].HEADER}\n{row}")
    return {e.question.splitlines()[0]: e.answer for e in convert("openimages", root, root / "out.jsonl")}


@pytest.mark.parametrize("predicate", OPEN_IMAGES_V6)
def test_each_predicate_of_open_images_v6_is_put_into_english(tmp_path, predicate):
    other, words = OPEN_IMAGES_V6[predicate]
    expected = {f"Who is {words} the {other.lower()}?": "man"}
    if predicate != other.lower():  # what one skis on is no question
        expected[f"{'Who' if other == 'Woman' else 'What'} is the man {words}?"] = other.lower()
    assert asked_of_open_images(tmp_path, "Man", predicate, other) == expected


def test_what_a_thing_contains_is_in_it_and_a_heading_is_no_name(tmp_path):
    asked = asked_of_open_images(tmp_path, "Luggage and bags", "contain", "Book")
    assert asked == {"What is in the bag?": "book", "What is the book in?": "bag"}


@pytest.mark.parametrize(
    ("triplet", "cause"),
    [
        (("Man", "hang", "Ladder"), "no fact that a template asks about.*no template asks about: first at .*: hang"),
        (("Person", "hug", "Person"), "no question that has one answer"),
        (("Person", "ski", "Ski"), "give their answer away"),
    ],
)
def test_a_triplet_without_a_question_is_dropped_under_its_true_reason(tmp_path, triplet, cause):
    with pytest.raises(UserError, match=f"(?s){cause}"):
        asked_of_open_images(tmp_path, *triplet)


@pytest.mark.parametrize("row", ["/b,Bat,checked", "/b", "/b,", "Bat,/b", "1,/b,Bat", "/b,Bat, wooden"])
def test_an_open_images_class_is_a_label_and_a_name(tmp_path, row):
    write_open_images(tmp_path, f"LabelName,DisplayName\n/g,Girl,,\n{row}\n")
    with pytest.raises(UserError, match="boxable.csv, line 3: must be a label and its name"):
        convert("openimages", tmp_path, tmp_path / "out.jsonl")


def test_the_open_images_photos_that_are_listed_give_the_examples_that_were_wanted(tmp_path, capsys):
    write_open_images(tmp_path)
    call(prepare, "openimages-ids", "--root", tmp_path, "--limit", 20)
    listed, said = capsys.readouterr()
    assert re.fullmatch(r"(train/[0-9a-f]{16}\n){10}", listed) and "10 photos, for 20 examples" in said
    for line in listed.split():
        blank(tmp_path / f"{line}.jpg")
    assert len(convert("openimages", tmp_path, tmp_path / "out.jsonl")) == 20


@pytest.mark.parametrize(
    ("box", "predicate", "cause"),
    [({"category_id": -1}, 0, "-1 is missing"), ({}, -1, "-1 is missing"), ({"bbox_mode": 1}, 0, "bbox_mode")],
)
def test_psg_guesses_at_no_class_and_no_box(tmp_path, capsys, box, predicate, cause):
    def scene(id, box, predicate):
        things = [{"bbox": [0, 0, 20, 20], "category_id": 0} | box, {"bbox": [0, 20, 90, 50], "category_id": 1}]
        about = {"image_id": id, "coco_image_id": id, "file_name": "a.jpg", "width": 100, "height": 50}
        return about | {"annotations": things, "relations": [[0, 1, predicate]]}

    blank(tmp_path / "a.jpg")
    classes = {"thing_classes": ["cup", "desk"], "stuff_classes": ["sky"], "predicate_classes": ["on", "under"]}
    (tmp_path / "psg.json").write_text(json.dumps(classes | {"data": [scene(1, {}, 0), scene(2, box, predicate)]}))
    assert [facts(e) for e in convert("psg", tmp_path, tmp_path / "out.jsonl")] == [[("cup", "on", "desk")]] * 2
    assert cause in capsys.readouterr().out


def asked_about(*edges, **attributes):
    """The templates' questions on objects that go by their names and stand in one place."""
    names = [name for s, _, o in edges for name in (s, o)] + list(attributes)
    objects = {name: Object(name, (0, 0, 9, 9), attributes=attributes.get(name, ())) for name in names}
    return {question: answer for question, answer, _ in candidates(Scene("", [], objects, list(edges)))}


def test_psgs_names_are_english():
    names = ["window-blind", "playingfield", "wall-brick", "sky-other-merged", "door-stuff"]
    assert list(map(psg.plain, names)) == ["window blind", "playing field", "brick wall", "sky", "door"]


@needs_samples
def test_each_of_psgs_predicates_gives_a_question():
    reworded = {"beside": "next to", "on back of": "on the back of"}
    for predicate in json_list(REAL / "psg/psg.json", "predicate_classes"):
        asked = asked_about(("dog", tidy_relation(predicate), "cow"))
        assert asked[f"What is the dog {reworded.get(predicate, predicate)}?"] == "cow"


@pytest.mark.parametrize("relation", ["holding hands", "standing", "parked", "wearing red", "has", "near"])
def test_a_relation_that_would_not_read_as_english_or_has_many_answers_is_not_asked(relation):
    assert asked_about(("man", relation, "street")) == {}


def test_people_are_asked_about_as_people():
    asked = asked_about(("surfer", "wearing", "hat"), surfer=("white",))
    assert asked == {"What is the surfer wearing?": "hat", "Who is wearing the hat?": "surfer"}
    assert "What is the man wearing?" not in asked_about(("man", "wearing", "hat"), surfer=())  # he may be one too
    assert "What is the batter wearing?" in asked_about(("batter", "wearing", "hat"), umpire=())


def test_a_mutual_relation_has_one_answer_whichever_way_it_is_listed():
    asked = asked_about(("man", "holding hands with", "girl"), ("boy", "holding hands with", "man"))
    assert asked == {"Who is holding hands with the girl?": "man", "Who is the boy holding hands with?": "man"}


def test_verbs_agree_with_the_samples_names():
    assert {verb(name) for name in ("feet", "teeth", "children", "cattle", "skis", "pieces of cake")} == {"are"}
    assert {verb(name) for name in ("rhinoceros", "chest of drawers", "bus", "wine glass")} == {"is"}


def test_visual_genome_by_hand(tmp_path):
    def thing(id, **more):
        return {"object_id": id, "x": 10 * id, "y": 0, "w": 10, "h": 99} | more

    on = {"predicate": "ON TOP OF", "subject": thing(3, name="cup"), "object": thing(2, names=["Desk"])}
    qas = [
        (1, "What is the cup on?", "The desk."),
        (2, "What color is the cup?", "Red."),
        (3, "Why?", "So."),
        (4, 0, 0),
    ]
    files = {
        "image_data": {"width": 100, "height": 50, "url": "x/VG_100K/5.jpg", "coco_id": 9},
        "objects": {"objects": [thing(1, names=["cup"], merged_object_ids=[3])]},
        "relationships": {"relationships": [on, on]},
        "attributes": {"attributes": [thing(3, attributes=["Red ", "cup"]), thing(8)]},
        "question_answers": {"id": 5, "qas": [{"qa_id": i, "question": q, "answer": a} for i, q, a in qas]},
    }
    for name, entry in files.items():
        (tmp_path / f"{name}.json").write_text(json.dumps([{"image_id": 5} | entry]))
    blank(tmp_path / "VG_100K_2/5.jpg")
    first, second = convert("visualgenome", tmp_path, tmp_path / "out.jsonl")
    assert (first.answer, first.targets, first.objects["2"].box) == ("the desk", [("1", "on", "2")], (20, 0, 30, 50))
    assert (second.targets, second.photos) == ([("1", HAS_ATTRIBUTE, "red")], ("vg:5", "coco:9"))


def test_vsr_keeps_false_captions_out_of_the_graph_and_test_photos_out_of_the_file(tmp_path):
    def row(image, label):
        blank(tmp_path / f"train2017/{image:012}.jpg")
        return {
            "image": f"{image:012}.jpg",
            "caption": "The cat is on top of the dining table.",
            "relation": "on top of",
        } | {"label": label}

    (tmp_path / "splits/random").mkdir(parents=True)
    write_lines(tmp_path / "splits/random/train.jsonl", [row(1, 1), row(1, 0), row(2, 1), row(3, 1), ["odd"]])
    write_lines(tmp_path / "splits/random/test.jsonl", [row(3, 0)])
    things = [{"image_id": i, "category_id": c, "bbox": [c, 5, 20, 20]} for i in (1, 2, 2, 3) for c in (17, 67)]
    classes = [{"id": 17, "name": "cat"}, {"id": 67, "name": "dining table"}]
    (tmp_path / "annotations").mkdir()
    for split, listed in (("train", things), ("val", [])):
        (tmp_path / f"annotations/instances_{split}2017.json").write_text(
            json.dumps({"annotations": listed, "categories": classes})
        )
    made = convert("vsr", tmp_path, tmp_path / "vsr.jsonl")
    assert [(e.answer, facts(e)) for e in made] == [("yes", [("cat", "on", "dining table")]), ("no", []), ("yes", [])]
    assert made[0].objects["s"].box == (17, 5, 37, 25)
    assert json.loads((tmp_path / "vsr.evaluation.json").read_text()) == {"coco:3": "train2017/000000000003.jpg"}
    with pytest.raises(UserError, match="will not replace it"):
        convert("vsr", tmp_path, tmp_path / "splits/random/train.jsonl")
    (tmp_path / "splits/random/test.jsonl").write_text("\n")
    with pytest.raises(UserError, match="random/test.jsonl: empty"):
        convert("vsr", tmp_path, tmp_path / "vsr.jsonl")


def test_mgrounding_places_a_box_only_where_the_text_names_one_image(tmp_path, capsys):
    blank(tmp_path / "a.jpg")
    blank(tmp_path / "b.jpg", (200, 400))
    phrase, box = (
        "<|object_ref_start|>the first image of a cat<|object_ref_end|>",
        "<|box_start|>(100,250),(500.5,999)<|box_end|>",
    )
    said = [
        f"It's in the second image. {box}",
        f"Image-2: {box}",
        f"the 2th image {box}",
        box,
        f"image-3 {box}",
        box * 2,
    ]
    turns = [{"value": text} for reply in said for text in (f"Find {phrase}.", reply)]
    record = {"images": ["./MGrounding-630k/a.jpg", "./MGrounding-630k/b.jpg"], "conversations": turns}
    (tmp_path / "MGrounding-630k.json").write_text(json.dumps([record, None]))
    made = convert("mgrounding", tmp_path, tmp_path / "out.jsonl")
    assert [(e.answer, *e.objects["0"][1:3]) for e in made] == [("the second image", (20, 100, 100.1, 399.6), 1)] * 3
    assert read_lines(tmp_path / "out.jsonl")[0]["choices"] == ["the first image", "the second image"]
    assert "2 dropped: the box's image is not named" in capsys.readouterr().out


def test_a_clevr_program_by_hand():
    looks = [("cube", "large red metal"), ("sphere", "small red rubber"), ("sphere", "small blue metal")]
    objects = {str(i): Object(name, (), attributes=tuple(words.split())) for i, (name, words) in enumerate(looks)}
    scene = Scene("", [], objects, [("1", "left of", "0"), ("2", "left of", "0")])

    def run(*steps):
        program = [{"function": "scene", "inputs": []}]
        for step in steps:
            function, word, *inputs = [*step.split(), ""][:2] + step.split()[2:]
            program.append({"type": function, "value_inputs": [word], "inputs": list(map(int, inputs)) or [-1]})
        return clevr.run_program(program, scene)

    cube = "filter_shape cube", "unique"
    hop, blue, red = ("2", "left of", "0"), ("2", HAS_ATTRIBUTE, "blue"), [(id, HAS_ATTRIBUTE, "red") for id in "01"]
    assert run(*cube, "relate left", "filter_material metal", "unique", "query_color") == ("blue", [hop, blue])
    assert run(*cube, "same_color", "count") == ("1", red)
    assert run(*cube, "relate right", "exist") == ("no", [("0", HAS_ATTRIBUTE, "cube")])
    assert run("filter_color red", "filter_size small 0", "intersect - 1 2", "count")[0] == "1"
    assert run("filter_color red", "filter_size small 0", "union - 1 2", "count")[0] == "3"
    assert run("count", "filter_size small 0", "count", "greater_than - 1 3")[0] == "yes"
    assert run(*cube, "query_color", "query_color - 2", "equal_color - 3 4")[0] == "yes"


def test_relation_names_become_one_vocabulary():
    assert {tidy_relation(name) for name in ("ON", "on top of", "on (top of)", "is on a", " on. ")} == {"on"}
    assert {tidy_relation(name) for name in ("to the left of", "at the left side of", "left_of")} == {"left of"}
    assert [tidy_relation(name) for name in ("wears", "a", "has attribute")] == ["wearing", "a", HAS_ATTRIBUTE]
    # A man in the back of a van is not behind it, nor is its door left of it.
    assert [tidy_relation(name) for name in ("in the back of", "on the left side of")] == [
        "in back of",
        "on left side of",
    ]


def test_templates_ask_only_what_has_one_answer(tmp_path):
    objects = {
        "m1": Object("man", (0, 0, 20, 50)),
        "m2": Object("man", (30, 0, 50, 50)),
        "m3": Object("man", (70, 0, 90, 50)),
        "c1": Object("cup", (0, 0, 20, 20), attributes=("red",)),
        "c2": Object("cup", (5, 0, 25, 20), attributes=("blue",)),
        "t": Object("table", (0, 20, 99, 50), attributes=("wooden", "brown", "white")),
        "p": Object("pin", (0, 0, 2, 2), attributes=("red",)),
    }
    relations = [("m1", "holding", "c1"), ("m2", "holding", "c2"), ("c1", "on", "t"), ("c2", "standing on", "t")]
    blank(tmp_path / "x.png")
    scene = Scene("", [str(tmp_path / "x.png")], objects, [*relations, ("m1", "to the left of", "t")])
    assert not any("leftmost" in question for question, _, _ in candidates(scene))  # a fourth man may have no box
    scene = scene._replace(complete=True)
    assert {question: answer for question, answer, _ in candidates(scene)} == {
        "What is the table made of?": "wood",
        "What color is the pin?": "red",
        "What is the leftmost man holding?": "cup",
        "What color is the thing that the leftmost man is holding?": "red",
        "Who is holding the red cup?": "man",
        "Who is holding the blue cup?": "man",
        "What is the red cup on?": "table",
        "What is the thing that the red cup is on made of?": "wood",
        "What is the blue cup standing on?": "table",
        "What is the thing that the blue cup is standing on made of?": "wood",
    }
    assert not any("pin" in asked.question for seed in range(20) for asked in write_questions(scene, seed))
    assert [len(write_questions(scene, 0, most)) for most in (2, 100)] == [2, 9]  # all but the pin's


@needs_samples
@pytest.mark.parametrize(
    ("source", "folder", "flags", "count"),
    [
        ("gqa", "gqa", [], 44),
        ("gqa", "gqa", ["--questions", REAL / "gqa/reduced/val_questions_reduced.json"], 1457),
        ("gqa", "gqa", ["--generate", "--limit", 100], 100),
        ("openimages", "open_images", [], None),
        ("clevr", "clevr", [], 17),
        ("visualgenome", "visual_genome", [], None),
        ("psg", "psg", [], None),
        ("mgrounding", "mgrounding", [], 2),
        ("vsr", "vsr", [], 24),
    ],
)
def test_each_real_sample_converts_the_same_twice_and_trains(source, folder, flags, count, qwen, tmp_path):
    root = REAL / folder
    if source in ("psg", "mgrounding"):  # their samples have no images
        root = shutil.copytree(root, tmp_path / "root", copy_function=shutil.copyfile)
        root.chmod(0o755)
        (record,) = json_list(next(root.glob("*.json")), "data" if source == "psg" else "")
        for name in record.get("images") or [record["file_name"]]:
            blank(root / name.removeprefix("./MGrounding-630k/"), (480, 640))
    made = convert(source, root, tmp_path / "a.jsonl", *flags)
    call(prepare, source, "--root", root, "--out", tmp_path / "b.jsonl", *flags)
    assert (tmp_path / "a.jsonl").read_bytes() == (tmp_path / "b.jsonl").read_bytes() and len(made) == (
        count or len(made)
    )
    print(*((e.question, e.answer, facts(e)) for e in made[:6]), sep="\n")
    call(train, *tiny_flags(qwen, tmp_path / "a.jsonl"), "--out", tmp_path / "run")
    assert max(step["attn"] for step in metrics_of(tmp_path / "run")) > 0


@needs_samples
def test_every_real_clevr_program_gives_its_answer():
    scenes = {scene.id: scene for scene in clevr.graphs(Job(REAL / "clevr", ""))}
    questions = [q for path in (REAL / "clevr/questions").iterdir() for q in json_list(path, "questions")]
    answers = [clevr.run_program(q["program"], scenes[q["image_filename"][:-4]])[0] for q in questions]
    assert len(answers) == 62 and answers == [q["answer"] for q in questions]
    assert scenes["CLEVR_val_000000"].objects["0"].box == pytest.approx((82.711, 81.902, 155.289, 184.486), abs=0.01)


@needs_samples
def test_clevrs_choices_are_the_values_of_the_attribute_that_is_asked(tmp_path):
    convert("clevr", REAL / "clevr", tmp_path / "out.jsonl")
    things = [
        o for scene in json_list(REAL / "clevr/scenes/CLEVR_train_scenes.json", "scenes") for o in scene["objects"]
    ]
    values = [{thing[name] for thing in things} for name in ("size", "color", "material", "shape")]
    records = [record for record in read_lines(tmp_path / "out.jsonl") if record["answer"] not in ("yes", "no")]
    assert records and all(r["answer"] in r["choices"] and set(r["choices"]) in values for r in records)
    assert list(map(set, clevr.VALUES)) == values


@needs_samples
def test_anchoring_by_name_against_gqas_own_ids():
    scenes, count = {scene.id: scene for scene in gqa.scenes(Job(REAL / "gqa", ""))}, Counter()
    for id, question in json_dict(REAL / "gqa/val_balanced_questions.json"):
        scene, bare = scenes[question["imageId"]], {key: question[key] for key in ("question", "answer")}
        anchors = find_anchors(scene.objects, *bare.values()), gqa.linked(question)
        targets = [set(gqa.convert_question(id, q, scene).targets) for q in (bare, question)]
        for what, (ours, theirs) in (("anchors", anchors), ("targets", targets)):
            count.update(
                {f"{what} by name": len(ours), f"{what} by id": len(theirs), f"{what} both": len(ours & theirs)}
            )
    print(dict(count))
    assert count["anchors both"] > 0.6 * max(count["anchors by name"], count["anchors by id"])
