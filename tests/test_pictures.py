"""The pictures, read back from their pixels. Grids are never square, so that a transposed map shows."""

import shutil

import numpy as np
import pytest
from matplotlib.figure import Figure
from matplotlib.text import Text
from PIL import Image
from PIL.PngImagePlugin import PngInfo
from safetensors.torch import load_file, save_file
from scipy import ndimage

import eval as evaluate
import infer
import prepare
import runs
from ask import LatentSteps, ask_one, read_steps
from common.console import UserError
from evaluation.pictures import CAUTION, DARKEST, ROLES, Probe, draw_probe, draw_sheet, focus, probe_picture
from tests.fixtures import write_lines
from tests.launching import call

GREY, PURPLE = (160, 160, 160), (153, 34, 187)


def panels(path):
    """The pixels of each image in a picture, column by column."""
    pixels = np.asarray(Image.open(path).convert("RGB")).astype(int)
    regions = ndimage.find_objects(ndimage.label(pixels.min(-1) < 200)[0])
    large = [(rows, columns) for rows, columns in regions if min(pixels[rows, columns].shape[:2]) > 45]
    return [pixels[region] for region in sorted(large, key=lambda region: region[1].start)]


def centres(panel, grid):
    """The colour at the centre of each token."""
    rows, columns = ((np.arange(cells) + 0.5) * side / cells for cells, side in zip(grid, panel.shape, strict=False))
    return panel[np.ix_(rows.astype(int), columns.astype(int))]


def outlined(panel, grid, role):
    """The tokens around which a role's colour is drawn."""
    pixels = np.argwhere(abs(panel - ROLES[role]).max(-1) < 30)
    return (pixels.mean(0) * grid // panel.shape[:2]).astype(int).tolist() if len(pixels) else None


def test_colours_are_true_at_the_peaks_alone_and_each_role_has_its_outline(tmp_path):
    grids, images = [(2, 3), (4, 2)], [Image.new("RGB", size, PURPLE) for size in ((300, 200), (100, 200))]
    alpha = np.zeros((2, 1, 6 + 8))
    alpha[0, 0, 2] = alpha[1, 0, 6 + 5] = 1
    draw_sheet([[Probe("?", "!", images, grids, LatentSteps(alpha, ["on"], [1.0]))]], tmp_path / "probe.png")
    found = panels(tmp_path / "probe.png")[-4:]  # of each image, the subject's panel and then the object's
    drawn = list(zip(found, [grids[0], grids[0], grids[1], grids[1]], strict=True))
    true = [np.argwhere(abs(centres(*panel) - PURPLE).max(-1) <= 1).tolist() for panel in drawn]
    assert true == [[[0, 2]], [], [], [[2, 1]]]
    assert centres(*drawn[0])[0, 0].max() == round(DARKEST * max(PURPLE))
    assert [outlined(*panel, "subject") for panel in drawn] == [[0, 2], None, None, None]
    assert [outlined(*panel, "object") for panel in drawn] == [None, None, None, [2, 1]]


def figure_of(subjects, objects, relations):
    """For steps that each look at one token of a 3 × 4 grid in each role, or at all alike for None."""
    alpha = np.array([[np.full(12, 1 / 12) if i is None else np.eye(12)[i] for i in at] for at in (subjects, objects)])
    steps, figure = LatentSteps(alpha, relations, [0.5] * len(relations)), Figure().subfigures()
    draw_probe(figure, Probe("?", "!", [Image.new("RGB", (400, 300), GREY)], [(3, 4)], steps))
    return figure


def test_the_large_panel_rings_and_names_each_role_and_gives_the_relation():
    large, *small = figure_of([4] * 4, [11] * 4, ["left of"] * 4).axes
    assert large.get_title() == "Steps 1 to 4, 50% sure: subject “left of” object"
    assert [axes.get_title() for axes in small] == ["Attention for the subject", "Attention for the object"]
    tokens = [(120 * column + 60, 120 * row + 60) for row in range(3) for column in range(4)]  # their centres
    for (role, color), token, ring, name in zip(
        ROLES.items(), (4, 11), large.collections[1::2], large.texts, strict=True
    ):
        assert (255 * ring.get_edgecolor()[0, :3]).round().tolist() == list(color)
        assert np.flatnonzero(ring.get_paths()[0].contains_points(tokens)).tolist() == [token]
        assert name.get_text() == role and abs(np.subtract(name.get_position(), tokens[token])).max() < 120


def test_steps_share_a_panel_only_while_both_maps_stay_and_no_relation_is_hidden():
    _, *small = figure_of([0, 0, 0, 0, 5], [1, 1, 1, 2, 2], ["on", "on", "in", "in", "in"]).axes
    assert [axes.get_title().replace("\n", " ") for axes in small] == [
        "Steps 1 to 2, 50% sure: subject “on” object Step 3, 50% sure: subject “in” object",
        "Step 4, 50% sure: subject “in” object",
        "Step 5, 50% sure: subject “in” object",
    ]


def test_the_picture_explains_itself_and_claims_no_find():
    figure = figure_of([3], [None], ["look here"])
    said = {text.get_text() for text in figure.findobj(Text)}
    assert {CAUTION, "no clear object", "Step 1, 50% sure: only a place, no relation"} <= said
    assert [name.get_text() for name in figure.axes[0].texts] == ["subject"]
    assert figure_of([3, 3], [4, 4], []).axes[0].get_title() == "Steps 1 to 2"  # it was taught no relations


def test_ten_steps_fit_one_screen_in_reading_order_and_a_flat_map_outlines_nothing(tmp_path):
    alpha = np.stack([np.eye(12)[:10], np.full((10, 12), 1 / 12)])
    probe = Probe("?", "!", [Image.new("RGB", (90, 90), GREY)], [(3, 4)], LatentSteps(alpha, ["on"] * 10, [1.0] * 10))
    draw_sheet([[probe]], tmp_path / "probe.png")
    assert np.less_equal(Image.open(tmp_path / "probe.png").size, (1280, 720)).all()
    steps = panels(tmp_path / "probe.png")[-10:]
    by_column = [list(divmod(t, 4)) for column in range(5) for t in (column, column + 5)]
    assert [outlined(panel, (3, 4), "subject") for panel in steps] == by_column
    assert not any(outlined(panel, (3, 4), "object") for panel in steps)


def test_focus_by_hand():
    maps = [1, 0, 0, 0], [0.5, 0.5, 0, 0], [0.25] * 4, [1]
    assert [focus(np.array(alpha)) for alpha in maps] == pytest.approx([1, 0.5, 0, 1])


def test_infers_probe_shows_regformers_own_maps(run, tmp_path):
    run = shutil.copytree(run, tmp_path / "run")
    weights = load_file(run / "regformer.safetensors")
    save_file(weights | {"W_K.weight": 300 * weights["W_K.weight"]}, run / "regformer.safetensors")  # sharper maps
    noise = np.random.default_rng(0).integers(60, 190, (3, 5), dtype=np.uint8)
    Image.fromarray(noise).resize((140, 84), Image.Resampling.NEAREST).save(image := tmp_path / "grey.png")
    flags = "--question", "?", "--latent-steps", 1, "--max-new-tokens", 1
    call(infer, "--checkpoint", run, "--image", image, *flags, "--probe", tmp_path / "probe.png")

    model, prompter, stored = runs.load(str(run), 1, probe=True)
    reply = ask_one(model, prompter, "?", [image], 1)
    facts = model.regformer(reply.z[None], reply.v[None], reply.v.new_ones(1, 15).bool())
    steps = read_steps(model, stored.relations, reply.z, reply.v)
    assert steps.relations == [stored.relations[facts.log_p.argmax()]]
    lit = np.array([centres(panel, (3, 5))[..., 0].ravel() for panel in panels(tmp_path / "probe.png")[-2:]])
    shares = [(log_alpha - log_alpha.max()).exp().flatten().numpy() for log_alpha in facts[:2]]
    assert (lit / noise.ravel() - DARKEST) / (1 - DARKEST) == pytest.approx(np.array(shares), abs=0.03)
    assert steps.alpha[:, 0] == pytest.approx(np.array([share / share.sum() for share in shares]), abs=1e-6)
    assert np.ptp(lit / noise.ravel()) > 0.3  # or any arrangement would pass
    in_a_notebook = probe_picture(model, prompter, stored, "?", Image.open(image), max_new_tokens=1)
    assert in_a_notebook.tobytes() == Image.open(tmp_path / "probe.png").tobytes() and in_a_notebook._repr_png_()


def test_the_sheet_of_examples_draws_a_box_where_it_is(tmp_path):
    Image.new("RGB", (300, 200), GREY).save(tmp_path / "grey.png")
    cup = {"id": "a", "name": "cup", "box": [180, 40, 270, 100]}
    example = {"id": 1, "images": ["grey.png"], "question": "?", "answer": "!", "objects": [cup]}
    call(prepare, "show", write_lines(tmp_path / "e.jsonl", [example | {"targets": [["a", "has attribute", "red"]]}]))
    (panel,) = panels(tmp_path / "e.sheet.png")
    rows, columns = np.nonzero(panel[..., 0] - panel[..., 2] < -100)
    edges = columns.min() / panel.shape[1], columns.max() / panel.shape[1], rows.max() / panel.shape[0]
    assert edges == pytest.approx((180 / 300, 270 / 300, 100 / 200), abs=0.02)


@pytest.mark.parametrize("command", ["scene", "show", "probe", "sheet"])
def test_a_picture_replaces_only_its_own_kind_as_it_was_drawn(run, examples, tmp_path, command):
    model = "--checkpoint", run, "--max-new-tokens", 1, "--latent-steps", 1
    words = {
        "scene": (prepare, "scene", "--out"),
        "show": (prepare, "show", examples, "--out"),
        "probe": (infer, *model, "--question", "?", "--image", examples.with_name("0-0.png"), "--probe"),
        "sheet": (evaluate, *model, "--limit", 1, "--out", tmp_path, "--sheet"),
    }[command]
    call(*words, ours := tmp_path / "ours.png")
    call(*words, ours)

    with Image.open(ours) as drawn:  # drawn over in an editor that keeps the file's notes
        drawn.putpixel((0, 0), (1, 2, 3))
        (notes := PngInfo()).add_text("ReGuLaR", drawn.info["ReGuLaR"])
        drawn.save(tmp_path / "edited.png", pnginfo=notes)
    Image.new("RGB", (9, 9)).save(tmp_path / "photo.png")
    for name in ("text.png", "examples.jsonl"):
        (tmp_path / name).write_text("mine")
    for path in (tmp_path / name for name in ("edited.png", "photo.png", "text.png", "examples.jsonl")):
        before = path.read_bytes()
        with pytest.raises(UserError, match=path.name):
            call(*words, path)
        assert path.read_bytes() == before
