"""The probe as a picture, like the paper's Figure 5: where each latent step looked, and how sure it was."""

import math
import random
import textwrap
from collections.abc import Mapping, Sequence
from io import BytesIO
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.patches import Patch
from PIL import Image
from scipy.ndimage import binary_erosion
from scipy.stats import entropy

from ask import Images, LatentSteps, Reply, ask_one, open_images, read_steps
from backbones.prompt import Prompter
from common.console import UserError
from common.files import PROBES, save_picture
from config import MAX_NEW_TOKENS
from corpus.images import Grid, open_image
from evaluation.answerer import Answerer, Prompt
from evaluation.interventions import Condition
from evaluation.loop import can_probe
from evaluation.scores import Record
from model import ReGuLaR
from saving.run import Run

HEIGHT, GAP = 360, 12  # pixels: of each image in a panel, and between two of them
DARKEST = 0.4  # the brightness left where a step does not look
ROLES = {"subject": (255, 30, 30), "object": (20, 110, 255)}  # red and blue, as in the paper
OUTLINE = 7  # pixels
ON_A_SHEET = 3  # right answers, and as many wrong ones
TOO_FLAT = 0.05  # with less focus than this, the starter's peaks are little better than one fixed place


class Probe(NamedTuple):
    question: str
    answer: str
    images: Sequence[Image.Image]
    grids: Sequence[Grid]
    steps: LatentSteps | None  # without them, only the images are drawn

    @property
    def layout(self) -> tuple[int, int]:
        """The rows and columns of the steps' panels. Ten steps make two rows of five."""
        T = self.steps.alpha.shape[1] if self.steps else 0
        rows = max(1, math.ceil(math.sqrt(T / 3)))
        return rows, math.ceil(T / rows)

    @property
    def size(self) -> tuple[float, float]:
        """Width and height, in inches."""
        aspect, (rows, columns) = sum(image.width / image.height for image in self.images), self.layout
        panel = max(1.9, min(1.9 * aspect, 3 * len(self.images))) * (1.6 if columns <= 3 else 1)
        return max(5, (rows + columns) * panel), rows * (min(panel, panel / aspect) + 0.55) + 1.2


def focus(alpha: np.ndarray) -> float:
    """1 less the map's entropy as a share of the most: 1 if it is all on one token, and 0 if it is flat."""
    return max(0, 1 - entropy(alpha) / math.log(len(alpha))) if len(alpha) > 1 else 1


def side_by_side(probe: Probe) -> tuple[np.ndarray, np.ndarray]:
    """The images as one picture (height, width, 3), and the visual token of each of its pixels; -1 between images."""
    pixels, tokens, first = [], [], 0
    for image, (rows, columns) in zip(probe.images, probe.grids, strict=True):
        width = min(math.ceil(HEIGHT * image.width / image.height), 8 * HEIGHT)
        row, column = np.arange(HEIGHT) * rows // HEIGHT, np.arange(width) * columns // width
        pixels += [np.asarray(image.resize((width, HEIGHT))), np.full((HEIGHT, GAP, 3), 255, np.uint8)]
        tokens += [first + row[:, None] * columns + column, np.full((HEIGHT, GAP), -1)]
        first += rows * columns
    return np.hstack(pixels[:-1]), np.hstack(tokens[:-1])


def spotlight(pixels: np.ndarray, tokens: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    """The picture under one step's two maps (2, n). It keeps its colours at their peaks, and darkens as they fall.

    The tokens that have half of a map's peak or more are outlined in that role's colour.
    """
    shares = (alpha / alpha.max(-1, keepdims=True))[:, tokens]  # (2, height, width)
    lit = pixels * (DARKEST + (1 - DARKEST) * shares.max(0)[..., None])
    taken = np.zeros(tokens.shape, dtype=bool)
    for role, share, color in zip(alpha, shares, ROLES.values(), strict=True):
        if focus(role) >= TOO_FLAT:
            inside = (share >= 0.5) & (tokens >= 0) & ~taken  # so blue lies within red where the two maps agree
            taken = inside & ~binary_erosion(inside, np.ones((3, 3)), iterations=OUTLINE)
            lit[taken] = color
    lit[tokens < 0] = 255
    return lit.round().astype(np.uint8)


def to_hex(color: tuple[int, int, int]) -> str:
    return f"#{bytes(color).hex()}"


def draw_path(axes: Axes, tokens: np.ndarray, alpha_s: np.ndarray) -> None:
    """A line through the peaks of the subject's maps (T, n), with the number of the step that first reaches each."""
    peaks = {t: alpha.argmax() for t, alpha in enumerate(alpha_s, 1) if focus(alpha) >= TOO_FLAT}
    color, numbered, centres = to_hex(ROLES["subject"]), set(), []
    for t, peak in peaks.items():
        rows, columns = np.nonzero(tokens == peak)
        if len(rows):  # with more tokens than pixels, a token may have none
            centres.append((columns.mean(), rows.mean()))
            if peak not in numbered:
                label = {"boxstyle": "circle,pad=0.15", "facecolor": color, "edgecolor": "white"}
                corner = np.quantile(columns, 0.18), np.quantile(rows, 0.18)
                axes.text(*corner, str(t), color="white", weight="bold", ha="center", va="center", bbox=label)
                numbered.add(peak)
    axes.plot(*zip(*centres, strict=True), color=color, alpha=0.35, linewidth=9, solid_capstyle="round")


def draw_probe(figure: SubFigure, probe: Probe) -> None:
    """The images with the path of the steps, and beside them a panel for each step: α^s, the relation and α^o."""
    steps, (rows, columns), letters = probe.steps, probe.layout, int(9 * probe.size[0])
    texts = (f"Q: {' '.join(probe.question.split())}", f"A: {probe.answer}")
    figure.suptitle("\n".join(textwrap.fill(text, letters, max_lines=4) for text in texts), parse_math=False)
    pixels, tokens = side_by_side(probe)
    cells = figure.add_gridspec(rows, 1 + columns, width_ratios=[rows, *[1] * columns])
    whole = figure.add_subplot(cells[:, 0], xticks=[], yticks=[], frame_on=False)
    whole.imshow(pixels)
    if steps is None:
        return
    draw_path(whole, tokens, steps.alpha[0])
    for t in range(steps.alpha.shape[1]):
        axes = figure.add_subplot(cells[t // columns, 1 + t % columns], xticks=[], yticks=[], frame_on=False)
        axes.imshow(spotlight(pixels, tokens, steps.alpha[:, t]))
        relation = f" {textwrap.shorten(steps.relations[t], 30)} ({steps.confidence[t]:.0%})" if steps.relations else ""
        axes.set_title(f"{t + 1}.{relation}", fontsize=10, parse_math=False)
        said = (f"{share:.0%}" if share >= TOO_FLAT else "too flat" for share in map(focus, steps.alpha[:, t]))
        axes.set_xlabel(f"focus: {', '.join(said)}", fontsize=8, color="0.4")
    keys = [Patch(edgecolor=to_hex(color), fill=False, linewidth=2.5) for color in ROLES.values()]
    figure.legend(keys, ROLES, loc="outside lower center", ncols=2, frameon=False)


def render(rows: Sequence[Sequence[Probe]]) -> Image.Image:
    (width, height), columns = np.max([probe.size for row in rows for probe in row], 0), max(map(len, rows))
    figure = Figure(figsize=(width * columns, height * len(rows)), layout="constrained")
    for panels, row in zip(figure.subfigures(len(rows), columns, squeeze=False, wspace=0.05), rows, strict=True):
        for panel, probe in zip(panels, row, strict=False):
            draw_probe(panel, probe)
    drawn = BytesIO()
    figure.savefig(drawn, format="png", dpi=90)
    return Image.open(drawn).convert("RGB")


def draw_sheet(rows: Sequence[Sequence[Probe]], path: Path) -> None:
    if not (rows := [row for row in rows if row]):
        raise UserError(f"{path}: no question has an image to draw")
    save_picture(render(rows), path, PROBES)


def probe_of(
    model: ReGuLaR, relations: Sequence[str], question: str, images: Sequence[Image.Image], reply: Reply
) -> Probe:
    grids = model.prompter.grids([image.size for image in images])
    return Probe(question, reply.answer, images, grids, read_steps(model, relations, reply.z, reply.v))


def probe_picture(
    model: ReGuLaR, prompter: Prompter, run: Run, question: str, images: Images, max_new_tokens: int = MAX_NEW_TOKENS
) -> Image.Image:
    """Ask a question, and return the picture of `infer.py --probe`. A notebook shows it."""
    opened = open_images(images)
    if not (model.regformer and model.T and opened):
        raise UserError("the probe needs an image, latent steps, and a trained ReGFormer: runs.load(NAME, probe=True)")
    reply = ask_one(model, prompter, question, opened, max_new_tokens)
    return render([[probe_of(model, run.relations, question, opened, reply)]])


def make_probe(answerer: Answerer, prompt: Prompt, condition: Condition, record: Record) -> Probe:
    question, steps = prompt.question, None
    if can_probe(answerer, condition):
        (batch,) = answerer.as_tensors([[prompt]])
        _, z, v = answerer.model.generate(batch, max_new_tokens=0, T=condition.latent_steps)
        steps = read_steps(answerer.model, answerer.saved.relation_names, z[0], v[0])
    verdict = "right" if record["right"] else f"WRONG, it is {question.answer}"
    images = [open_image(path) for path in question.images]
    return Probe(question.text, f"{record['prediction'].strip()}  ({verdict})", images, prompt.grids, steps)


def make_sheet(
    answerer: Answerer, prompts: Sequence[Prompt], condition: Condition, records: Mapping[str, Record], path: Path
) -> None:
    """For `eval.py --sheet`: a few right and a few wrong answers, each with its probe."""
    rows = []
    for right in (True, False):
        alike = [prompt for prompt in prompts if prompt.digests and records[prompt.question.key]["right"] == right]
        chosen = random.Random(0).sample(alike, min(ON_A_SHEET, len(alike)))
        rows.append([make_probe(answerer, prompt, condition, records[prompt.question.key]) for prompt in chosen])
    draw_sheet(rows, path)
