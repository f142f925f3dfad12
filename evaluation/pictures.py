"""The probe as a picture, like the paper's Figure 5: the subject, the relation and the object of the latent steps."""

import math
import random
import textwrap
from collections.abc import Mapping, Sequence
from io import BytesIO
from itertools import groupby
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.patches import Patch
from PIL import Image
from scipy.ndimage import binary_erosion, gaussian_filter
from scipy.stats import entropy

from ask import Images, LatentSteps, Reply, ask_one, open_images, read_steps
from backbones.prompt import Prompter
from common.console import UserError
from common.files import PROBES, save_picture
from config import MAX_NEW_TOKENS
from corpus.examples import HAS_ATTRIBUTE, LOOK_HERE
from corpus.images import Grid, open_image
from evaluation.answerer import Answerer, Prompt
from evaluation.interventions import Condition
from evaluation.loop import can_probe
from evaluation.scores import Record
from model import ReGuLaR
from saving.run import Run

HEIGHT, GAP = 360, 12  # pixels: of each image in a panel, and between two of them
DARKEST = 0.3  # the brightness left where a step does not look
ROLES = {"subject": (255, 30, 30), "object": (20, 110, 255)}  # red and blue, as in the paper
OUTLINE = 6  # pixels
ON_A_SHEET = 3  # right answers, and as many wrong ones
TOO_FLAT = 0.02  # with less focus, a map covers most of the image. The starter's have about 0.04 on a large object
ALIKE = 0.7  # steps share a panel if this much of their attention falls on the same tokens
WITHOUT_OBJECT = {LOOK_HERE: "only a place, no relation", HAS_ATTRIBUTE: "subject has an attribute"}
CAUTION = "Latent steps always look somewhere, even for a thing that is not there."

Maps = dict[str, np.ndarray]  # by role, the attention over the n visual tokens


class Probe(NamedTuple):
    question: str
    answer: str
    images: Sequence[Image.Image]
    grids: Sequence[Grid]
    steps: LatentSteps | None  # without them, only the images are drawn

    @property
    def groups(self) -> list[list[int]]:
        """The steps, in runs of those whose maps are alike."""
        groups: list[list[int]] = []
        maps = list(self.steps.alpha.swapaxes(0, 1)) if self.steps else []  # (T, 2, n)
        for t, alpha in enumerate(maps):
            if groups and np.minimum(alpha, maps[groups[-1][0]]).sum(-1).min() >= ALIKE:
                groups[-1].append(t)
            else:
                groups.append([t])
        return groups

    @property
    def layout(self) -> tuple[int, int]:
        """The rows and columns of the small panels. Ten make two rows of five."""
        count = len(self.groups)
        rows = max(2, math.ceil(math.sqrt(count / 3)))
        return rows, math.ceil(count / rows)

    @property
    def size(self) -> tuple[float, float]:
        """Width and height, in inches."""
        aspect, (rows, columns) = sum(image.width / image.height for image in self.images), self.layout
        panel = max(1.95, min(1.95 * aspect, 3 * len(self.images))) * (1.15 if columns <= 3 else 1)
        return max(5, (rows + columns) * panel), rows * (min(1.3 * panel, panel / aspect) + 0.55) + 1.3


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


def clear(maps: Maps) -> Maps:
    return {role: alpha for role, alpha in maps.items() if focus(alpha) >= TOO_FLAT}


def spotlight(pixels: np.ndarray, tokens: np.ndarray, maps: Maps) -> np.ndarray:
    """The picture keeps its colours at the maps' peaks, and darkens as they fall.

    The tokens that have half of a map's peak or more are outlined in that role's colour.
    """
    shares = {role: (alpha / alpha.max())[tokens] for role, alpha in maps.items()}  # each is (height, width)
    lit = pixels * (DARKEST + (1 - DARKEST) * np.max([*shares.values()], axis=0)[..., None])
    taken = np.zeros(tokens.shape, dtype=bool)
    for role in clear(maps):
        inside = (shares[role] >= 0.5) & (tokens >= 0) & ~taken  # so blue lies within red where the two maps agree
        taken = inside & ~binary_erosion(inside, np.ones((3, 3)), iterations=OUTLINE)
        lit[taken] = ROLES[role]
    lit[tokens < 0] = 255
    return lit.round().astype(np.uint8)


def to_hex(color: tuple[int, int, int]) -> str:
    return f"#{bytes(color).hex()}"


def mean_maps(steps: LatentSteps, group: Sequence[int]) -> Maps:
    return dict(zip(ROLES, steps.alpha[:, group].mean(1), strict=True))


def numbers(group: Sequence[int]) -> str:
    return f"Step {group[0] + 1}" if len(group) == 1 else f"Steps {group[0] + 1} to {group[-1] + 1}"


def facts_in_words(steps: LatentSteps, group: Sequence[int], separator: str) -> str:
    """Each relation that these steps hold, with its probability."""
    if not steps.relations:
        return numbers(group)
    lines = []
    for relation, members in groupby(group, steps.relations.__getitem__):
        same = list(members)
        fact = WITHOUT_OBJECT.get(relation, f"subject “{textwrap.shorten(relation, 30)}” object")
        lines.append(f"{numbers(same)}, {fmean(steps.confidence[t] for t in same):.0%} sure:{separator}{fact}")
    return "\n".join(lines if len(lines) <= 3 else [*lines[:2], "and other relations"])


def draw_roles(axes: Axes, tokens: np.ndarray, maps: Maps) -> None:
    """A named ring around the subject and the object. A map is blurred by half a token, and cut at half its peak."""
    for role, alpha in clear(maps).items():
        token_side, color = math.sqrt(tokens.size / len(alpha)), to_hex(ROLES[role])
        blurred = gaussian_filter(np.where(tokens < 0, 0, alpha[tokens]), token_side / 2, mode="constant")
        inside = np.pad(blurred[1:-1, 1:-1], 1) - blurred.max() / 2  # the border is outside, so that rings close
        for ring_color, width in (("white", 4.5), (color, 2.5)):
            axes.contour(inside, [0], colors=ring_color, linewidths=width)
        # One name goes at the top of its ring and the other at the bottom, since the two rings may coincide.
        column = blurred.max(0).argmax()
        rows = np.flatnonzero(blurred[:, column] >= blurred.max() / 2)
        label = {"boxstyle": "round", "facecolor": color, "edgecolor": "white"}
        row = rows[0] if role == "subject" else rows[-1]
        axes.text(column, row, role, color="white", weight="bold", ha="center", va="center", bbox=label)


def draw_path(axes: Axes, tokens: np.ndarray, steps: LatentSteps, groups: Sequence[Sequence[int]]) -> None:
    """A line through the peaks of the subject's maps, with the number of the step that first reaches each."""
    subjects = {group[0] + 1: mean_maps(steps, group)["subject"] for group in groups}
    peaks = {t: alpha.argmax() for t, alpha in subjects.items() if focus(alpha) >= TOO_FLAT}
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
    axes.set_xlabel("The line follows the subject from step to step.", fontsize=9, labelpad=12)


def draw_probe(figure: SubFigure, probe: Probe) -> None:
    """The large panel has the first fact: α^s, the relation and α^o. Small ones have each fact, or else each map."""
    steps, groups, (rows, columns), letters = probe.steps, probe.groups, probe.layout, int(9 * probe.size[0])
    texts = (f"Q: {' '.join(probe.question.split())}", f"A: {probe.answer}")
    heading = "\n".join(textwrap.fill(text, letters, max_lines=4) for text in texts)
    figure.suptitle(heading, weight="bold", parse_math=False)
    pixels, tokens = side_by_side(probe)
    cells = figure.add_gridspec(rows, 1 + columns, width_ratios=[rows, *[1] * columns])
    large = figure.add_subplot(cells[:, 0], xticks=[], yticks=[], frame_on=False)
    large.imshow(pixels)
    if steps is None:
        return
    first = mean_maps(steps, groups[0])
    draw_roles(large, tokens, first)
    large.set_title(facts_in_words(steps, groups[0], " "), fontsize=11, pad=12, parse_math=False)

    if len(groups) == 1:
        panels = [(f"Attention for the {role}", {role: alpha}) for role, alpha in first.items()]
    else:
        panels = [(facts_in_words(steps, group, "\n"), mean_maps(steps, group)) for group in groups]
        draw_path(large, tokens, steps, groups)
    for i, (title, maps) in enumerate(panels):
        axes = figure.add_subplot(cells[i // columns, 1 + i % columns], xticks=[], yticks=[], frame_on=False)
        axes.imshow(spotlight(pixels, tokens, maps))
        axes.set_title(title, fontsize=9, parse_math=False)
        if flat := [role for role in maps if role not in clear(maps)]:
            axes.set_xlabel(f"no clear {' or '.join(flat)}", fontsize=9)

    keys = [Patch(edgecolor=to_hex(color), fill=False, linewidth=2.5) for color in ROLES.values()]
    labels = [f"where they look for the {role}" for role in ROLES]
    figure.legend(keys, labels, title=CAUTION, loc="outside lower center", ncols=2, frameon=False)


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
