"""Which photos an earlier run was trained on, so that a run that goes on from it holds none of them out."""

from backbones.folders import local_folder
from common.corpus import Corpus
from common.errors import UserError
from common.photos import Seen
from common.split import held_out_examples, photos_of
from config import TOY
from runs import Run, finished_run
from training.folder import TOY_INPUTS

UNKNOWN = Seen(complete=False)


def trained_photos(run: Run) -> Seen:
    if run.photos_file.exists():
        return Seen.read(run.photos_file)
    if run.format > 1:
        return UNKNOWN
    # Format 1 kept no record, but it can be worked out for as long as the run's inputs are where they were.
    try:
        corpus = Corpus(run.folder / TOY_INPUTS / "examples.jsonl" if run.config.data == TOY else run.config.data, 1)
        earlier = None if run.config.model == TOY else finished_run(local_folder(run.config.model, weights=False))
    except UserError:
        return UNKNOWN
    if corpus.digests != run.data or (earlier and earlier.folder.samefile(run.folder)):
        return UNKNOWN
    trained = set(range(len(corpus))) - set(held_out_examples(corpus, run.config.held_out, Seen()))
    return photos_of(corpus, trained).union(trained_photos(earlier) if earlier else Seen())
