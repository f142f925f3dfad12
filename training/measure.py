"""An optimiser step's mean losses, gradient norm and speed. At one that is not finite, all ranks stop unsaved."""

import math
import statistics
import time
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from common import ranks
from common.corpus import Corpus
from common.errors import UserError
from training.loader import Loader, MicroBatch


class MeanLosses:
    def __init__(self, corpus: Corpus) -> None:
        self.corpus = corpus
        self.rows: list[tuple[int, dict[str, float]]] = []  # an example's place in the corpus, and its losses

    def add(self, micro: MicroBatch, losses: Mapping[str, Tensor]) -> None:
        if micro.weight:
            values = {name: loss.tolist() for name, loss in losses.items()}
            self.rows += [(i, {name: values[name][b] for name in values}) for b, i in enumerate(micro.examples)]

    def over_all_ranks(self) -> dict[str, float]:
        rows = [row for part in ranks.gather(self.rows) for row in part]
        if bad := [i for i, losses in rows if not math.isfinite(sum(losses.values()))]:
            raise UserError(f"the loss is not finite, and this step is not saved: {self.corpus.describe(bad)}")
        names = rows[0][1] if rows else ()
        return {name: statistics.fmean(losses[name] for _, losses in rows) for name in names}


def gradient_norm(engine: Any, loader: Loader, step: int) -> float:
    """Before clipping."""
    norm = float(engine.get_global_grad_norm()) if engine.was_step_applied() else math.nan
    if not math.isfinite(norm):
        examples = loader.corpus.describe(loader.examples_of(step))
        raise UserError(f"the gradient is not finite, and this step is not saved: {examples}")
    return norm


class Speed:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.restart()

    def restart(self) -> None:
        self.start, self.cpu_start = time.perf_counter(), time.process_time()

    def measure(self, micro_batches: Sequence[MicroBatch]) -> dict[str, float]:
        """The prompts' and answers' tokens on all ranks since the restart, and the most that any GPU has yet held."""
        batches = [micro.batch for micro in micro_batches if micro.weight]
        tokens = sum(int(batch.is_prompt.sum() + batch.is_answer.sum()) for batch in batches)
        peak = torch.cuda.max_memory_allocated(self.device) if self.device.type == "cuda" else 0
        counts, peaks = zip(*ranks.gather((tokens, peak)), strict=True)
        figures = {"tokens_per_second": round(sum(counts) / (time.perf_counter() - self.start), 1)}
        figures["cpu_seconds"] = round(time.process_time() - self.cpu_start, 4)  # of this process alone
        return figures | ({"peak_gb": round(max(peaks) / 1e9, 2)} if peak else {})
