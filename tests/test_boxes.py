"""Questions from boxes. An oracle answers each again, from its words and the file's own boxes."""

import json
import random
import re
from collections import Counter, defaultdict

import pytest

import prepare
from sources.templates import indefinite, plural
from tests.fixtures import SHARED, needs_samples, read_lines
from tests.launching import call
from tests.test_own_data import edit, write_coco
from tests.test_sources import blank, convert

NAMES = {"cup": "cups", "person": "people", "bus": "buses", "knife": "knives", "owl": "owls", "fly": "flies"}
DIRECTIONS = {  # each word's measure of a box (x, y, width, height), and whether the word means less or more of it
    **dict.fromkeys(("left", "leftmost"), ("x", min)),
    **dict.fromkeys(("right", "rightmost"), ("x", max)),
    **dict.fromkeys(("above", "higher", "top"), ("y", min)),
    **dict.fromkeys(("below", "lower", "bottom"), ("y", max)),
    **dict.fromkeys(("larger", "bigger", "largest"), ("area", max)),
    "smaller": ("area", min),
}


def measures(annotation):
    x, y, width, height = annotation["bbox"]
    return {"x": x + width / 2, "y": y + height / 2, "area": annotation.get("area", width * height)} | annotation


def extreme(word, things):
    measure, pick = DIRECTIONS[word]
    return pick(things, key=lambda thing: thing[measure])


def oracle(question, things, image, plurals):
    """The answer, and the objects that the question is about, in the order in which it names them."""
    text, names = question.splitlines()[0].lower(), "|".join(sorted(plurals, key=len, reverse=True))
    if re.match("how many|count|what is the number", text):
        (name,) = (name for name, many in plurals.items() if re.search(rf"(many|the|of) {many} (are|can|in) ", text))
        counted = sorted((thing for thing in things if thing["name"] == name), key=lambda thing: thing["bbox"])
        assert len(counted) <= 4 and not any(thing.get("iscrowd") for thing in things)
        return str(len(counted)), counted
    if asked := re.search(rf"(?:there|see|show|contain) (?:an?|any) ({names})\b", text):
        return "yes" if any(thing["name"] == asked[1] for thing in things) else "no", None
    named, phrase = [], rf"the (?:(leftmost|rightmost|largest) )?({names})\b"
    for which, name in re.findall(phrase, text):
        meant = [thing for thing in things if thing["name"] == name]
        assert which or len(meant) == 1
        named.append(extreme(which, meant) if which else meant[0])
    words = [word for word in re.findall(r"\w+", re.sub(phrase, "", text)) if word in DIRECTIONS]
    if not words:  # the one in the middle
        return sorted(named, key=lambda thing: thing["x"])[1]["name"], named
    compared = named if len(named) > 1 else [*named, {"x": image["width"] / 2, "y": image["height"] / 2}]
    if len(words) == 2:
        return next(word for word in words if extreme(word, compared) is named[0]), named
    if "which" in text:
        return extreme(words[0], named)["name"], named
    return "yes" if extreme(words[0], named) is named[0] else "no", named


def check_with_the_oracle(root, out, plurals=None):
    photos = {}
    for file in (root / "annotations").iterdir():
        content, things = json.loads(file.read_text()), defaultdict(list)
        names = {category["id"]: category["name"] for category in content["categories"]}
        for thing in content["annotations"]:
            things[thing["image_id"]].append(measures(thing) | {"name": names[thing["category_id"]]})
        photos |= {image["file_name"]: (things[image["id"]], image) for image in content["images"]}
    made = convert("coco", root, out)
    for example in made:
        things, image = photos[example.images[0].rpartition("/")[2]]
        answer, named = oracle(example.question, things, image, plurals or {n: plural(n) for n in names.values()})
        assert example.answer == answer, example
        for subject, relation, other in example.targets:
            pair = [things[int(subject)], things[int(other)]]
            assert named is None or all(thing in named for thing in pair)
            if relation != "look here":
                assert extreme(relation.split()[0], pair) is pair[0] and named.index(pair[0]) < named.index(pair[1])
        if named is not None:  # every object that is named or counted gets a step, and the first is the first subject
            assert len(example.objects) == len(named)
            assert not named or things[int(example.targets[0][0])] is named[0]
    return made, len(photos)


def write_random_photos(root, names, photos=150):
    rng, images, annotations = random.Random(0), [], []
    for id in range(photos):
        blank(root / f"images/{id}.png", (100, 100))
        images.append({"id": id, "file_name": f"{id}.png", "width": 100, "height": 100})
        for _ in range(rng.randint(1, 6)):
            width, height = rng.uniform(4, 30), rng.uniform(4, 30)
            box = [rng.uniform(0, 100 - width), rng.uniform(0, 100 - height), width, height]
            annotations.append({"image_id": id, "category_id": rng.randrange(len(names)), "bbox": box})
    categories = [{"id": id, "name": name} for id, name in enumerate([*names, "unused parent"])]
    (root / "annotations").mkdir()
    content = {"images": images, "annotations": annotations, "categories": categories}
    (root / "annotations/instances_default.json").write_text(json.dumps(content))


def test_every_kind_is_asked_in_several_wordings_and_every_answer_is_true(tmp_path):
    write_random_photos(tmp_path, NAMES)
    made, photos = check_with_the_oracle(tmp_path, tmp_path / "out.jsonl", NAMES)
    per_photo, answers, openings = Counter(e.images[0] for e in made), Counter(e.answer for e in made), defaultdict(set)
    assert len(per_photo) >= 0.9 * photos and max(per_photo.values()) == 6
    assert 0.8 < answers["yes"] / answers["no"] < 1.25
    for example in made:
        openings[example.kind].add(example.question.split()[0])
    assert openings.keys() == {"left-right", "above-below", "size", "order", "position", "count", "presence"}
    assert all(len(words) >= 3 for words in openings.values())
    assert not any(re.search("(left|right)most", e.question) for e in made if e.kind == "left-right")


def test_a_pair_is_asked_in_both_orders_and_its_options_hold_the_answer(tmp_path):
    write_random_photos(tmp_path, NAMES, photos=30)
    made = convert("coco", tmp_path, tmp_path / "out.jsonl", "--per-scene", 999)
    pairs = {(e.images[0], e.kind, *e.targets[0][::2]) for e in made if e.kind in ("left-right", "above-below", "size")}
    assert len(pairs) > 100 and pairs == {(image, kind, b, a) for image, kind, a, b in pairs}
    call(
        prepare,
        "mix",
        tmp_path / "out.jsonl",
        "--out",
        tmp_path / "mix.jsonl",
        "--multiple-choice",
        1,
        "--keep-evaluation-images",
    )
    answers = {example.id: example.answer for example in made}
    for record in read_lines(tmp_path / "mix.jsonl"):
        assert f"\n({record['answer']}) {answers[record['id']]}\n" in record["question"]


def test_a_set_of_one_class_gives_questions(tmp_path):
    write_random_photos(tmp_path, ["owl"], photos=50)
    made, photos = check_with_the_oracle(tmp_path, tmp_path / "out.jsonl", {"owl": "owls"})
    assert len({example.images[0] for example in made}) >= 0.9 * photos
    assert {example.kind for example in made} >= {"count", "position", "size"}


@needs_samples
def test_every_answer_on_real_photos_is_true(tmp_path):
    made, photos = check_with_the_oracle(SHARED / "sources/coco", tmp_path / "out.jsonl")
    assert len({example.images[0] for example in made}) >= 0.9 * photos


def asked_about(root, *boxes, **of_the_last):
    write_coco(root, boxes=[("hat", [80, 30, 20, 20]), ("cup", [0, 0, 20, 20]), *boxes], **of_the_last)
    return [
        e for seed in range(4) for e in convert("coco", root, root / "out.jsonl", "--per-scene", 99, "--seed", seed)
    ]


@pytest.mark.parametrize(
    ("boxes", "changes"),
    [
        ([("cup", [50, 40, 2, 2])], {}),
        ([("cup", [50, 0, 20, 20])], {"iscrowd": 1}),
        ([("cup", [50, 0, 20, 20])], {"attributes": {"rotation": 40}}),
        ([("cup", [0, 0, 20, 21])], {}),  # boxed twice
        ([("coffee cup", [50, 0, 20, 20])], {}),
        ([("cup", [x, 0, 9, 9]) for x in (30, 40, 50, 60)], {}),
    ],
)
def test_a_name_that_is_in_doubt_is_neither_counted_nor_used_alone(tmp_path, boxes, changes):
    assert not any(re.search(r"the cup\b|cups", e.question) for e in asked_about(tmp_path, *boxes, **changes))


def test_a_count_has_a_target_for_each_instance(tmp_path):
    counts = [e for e in asked_about(tmp_path, ("cup", [50, 0, 20, 20])) if e.kind == "count"]
    assert {(e.answer, *e.targets) for e in counts} == {("2", ("1", "look here", "1"), ("2", "look here", "2"))}


def test_a_large_box_around_a_thin_object_is_not_called_larger(tmp_path):
    for area, kinds in ((1500, {"size"}), (100, set())):
        assert {e.kind for e in asked_about(tmp_path, ("kite", [25, 0, 50, 40]), area=area)} & {"size"} == kinds


def test_nothing_is_called_absent_that_a_labelled_object_could_be_taken_for(tmp_path):
    file = write_coco(tmp_path, boxes=[(name, [0, 0, 20, 20]) for name in ("man", "car", "person", "truck", "owl")])

    def move_the_last_three_to_another_photo(content):
        content["images"].append({"id": 1, "file_name": "absent.jpg"})
        for thing in content["annotations"][2:]:
            thing["image_id"] = 1

    edit(file, move_the_last_three_to_another_photo)
    made = [e for seed in range(9) for e in convert("coco", tmp_path, tmp_path / "out.jsonl", "--seed", seed)]
    denied = [example.question for example in made if example.answer in ("no", "0")]
    assert denied and all("owl" in question for question in denied)


def test_plurals_and_articles():
    names = ["wine glass", "sheep", "computer mouse", "toy", "potholes", "bench"]
    assert list(map(plural, names)) == ["wine glasses", "sheep", "computer mice", "toys", "potholes", "benches"]
    assert list(map(indefinite, ["owl", "cup", "skis"])) == ["an owl", "a cup", "any skis"]
    assert list(map(indefinite, ["unicycle", "umbrella", "clothing"])) == ["a unicycle", "an umbrella", "any clothing"]
    assert plural("chest of drawers") == "chests of drawers"
