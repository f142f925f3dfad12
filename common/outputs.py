"""Writing where the user points. A command replaces only what it wrote itself, and only if that is still as written.

A picture carries a mark of this inside it. A text file has one beside it, in the hidden file .NAME.written.
"""

import glob
import hashlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TextIO

from filelock import FileLock, Timeout
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from common.errors import UserError
from common.files import digest, partial_path, replacing, sync


def refusal(path: Path) -> UserError:
    return UserError(
        f"{path}: this command did not write it, or it has changed since, so it will not replace it; "
        "give another name, or remove the file"
    )


def picture_mark(image: Image.Image, kind: str) -> str:
    return f"{kind} {hashlib.sha256(image.tobytes()).hexdigest()[:32]}"


def check_picture(path: Path, kind: str) -> None:
    if path.suffix.lower() != ".png":
        raise UserError(f"{path}: a picture's name must end in .png")
    if path.exists():
        try:
            with Image.open(path) as image:
                is_ours = "ReGuLaR" in image.info and image.info["ReGuLaR"] == picture_mark(image, kind)
        except (OSError, Image.DecompressionBombError):
            is_ours = False
        if not is_ours:
            raise refusal(path)


def save_picture(image: Image.Image, path: Path, kind: str) -> None:
    check_picture(path, kind)
    path.parent.mkdir(parents=True, exist_ok=True)
    info = PngInfo()
    info.add_text("ReGuLaR", picture_mark(image, kind))
    with replacing(path.resolve(), binary=True) as file:
        image.save(file, "PNG", pnginfo=info)


def receipt(path: Path) -> Path:
    return path.with_name(f".{path.name}.written")


def check_text(path: Path, command: str) -> list[str]:
    """The file's mark, as a list that is empty if there is no such file."""
    if not path.exists():
        return []
    mark = f"{command} {digest(path)}"
    if not receipt(path).exists() or mark not in receipt(path).read_text().splitlines():
        raise refusal(path)
    return [mark]


@contextmanager
def writing(paths: Sequence[Path], command: str) -> Iterator[list[TextIO]]:
    """Text files that belong together. They take their names once all are complete, so old and new never mix."""
    paths = [path.resolve() for path in paths]
    partials = [partial_path(path) for path in paths]
    with ExitStack() as stack:
        for path, partial in zip(paths, partials, strict=True):
            try:
                stack.enter_context(FileLock(path.with_name(f".{path.name}.lock"), blocking=False))
            except Timeout:
                raise UserError(f"{path}: another command is writing it") from None
            check_text(path, command)
            for left_by_a_kill in path.parent.glob(f".{glob.escape(path.name)}.*.partial"):
                left_by_a_kill.unlink()
            stack.callback(partial.unlink, missing_ok=True)
        with ExitStack() as files:
            yield [files.enter_context(partial.open("w", encoding="utf-8")) for partial in partials]

        for path, partial in zip(paths, partials, strict=True):
            sync(partial)
            marks = [*check_text(path, command), f"{command} {digest(partial)}"]  # both, in case of a crash below
            with replacing(receipt(path)) as file:
                print(*marks, sep="\n", file=file)
        for path in paths[1:]:
            path.unlink(missing_ok=True)
        for path, partial in zip(paths, partials, strict=True):
            partial.replace(path)
