"""Whether a run was trained on a benchmark's photos."""

from collections.abc import Sequence
from typing import Any

from corpus.images import stack
from corpus.photos import UNKNOWN, Seen, look_alikes, signatures
from evaluation.answerer import Question, check_images
from saving.run import Run


def training_photos(run: Run) -> Seen:
    return Seen.read(run.photos_file) if run.photos_file.exists() else UNKNOWN


class BenchmarkPhotos:
    """The images of some questions. Each is decoded once, and its questions then count as checked for every model."""

    def __init__(self, questions: Sequence[Question]) -> None:
        self.questions = questions
        inspected = check_images(questions)
        self.thumbnails = {file.digest: thumbnail for file, thumbnail in inspected.values()}
        for question in questions:
            question.checked = [inspected[path][0] for path in question.images]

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
