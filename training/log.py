"""A run's progress: a line on the terminal, metrics.jsonl, curves.png and TensorBoard. Only rank 0 writes."""

import json
from typing import Any

from matplotlib.figure import Figure
from tqdm import tqdm

from common import ranks
from common.files import replacing
from common.records import json_lines
from runs import Run

TITLES = {"ans": "answer loss (Eq. 10)", "rel": "relation loss (Eq. 9)", "attn": "attention loss (Eq. 7)"}
SPEED = {"tokens_per_second": "tokens/s", "peak_gb": "peak GB"}  # with their labels on the terminal
NOT_LOSSES = ("step", "lr", "grad_norm", "cpu_seconds", *SPEED)


def loss_names(record: dict[str, float]) -> list[str]:
    return [name for name in record if name not in NOT_LOSSES and not name.startswith("val_")]


class Log:
    def __init__(self, run: Run, done: int, steps: int) -> None:
        self.metrics, self.curves = run.folder / "metrics.jsonl", run.folder / "curves.png"
        self.board: Any = None
        if run.config.tensorboard and ranks.is_first():
            from torch.utils.tensorboard import SummaryWriter

            # What an earlier start wrote may go past its checkpoint, so it is hidden and written anew.
            self.board = SummaryWriter(run.folder / "tensorboard", purge_step=0, flush_secs=10)
            for record in json_lines(self.metrics):
                self.show(record.pop("step"), record)
        hidden = not ranks.is_first()
        self.bar = tqdm(desc="training", initial=done, total=steps, disable=hidden, mininterval=1, smoothing=0.02)

    def __enter__(self) -> "Log":
        return self

    def __exit__(self, *_: object) -> None:
        self.bar.close()
        if self.board:
            self.board.close()

    def show(self, step: int, figures: dict[str, float]) -> None:
        for name, value in figures.items():
            self.board.add_scalar(name, value, step)

    def write(self, step: int, figures: dict[str, float]) -> None:
        if ranks.is_first():
            with self.metrics.open("a") as file:
                print(json.dumps({"step": step, **figures}), file=file)
        if self.board:
            self.show(step, figures)
        speed = {label: f"{figures[name]:,.0f}" for name, label in SPEED.items() if name in figures}
        self.bar.set_postfix({name: figures[name] for name in loss_names(figures)} | speed, refresh=False)
        self.bar.update()

    def draw_curves(self) -> None:
        """A panel for each loss, apart from those that a baseline leaves at 0."""
        if not ranks.is_first():
            return
        records = list(json_lines(self.metrics))
        names = [name for name in loss_names(records[-1]) if name == "ans" or any(r.get(name) for r in records)]
        figure = Figure(figsize=(4 * len(names), 3.2), layout="constrained")
        for name, axes in zip(names, figure.subplots(1, len(names), squeeze=False)[0], strict=True):
            axes.plot([r["step"] for r in records], [r.get(name) for r in records], linewidth=0.8, label="training")
            if held := [r for r in records if f"val_{name}" in r]:
                axes.plot([r["step"] for r in held], [r[f"val_{name}"] for r in held], "o-", label="held out")
            axes.set(title=TITLES.get(name, name), xlabel="optimiser step", ylim=(0, None))
            axes.legend()
        with replacing(self.curves, binary=True) as file:
            figure.savefig(file, format="png")
