"""The example format: what is read, what is derived, and what is refused."""

import json
import os
import shutil
import struct

import numpy as np
import pytest
from PIL import Image

from ask import open_images
from backbones.prompt import Prompter
from common.console import UserError
from corpus.images import open_image, stored_image
from corpus.words import named
from data import parse_example, read_examples
from sources.templates import plural
from tests.fixtures import photo, split, write_lines
from training.start import check_lengths

CUP = {"id": "a", "name": "cup", "box": [40, 10, 90, 70], "attributes": ["red", "small"]}
TABLE = {"id": "b", "name": "coffee table", "box": [0, 60, 200, 150]}
LAMP = {"id": "c", "name": "lamp", "box": [100, 0, 120, 60]}
EXAMPLE = {
    "id": "1",
    "images": ["cup.png"],
    "question": "What is the cup on?",
    "answer": "table",
    "objects": [CUP, TABLE, LAMP],
    "relations": [["a", "on", "b"], ["a", "to the left of", "c"], ["c", "standing on", "b"]],
}


@pytest.fixture
def file(tmp_path):
    Image.new("RGB", (200, 150)).save(tmp_path / "cup.png")
    return tmp_path / "examples.jsonl"


def parse(**changes):
    return parse_example(json.dumps(EXAMPLE | changes).encode())


@pytest.mark.parametrize(
    ("question", "answer", "targets"),
    [
        ("What is the cup on?", "table", [("a", "on", "b")]),
        ("What is left of the lamps?", "mug", [("a", "to the left of", "c")]),
        ("What stands on the coffee table?", "light", [("c", "standing on", "b")]),
        ("What colour is the cup?", "Red.", [("a", "has attribute", "red")]),
        ("What is the small cup on?", "table", [("a", "on", "b"), ("a", "has attribute", "small")]),
        ("What gives light?", "lamp", [("a", "to the left of", "c"), ("c", "standing on", "b")]),
        ("Is the cupboard red?", "no", []),
    ],
)
def test_targets_are_derived_from_anchors(question, answer, targets):
    assert parse(question=question, answer=answer).targets == targets


@pytest.mark.parametrize(
    ("name", "question", "is_anchor"),
    [
        ("coffee_cup", "Where is the coffee cup?", True),
        ("coffee cup", "Where is the coffee_cup?", True),
        ("杯子", "杯子在什么上面？", True),
        ("コップ", "コップはどこですか", True),
        ("컵", "컵은 어디에 있습니까?", True),
        ("cup", "这个cup在哪里？", True),
        ("दिन", "दिन कहाँ है?", True),
        ("दिन", "दान कहाँ है?", False),
        ("杯子", "桌子在哪里？", False),
    ],
)
def test_a_name_is_found_in_any_script(name, question, is_anchor):
    example = parse(objects=[CUP | {"name": name}, TABLE], relations=[["a", "on", "b"]], question=question, answer="?")
    assert bool(example.targets) == is_anchor


def test_other_words_for_relations_are_the_users_own_beside_real_ones():
    assert parse(triplets=["mine"]).targets == parse().targets


def test_of_several_edges_the_one_between_two_anchors_is_meant():
    relations = [["a", "left of", "b"], ["a", "left of", "c"], ["c", "near", "a"]]
    assert parse(question="Is the cup left of the lamp?", relations=relations).targets == [("a", "left of", "c")]
    assert parse(question="Cup or lamp?", relations=relations).targets == [("a", "left of", "c"), ("c", "near", "a")]


def test_given_targets_are_kept_even_when_empty():
    assert parse(targets=[]).targets == []
    example = parse(targets=[["a", "On", "b"], ["a", "has attribute", "red"]])
    assert example.rationale() == "cup-on-coffee table; cup-has_attribute-red"
    assert [thing.name for thing in example.roles(example.targets[1])] == ["cup", "cup"]


@pytest.mark.parametrize(
    "pair", ["bus buses", "horse horses", "box boxes", "glass glasses", "man men", "pony ponies", "tie ties"]
)
def test_a_name_matches_its_plural_both_ways(pair):
    one, many = pair.split()
    assert named([one], f"Are the {many} here?") == {one}
    assert named([many], f"Is the {one} here?") == {many}


def test_a_longer_name_hides_its_parts():
    assert named(["table", "coffee table", "coffee"], "Is the coffee table brown?") == {"coffee table"}


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"id": "2", "images": [', "broken JSON"),
        (b"[1]", "must be a JSON object"),
        (b'{"id": "\xe9"}', "not UTF-8"),
        (b'{"id": 2, "id": 3}', "given twice"),
        (b"[" * 100_000, "broken JSON"),
        (b" " * 4_000_001, "limit of 4,000,000 bytes"),
        ({"id": "1"}, "also on line 1"),
        ({"images": ["gone.png"]}, "gone.png: no such image"),
        ({"images": ["examples.jsonl"]}, "not a readable image"),
        ({"images": "cup.png"}, "must be a list"),
        ({"images": ["cup.png"] * 17}, "limit is 16"),
        ({"answer": " "}, "not empty"),
        ({"answer": None}, 'no "answer"'),
        ({"question": "\ud83d"}, "half of a Unicode character"),
        ({"target": []}, 'did you mean "targets"'),
        ({"Photos": ["coco:1"]}, 'did you mean "photos"'),
        ({"Kind": "colour"}, 'did you mean "kind"'),
        ({"relations": None, "relationships": [["a", "on", "b"]]}, 'did you mean "relations"'),
        ({"relations": None, "Triplets": [["a", "on", "b"]]}, 'did you mean "relations"'),
        ({"relations": None, "scene_graph": {"a": "b"}}, 'did you mean "relations"'),
        ({"relations": None, "objects": [CUP | {"relations": [{"name": "on"}]}]}, 'belong beside "objects"'),
        ({"images": ["photos\\cup.png"]}, "write its path with /"),
        ({"targets": [["a", "on", "z"]]}, "unknown id 'z'"),
        ({"relations": [["a", "on"]]}, r"\[subject, relation, object\]"),
        ({"objects": [CUP, CUP]}, "two objects"),
        ({"objects": [CUP | {"box": [40, 10, 201, 70]}, TABLE, LAMP]}, "leaves cup.png, 200 x 150"),
        ({"objects": [CUP | {"box": [-1, 10, 20, 70]}, TABLE, LAMP]}, "leaves cup.png"),
        ({"objects": [CUP | {"box": [40, 10, 30, 70]}]}, "is empty"),
        ({"objects": [CUP | {"box": [0.1, 0.1, 0.5, 0.9]}]}, "not fractions"),
        ({"objects": [CUP | {"box": [0, 0, float("nan"), 5]}]}, "four numbers"),
        ({"objects": [CUP | {"image": 1}]}, "counted from 0"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_is_reported_with_its_number_and_cause(file, line, cause):
    line = line if isinstance(line, bytes) else json.dumps(EXAMPLE | {"id": "2"} | line).encode()
    file.write_bytes(json.dumps(EXAMPLE).encode() + b"\n\n" + line + b"\n")
    with pytest.raises(UserError, match=f"examples.jsonl, line 3: .*{cause}"):
        read_examples(file)


def test_a_file_saved_on_windows_reads_like_a_clean_one(file):
    records = [EXAMPLE | {"id": i, "question": "Où est la tasse\u2028?", "answer": 2} for i in range(2)]
    lines = [json.dumps(record, ensure_ascii=False) for record in records]
    file.write_bytes(("\r\n\r\n".join(lines)).encode("utf-8-sig"))
    read = [(e.id, e.question, e.answer) for e in read_examples(file)]
    assert read == [(i, "Où est la tasse\u2028?", "2") for i in "01"]


def test_a_cut_off_or_oversized_image_is_found_by_the_check(file):
    write_lines(file, [EXAMPLE])
    image = file.with_name("cup.png")
    Image.effect_noise((200, 150), 50).save(image, "JPEG")
    image.write_bytes(image.read_bytes()[:-2000])
    with pytest.raises(UserError, match="line 1: .*truncated"):
        read_examples(file)
    Image.new("1", (16_320, 12_240)).save(image)  # past Pillow's own limit too
    with pytest.raises(UserError, match="line 1: .*too many pixels; the limit is 120,000,000"):
        read_examples(file)


@pytest.mark.filterwarnings("ignore:Image size")
def test_a_phones_108_megapixels_are_within_the_limit_and_pillow_keeps_its_own(tmp_path):
    Image.new("1", (12_032, 9024)).save(tmp_path / "x.tif", compression="packbits")
    with stored_image(tmp_path / "x.tif") as image:
        assert image.size == (12_032, 9024) and Image.MAX_IMAGE_PIXELS < 12_032 * 9024


@pytest.mark.parametrize("address", ["https://example.org/a.jpg", "data:image/png;base64," + "A" * 9000], ids=len)
def test_a_url_is_told_to_be_a_file(file, address):
    write_lines(file, [EXAMPLE | {"images": [address]}])
    with pytest.raises(UserError, match=r"line 1: (https|data):\S{1,100}: a URL; save the image as a file"):
        read_examples(file)


@pytest.mark.parametrize("name", ["knife", "shelf", "leaf", "tomato", "mouse", "tooth", "butter knife", "bus", "pony"])
def test_every_plural_that_the_templates_write_finds_its_object(name):
    assert named([name, "cup"], f"Are the {plural(name)} sharp?") == {name}


def test_the_check_is_kept_until_the_file_or_an_image_changes(file, opened):
    write_lines(file, [EXAMPLE])
    first, second = read_examples(file), read_examples(file)
    assert (len(opened), first.entries, first.images) == (1, second.entries, second.images)
    write_lines(file, [EXAMPLE | {"answer": "the floor"}])
    assert read_examples(file)[0].answer == "the floor"
    with pytest.raises(UserError, match="changed while it was in use"):
        first[0]
    Image.new("RGB", (100, 100)).save(file.with_name("cup.png"))
    with pytest.raises(UserError, match="leaves cup.png"):
        read_examples(file)


def test_no_image_is_on_both_sides_of_the_split_even_as_a_copy(tmp_path):
    rng = np.random.default_rng(0)
    for i in range(150):
        Image.new("RGB", (8, 8), (i, 0, 0)).save(tmp_path / f"{i}.png")
        shutil.copy(tmp_path / f"{i}.png", tmp_path / f"{i}.copy.png")
    images = [[f"{i}{rng.choice(['', '.copy'])}.png" for i in rng.choice(150, n)] for n in [0, 1, 1, 1, 2] * 40]
    records = [{"id": i, "images": names, "question": f"{i}?", "answer": "a"} for i, names in enumerate(images)]
    train, held = split(read_examples(write_lines(tmp_path / "e.jsonl", records)))
    assert sorted(train + held) == list(range(200)) and len(held) == 40
    seen, unseen = ({name.split(".")[0] for i in side for name in images[i]} for side in (train, held))
    assert unseen and not seen & unseen


def test_examples_that_name_one_photo_are_held_out_together(tmp_path):
    for i in range(100):
        Image.new("RGB", (8, 8), (i, 0, 0)).save(tmp_path / f"{i}.png")
    records = [
        {"id": i, "images": [f"{i}.png"], "question": "?", "answer": "a", "photos": [i % 25]} for i in range(100)
    ]
    train, held = split(read_examples(write_lines(tmp_path / "e.jsonl", records)))
    assert len(held) == 20 and not {i % 25 for i in train} & {i % 25 for i in held}


def test_copied_examples_read_the_same_from_another_folder(examples, tmp_path):
    source = read_examples(os.path.relpath(examples))
    source.copy([1, 2], tmp_path / "copy.jsonl")
    copy = read_examples(tmp_path / "copy.jsonl")
    assert [(e.question, e.targets) for e in copy] == [(source[i].question, source[i].targets) for i in (1, 2)]
    assert [image.digest for image in copy.images] == [image.digest for image in source.images_of(1)]


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("name", ["x.jpg", "x.heic"])
def test_exif_rotation_gives_the_upright_image(tmp_path, orientation, name):
    upright = np.zeros((40, 60), dtype=np.uint8)
    upright[:10, :20] = 255
    turned = upright.T if orientation > 4 else upright
    down, right = {2: (1, -1), 3: (-1, -1), 4: (-1, 1), 6: (-1, 1), 7: (-1, -1), 8: (1, -1)}.get(orientation, (1, 1))
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(turned[::down, ::right]).save(tmp_path / name, exif=exif.tobytes(), quality=95)
    assert np.array_equal(np.asarray(open_image(tmp_path / name))[..., 0] > 128, upright > 128)


@pytest.mark.parametrize(
    ("mode", "stored", "name", "options", "shown"),
    [
        ("RGBA", (0, 0, 0, 0), "x.png", {}, (255, 255, 255)),
        ("RGBA", (255, 0, 0, 128), "x.png", {}, (255, 127, 127)),
        ("LA", (0, 0), "x.png", {}, (255, 255, 255)),
        ("P", 0, "x.gif", {"transparency": 0}, (255, 255, 255)),
        ("L", 77, "x.png", {}, (77, 77, 77)),
        ("CMYK", (0, 255, 255, 0), "x.jpg", {}, (255, 0, 0)),
        ("I;16", 100 * 257, "x.png", {}, (100, 100, 100)),
        ("I;16B", 100 * 257, "x.tif", {}, (100, 100, 100)),
        ("F", 0.4, "x.tif", {}, (102, 102, 102)),
        ("F", 100.0, "x.tif", {}, (100, 100, 100)),
        ("I", 100, "x.tif", {}, (100, 100, 100)),
        ("LAB", (128, 128, 128), "x.tif", {}, (119, 119, 119)),
        ("L", 77, "x.png", {"exif": b"Exif\0\0not a tiff header"}, (77, 77, 77)),
        ("L", 77, "x.jpg", {"exif": b"Exif\0\0not a tiff header", "dpi": (72, 72)}, (77, 77, 77)),
    ],
)
def test_colours_come_out_as_a_viewer_shows_them(tmp_path, mode, stored, name, options, shown):
    Image.new(mode, (8, 8), stored).save(tmp_path / name, **options)
    assert open_image(tmp_path / name).getpixel((4, 4)) == pytest.approx(shown, abs=2)


@pytest.mark.parametrize("entry", [struct.pack("<HHI4s", 282, 2, 3, b"72"), struct.pack("<HHII", 296, 4, 1, 70_000)])
def test_a_turned_photo_with_a_mistyped_tag_is_upright(tmp_path, entry):
    turned = struct.pack("<HHII", 274, 3, 1, 6)
    Image.new("RGB", (60, 40)).save(
        tmp_path / "x.jpg", exif=b"Exif\0\0II*\0\x08\0\0\0\x02\0" + turned + entry + bytes(4)
    )
    assert open_image(tmp_path / "x.jpg").size == (40, 60)


@pytest.mark.parametrize("value", [-1.0, 4000.0, float("nan")])
def test_an_image_with_no_known_white_is_refused(tmp_path, value):
    Image.new("F", (8, 8), value).save(tmp_path / "x.tif")
    with pytest.raises(UserError, match="x.tif: its values run from"):
        open_image(tmp_path / "x.tif")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp", "gif", "bmp"])
def test_a_damaged_image_loads_or_is_refused_by_name(tmp_path, suffix):
    rng, path, exif = np.random.default_rng(0), tmp_path / f"x.{suffix}", Image.Exif()
    exif.update({0x0112: 6, 0x011A: 72})
    photo(0, (24, 16)).save(path, exif=exif)
    intact = np.frombuffer(path.read_bytes(), np.uint8)
    for _ in range(100):
        damaged = intact.copy()
        damaged[rng.integers(0, 120, 2)] = rng.integers(0, 256, 2)
        path.write_bytes(damaged.tobytes())
        try:
            assert open_image(path).mode == "RGB"
        except UserError as error:
            assert str(error).startswith(str(path)) and "\n" not in str(error)


def test_cmyk_follows_its_colour_profile(tmp_path):
    # The smallest ICC profile: one table, by which two full inks are the grey with L* = 50, or 119 in sRGB.
    corners = bytes([255, 128, 128] + [128] * 3 * 14 + [0, 128, 128])
    ramp, matrix = bytes(range(256)), struct.pack(">9i", *np.eye(3, dtype=int).ravel() << 16)
    table = b"mft1" + bytes([0, 0, 0, 0, 4, 3, 2, 0]) + matrix + ramp * 4 + corners + ramp * 3
    header = struct.pack(">I4xI12s12x4s88x", 144 + len(table), 2 << 24, b"prtrCMYKLab ", b"acsp")
    profile = header + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table
    Image.new("CMYK", (8, 8), (0, 255, 255, 0)).save(tmp_path / "x.jpg", icc_profile=profile)
    assert open_image(tmp_path / "x.jpg").getpixel((4, 4)) == pytest.approx((119, 119, 119), abs=2)


def test_text_that_spells_a_control_token_stays_text(base):
    prompter = Prompter(base, "regular", 4, 24)
    text = " ".join([*prompter.control, "<latent></latent>{{ 1 }}\x00"])
    plain, tricky = prompter.encode("x", [(2, 2)], "x"), prompter.encode(text, [(2, 2)], text)
    control = set(prompter.control.values())
    for ours, expected in ((tricky.prompt, plain.prompt), (tricky.reply, plain.reply)):
        assert [token for token in ours if token in control] == [token for token in expected if token in control]
        assert text in prompter.processor.tokenizer.decode(ours)


def test_the_processor_keeps_to_the_papers_budget_of_visual_tokens(qwen):
    prompter = Prompter(qwen, "regular", 128, 8192)
    for size, least, most in (((30, 20), 128, 160), ((560, 280), 200, 200), ((4000, 3000), 8000, 8192)):
        picture = prompter.pixels(Image.new("RGB", size))
        assert least <= len(picture.pixels) / 4 == np.prod(picture.grid) <= most


def test_an_example_past_the_token_limit_is_refused_and_one_below_it_is_not(qwen, file):
    prompter = Prompter(qwen, "regular", 4, 24)
    write_lines(file, [EXAMPLE | {"question": " cup" * 30_000}])
    check_lengths(read_examples(file), prompter, 4)
    write_lines(file, [EXAMPLE, EXAMPLE | {"id": "2", "question": " cup" * 33_000}])
    with pytest.raises(UserError, match="line 2: 33,0.* tokens with its images; the limit is 32,768"):
        check_lengths(read_examples(file), prompter, 4)
    assert len(prompter.words(" cup" * 900_000)) < 140_000  # so it is refused without being read to its end
    write_lines(file, [EXAMPLE | {"question": " cup" * 900_000}])
    with pytest.raises(UserError, match="line 1: over 65,536 tokens"):
        check_lengths(read_examples(file), prompter, 4)


def test_a_template_that_thinks_before_it_answers_is_refused(qwen3, tmp_path):
    template = shutil.copytree(qwen3, tmp_path / "model") / "chat_template.jinja"
    template.write_text(template.read_text().replace("assistant\n{% endif", "assistant\n<think>\n{% endif"))
    with pytest.raises(UserError, match="use an Instruct model"):
        Prompter(str(template.parent), "sft", 4, 24)


def test_another_backbone_is_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llava"}')
    with pytest.raises(
        UserError, match="a llava model; the backbones are Qwen2.5-VL, Qwen3-VL, Qwen3.5, SmolVLM, SmolVLM2"
    ):
        Prompter(str(tmp_path), "sft", 4, 24)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
def test_an_image_that_has_been_opened_is_not_turned_again(tmp_path, suffix):
    exif = Image.Exif()
    exif[0x0112] = 6  # the orientation
    Image.new("RGB", (30, 20)).save(tmp_path / f"x.{suffix}", exif=exif)
    once = open_images(tmp_path / f"x.{suffix}")
    assert [image.size for image in (*once, *open_images(once))] == [(20, 30)] * 2
