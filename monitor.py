"""What watches the training loop: the checks that end it, its log and progress bar, and when it saves."""

import math
import statistics
import sys

from tqdm import tqdm

import checkpoint
from engine import Engine, from_all
from errors import UserError
from loader import Loader
from runs import Run

LOSSES = ("ans", "rel", "attn")
Rows = list[tuple[int, list[float]]]  # examples, by their place in the corpus, each with its three losses


class Monitor:
    """Every rank makes the same calls, so that all of them stop together."""

    def __init__(self, run: Run, loader: Loader, engine: Engine, done: int) -> None:
        self.run, self.loader, self.engine, self.stop = run, loader, engine, checkpoint.StopSignal()
        self.bar = tqdm(
            desc="training", initial=done, total=loader.steps, disable=engine.rank > 0, mininterval=1, smoothing=0.02
        )

    def means(self, rows: Rows, prefix: str = "") -> dict[str, float]:
        """Each loss's mean over the examples of all ranks."""
        rows = [row for part in from_all(rows) for row in part]
        if bad := [i for i, losses in rows if not math.isfinite(sum(losses))]:
            raise UserError(f"the loss is not finite, and this step is not saved: {self.loader.corpus.describe(bad)}")
        return {prefix + name: statistics.fmean(losses[k] for _, losses in rows) for k, name in enumerate(LOSSES)}

    def check_gradient(self, step: int, norm: float) -> None:
        if not math.isfinite(norm):
            examples = self.loader.corpus.describe(self.loader.chosen(step - 1))
            raise UserError(f"the gradient is not finite, and this step is not saved: {examples}")

    def reports(self, step: int) -> bool:
        every = self.run.config.eval_every
        return step == self.loader.steps or bool(every and step % every == 0)

    def log(self, step: int, record: dict[str, float]) -> None:
        if self.engine.rank == 0:
            self.run.log({"step": step, **record}, draw=self.reports(step))
        self.bar.set_postfix({name: record[name] for name in LOSSES}, refresh=False)
        self.bar.update()

    def save_if_due(self, step: int) -> None:
        """Every --save-every steps, and when told to stop."""
        folder, every = self.run.folder, self.run.config.save_every
        stopping = any(from_all(self.stop.received or self.engine.stop_requested()))
        if stopping or (every and step % every == 0):
            checkpoint.save(folder, step, self.engine)
        if stopping:
            sys.exit(f"stopped and saved at step {step}; go on with --resume --out {folder}")
