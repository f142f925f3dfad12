"""The probe as a picture, like the paper's Figure 5: where each latent step looked, and how sure it was."""

import math
import textwrap
from collections.abc import Sequence
from io import BytesIO
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.patches import Rectangle
from PIL import Image
from scipy.ndimage import binary_dilation
from scipy.stats import entropy

from ask import MAX_NEW_TOKENS, Images, LatentSteps, Reply, ask, open_images, read_steps
from backbones.prompt import Prompter
from common.errors import UserError
from common.outputs import save_picture
from data import Grid
from model import ReGuLaR
from runs import Run

PROBES = "probes"  # the kind of picture, for common.outputs
HEIGHT, GAP = 360, 12  # pixels: of each image in a panel, and between two of them
DARKEST = 0.25  # the brightness left where a step does not look
OUTLINE = 0, 255, 255  # around the tokens that have half the peak or more: on a dark photo, brightness is not enough


class Probe(NamedTuple):
    question: str
    answer: str
    images: Sequence[Image.Image]
    grids: Sequence[Grid]
    steps: LatentSteps | None  # without them, only the images are drawn

    @property
    def size(self) -> tuple[float, float]:
        """Width and height, in inches."""
        aspect = sum(image.width / image.height for image in self.images)
        panel = min(2.2 * aspect, 3.2 * len(self.images)) if aspect > 1 else 2.2
        rows = len(self.steps.relations) if self.steps else 2
        return 3.3 * panel + 2, rows * (min(2.2, panel / aspect) + 0.45) + 1.1


def focus(alpha: np.ndarray) -> float:
    """1 less the map's entropy as a share of the most: 1 if it is all on one token, and 0 if it is flat."""
    return max(0, 1 - entropy(alpha) / math.log(len(alpha))) if len(alpha) > 1 else 1


def spotlight(probe: Probe, alpha: np.ndarray | None = None) -> np.ndarray:
    """The images side by side. Under a map (n,), they keep their colours at its peak and darken as it falls."""
    counts = [rows * columns for rows, columns in probe.grids]
    shares = np.ones(sum(counts)) if alpha is None else alpha / alpha.max()
    parts = []
    for image, grid, part in zip(probe.images, probe.grids, np.split(shares, np.cumsum(counts)[:-1]), strict=True):
        size = min(math.ceil(HEIGHT * image.width / image.height), 8 * HEIGHT), HEIGHT
        patches = Image.fromarray(part.reshape(grid).astype(np.float32)).resize(size, Image.Resampling.NEAREST)
        share = np.asarray(patches)
        lit = np.asarray(image.resize(size)) * (DARKEST + (1 - DARKEST) * share[..., None])
        lit[binary_dilation(share >= 0.5, np.ones((7, 7))) & (share < 0.5)] = OUTLINE
        parts += [lit, np.full((HEIGHT, GAP, 3), 255)]
    return np.hstack(parts[:-1]).round().astype(np.uint8)


def draw_untouched(axes: Axes, probe: Probe) -> None:
    axes.imshow(spotlight(probe))
    axes.set_axis_off()


def draw_map(axes: Axes, probe: Probe, alpha: np.ndarray) -> None:
    axes.imshow(spotlight(probe, alpha))
    axes.set(xticks=[], yticks=[], frame_on=False)
    axes.set_xlabel(f"focus {focus(alpha):.0%}", labelpad=14)
    for length, color in ((1, "0.88"), (focus(alpha), "C0")):
        axes.add_artist(Rectangle((0, -0.07), length, 0.04, color=color, transform=axes.transAxes, clip_on=False))


def draw_probe(figure: SubFigure, probe: Probe) -> None:
    """The images as they are, and beside them a row for each latent step: α^s, the relation, α^o."""
    steps, letters = probe.steps, int(9 * probe.size[0])
    texts = (f"Q: {' '.join(probe.question.split())}", f"A: {probe.answer}")
    figure.suptitle("\n".join(textwrap.fill(text, letters, max_lines=4) for text in texts), parse_math=False)
    if steps is None:
        draw_untouched(figure.add_subplot(), probe)
        return
    cells = figure.add_gridspec(len(steps.relations), 4, width_ratios=[4, 3, 2, 3], wspace=0.08)
    draw_untouched(figure.add_subplot(cells[:4, 0]), probe)
    for t, (relation, confidence) in enumerate(zip(steps.relations, steps.confidence, strict=True)):
        subject, middle, other = (figure.add_subplot(cells[t, column]) for column in (1, 2, 3))
        label = f"step {t + 1}\n\n{textwrap.fill(relation, 14)}\n{confidence:.0%}"
        middle.text(0.5, 0.5, label, ha="center", va="center", fontsize=13, parse_math=False)
        middle.set_axis_off()
        draw_map(subject, probe, steps.alpha[0, t])
        draw_map(other, probe, steps.alpha[1, t])
        if t == 0:
            subject.set_title("subject")
            other.set_title("object")


def render(rows: Sequence[Sequence[Probe]]) -> Image.Image:
    (width, height), columns = np.max([probe.size for row in rows for probe in row], 0), max(map(len, rows))
    figure = Figure(figsize=(width * columns, height * len(rows)), layout="constrained")
    for places, row in zip(figure.subfigures(len(rows), columns, squeeze=False, wspace=0.05), rows, strict=True):
        for place, probe in zip(places, row, strict=False):
            draw_probe(place, probe)
    drawn = BytesIO()
    figure.savefig(drawn, format="png", dpi=90)
    return Image.open(drawn).convert("RGB")


def draw_sheet(rows: Sequence[Sequence[Probe]], path: Path) -> None:
    if not (rows := [row for row in rows if row]):
        raise UserError(f"{path}: no question has an image to draw")
    save_picture(render(rows), path, PROBES)


def probe_of(
    model: ReGuLaR, prompter: Prompter, run: Run, question: str, images: Sequence[Image.Image], reply: Reply
) -> Probe:
    grids = prompter.grids([image.size for image in images])
    return Probe(question, reply.answer, images, grids, read_steps(model, run.relations, reply.z, reply.v))


def probe_picture(
    model: ReGuLaR, prompter: Prompter, run: Run, question: str, images: Images, max_new_tokens: int = MAX_NEW_TOKENS
) -> Image.Image:
    """Ask a question, and return the picture of `infer.py --probe`. A notebook shows it."""
    opened = open_images(images)
    if not (model.regformer and model.T and opened):
        raise UserError("the probe needs an image, latent steps, and a trained ReGFormer: runs.load(NAME, probe=True)")
    reply = ask(model, prompter, question, opened, max_new_tokens)
    return render([[probe_of(model, prompter, run, question, opened, reply)]])
