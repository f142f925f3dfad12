"""Whether a run was trained on a benchmark's photos."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from common.console import UserError, progress
from corpus.images import inspect_images, stack
from corpus.photos import UNKNOWN, Seen, look_alikes, signatures
from evaluation.answerer import Question
from saving.run import Run


def training_photos(run: Run) -> Seen:
    return Seen.read(run.photos_file) if run.photos_file.exists() else UNKNOWN


class BenchmarkPhotos:
    """The images of some questions. Each is decoded once, and its questions then count as checked for every model."""

    def __init__(self, questions: Sequence[Question]) -> None:
        self.questions = questions
        self.thumbnails: dict[str, np.ndarray] = {}  # by the file's digest
        paths, files = list(dict.fromkeys(path for question in questions for path in question.images)), {}
        for path, result in zip(progress(paths, "checking images"), inspect_images(paths), strict=True):
            if isinstance(result, UserError):
                raise UserError(f"{next(q.where for q in questions if path in q.images)}: {result}")
            files[path], thumbnail = result
            self.thumbnails[files[path].digest] = thumbnail
        for question in questions:
            question.checked = [files[path] for path in question.images]

    def notes(self, seen: Seen) -> dict[str, Any]:
        """Benchmarks draw on their photos, so a look-alike counts even if its colours differ, as it does for `mix`."""
        digests = list(self.thumbnails)
        found = set(seen.names.intersection(digests))
        for _, alike in look_alikes(signatures(seen.thumbnails), signatures(stack(self.thumbnails.values()))):
            found.update(digests[i] for i in alike)
        keys = [q.key for q in self.questions if any(file.digest in found for file in q.checked or ())]
        complete = seen.complete and seen.has_thumbnails
        return {
            "trained_photos": {"found": len(found), "of": len(digests), "complete": complete},
            "trained_on": keys if keys or complete else None,
        }
