"""The probe as a picture, like the paper's Figure 5: where each latent step looked."""

import textwrap
from collections.abc import Sequence
from io import BytesIO
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.patches import Rectangle
from PIL import Image, ImageOps

from ask import LatentSteps
from common.errors import UserError
from common.outputs import save_picture

PROBES = "probes"  # the kind of picture, for common.outputs
RED, BLUE = (255, 0, 0), (0, 70, 255)


class Probe(NamedTuple):
    question: str
    answer: str
    images: Sequence[Image.Image]
    grids: Sequence[tuple[int, int]]  # each image's rows and columns of visual tokens
    steps: LatentSteps | None  # without them, only the images are drawn

    @property
    def size(self) -> tuple[int, float]:
        """Width and height, in inches."""
        row = 3 * min(1.0, max(image.height / image.width for image in self.images)) + 0.1
        return 6 * len(self.images) + 2, row * (len(self.steps.relations) if self.steps else 1.5) + 1.2


def tint(image: Image.Image, strength: np.ndarray, color: tuple[int, int, int]) -> Image.Image:
    """The image coloured by a grid of strengths from 0 to 1, with one flat patch for each visual token."""
    small = image.copy()
    small.thumbnail((640, 640))
    mask = Image.fromarray((strength * 110).astype(np.uint8)).resize(small.size, Image.Resampling.NEAREST)
    return Image.composite(Image.new("RGB", small.size, color), small, mask)


def draw_map(panels: Sequence[Axes], probe: Probe, alpha: np.ndarray, color: tuple[int, int, int]) -> None:
    """One attention map (n,) over the images, a panel each. It is scaled to its peak, which is framed."""
    ends = np.cumsum([rows * columns for rows, columns in probe.grids])
    parts = np.split(alpha / alpha.max(), ends[:-1])
    for axes, image, (rows, columns), part in zip(panels, probe.images, probe.grids, parts, strict=True):
        aspect = image.height / image.width * columns / rows  # the axes count tokens
        axes.imshow(tint(image, part.reshape(rows, columns), color), extent=(0, columns, rows, 0), aspect=aspect)
        if part.max() == 1:
            row, column = divmod(int(part.argmax()), columns)
            frame = Rectangle((column, row), 1, 1, fill=False, color=np.divide(color, 255), linewidth=2.5)
            axes.add_patch(frame).set_clip_on(False)


def draw_probe(figure: SubFigure, probe: Probe) -> None:
    """A row for each latent step: α^s in red, the relation, α^o in blue."""
    count, steps = len(probe.images), probe.steps
    texts = (f"Q: {' '.join(probe.question.split())}", f"A: {probe.answer}")
    figure.suptitle("\n".join(textwrap.fill(t, 9 * probe.size[0], max_lines=4) for t in texts), parse_math=False)
    if steps is None:
        for axes, image in zip(figure.subplots(1, count, squeeze=False)[0], probe.images, strict=True):
            axes.imshow(ImageOps.contain(image, (640, 640)))
            axes.set_axis_off()
        return
    widths = [3] * count + [2] + [3] * count
    for t, panels in enumerate(figure.subplots(len(steps.relations), len(widths), squeeze=False, width_ratios=widths)):
        left, middle, right = panels[:count], panels[count], panels[-count:]
        label = f"step {t + 1}\n\n{textwrap.fill(steps.relations[t], 16)}\n{steps.confidence[t]:.0%}"
        middle.text(0.5, 0.5, label, ha="center", va="center", fontsize=13, parse_math=False)
        draw_map(left, probe, steps.alpha[0, t], RED)
        draw_map(right, probe, steps.alpha[1, t], BLUE)
        for axes in panels:
            axes.set_axis_off()
        if t == 0:
            for subject, other in zip(left, right, strict=True):
                subject.set_title("subject")
                other.set_title("object")


def draw_sheet(rows: Sequence[Sequence[Probe]], path: Path) -> None:
    if not (rows := [row for row in rows if row]):
        raise UserError(f"{path}: no question has an image to draw")
    (width, height), columns = np.max([probe.size for row in rows for probe in row], 0), max(map(len, rows))
    figure = Figure(figsize=(width * columns, height * len(rows)), layout="constrained")
    for places, row in zip(figure.subfigures(len(rows), columns, squeeze=False, wspace=0.05), rows, strict=True):
        for place, probe in zip(places, row, strict=False):
            draw_probe(place, probe)
    drawn = BytesIO()
    figure.savefig(drawn, format="png", dpi=90)
    save_picture(Image.open(drawn), path, PROBES)
