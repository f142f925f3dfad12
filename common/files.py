"""Files: telling when one has changed, and writing one so that nothing is lost, even in a crash or on a full disk."""

import ast
import glob
import hashlib
import itertools
import json
import os
import shutil
import sys
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import cache
from pathlib import Path
from typing import IO, Any

from filelock import SoftFileLease, Timeout
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from common.console import UserError

ROOT = Path(__file__).parents[1]
LARGE_FILE = 50_000_000  # bytes
PARTIALS = ".*.????????.partial"  # the pattern of partial_path's names


def without_folder(name: str) -> str:
    """For what is shared: a path on this machine loses its folders, and a name on the hub stays whole."""
    return Path(name).name if Path(name).is_absolute() else name


def stamp(path: str | Path) -> str:
    """Changes when the file is written to or replaced, even by a copy that keeps its date. It costs no reading."""
    try:
        status = os.stat(path)
    except FileNotFoundError:
        return "missing"
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


def remembered_digest(path: Path) -> str:
    """A large file's digest is kept until the file is written to or replaced: a 7B's weights take a minute to read."""
    status = path.stat()
    if status.st_size < LARGE_FILE:
        return digest(path)
    kept = cache_folder() / f"digest-{status.st_dev}-{status.st_ino}-{status.st_size}-{status.st_ctime_ns}.json"
    with suppress(OSError, ValueError):
        if isinstance(found := json.loads(kept.read_bytes()), str):
            return found
    found = digest(path)
    with suppress(OSError):
        kept.parent.mkdir(parents=True, exist_ok=True)
        write_json(kept, found)
    return found


@cache
def code_digest(*patterns: str) -> str:
    """Changes when the code in one of these files of ours does, but not with a comment, a docstring or the layout.

    A process reads the files once, since it goes on running the code that it imported.
    """
    paths = sorted(path for pattern in patterns for path in ROOT.glob(pattern))
    trees = [ast.parse(path.read_bytes()) for path in paths]
    for node in (node for tree in trees for node in ast.walk(tree)):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node) is not None:
            del node.body[0]
    return hashlib.sha256("".join(map(ast.dump, trees)).encode()).hexdigest()[:32]


def cache_folder() -> Path:
    """A cache only saves time. Whoever uses this folder must do without it if it cannot be read or written."""
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "regular"


def sync(path: Path) -> None:
    """Wait until a file is on the disk, or a folder's list of names if the file system can do that."""
    with suppress(OSError) if path.is_dir() else nullcontext():
        descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)  # Windows must be able to write it
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def partial_path(path: Path) -> Path:
    """Where a file is written before it takes its name. No two writers get the same."""
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")


def numbered(path: Path, suffix: str = "") -> Iterator[Path]:
    """Names to try until one is free: out/small, out/small-2, and so on. The number goes before the suffix."""
    yield path
    for number in itertools.count(2):
        yield path.with_name(f"{path.name.removesuffix(suffix)}-{number}{suffix}")


def remove(folder: Path, patterns: Sequence[str]) -> None:
    for path in {path for pattern in patterns for path in folder.glob(pattern)}:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


def remove_partials(folder: Path, prefix: str = "") -> None:
    """What a kill left half written. The caller must be the only one that writes such files here."""
    remove(folder, [f"{glob.escape(prefix)}*partial"])


@contextmanager
def replacing(path: Path, binary: bool = False) -> Iterator[IO[Any]]:
    """A file that takes the place of `path` once it is complete."""
    partial = partial_path(path)
    try:
        with partial.open("wb") if binary else partial.open("w", encoding="utf-8") as file:
            yield file
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """A folder that takes this name once it is complete."""
    for left_by_a_kill in path.parent.glob(f".{glob.escape(path.name)}.????????.partial"):
        shutil.rmtree(left_by_a_kill, ignore_errors=True)
    partial = partial_path(path)
    partial.mkdir(parents=True)
    try:
        yield partial
        for written in [*partial.rglob("*"), partial]:
            sync(written)
        partial.rename(path)
        sync(path.parent)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def drop_torn_line(path: Path) -> None:
    """Make a file of lines fit to append to: a kill may have cut its last one short."""
    path.touch()
    os.truncate(path, path.read_bytes().rfind(b"\n") + 1)


def write_json(path: Path, value: Any) -> None:
    with replacing(path) as file:
        file.write(json.dumps(value, indent=2) + "\n")


# Locks. A cluster's disks often lack the kernel's own, so a lock is a file that its holder touches at every HEARTBEAT.
# It is free once its holder is known to have died, or has not touched it for a LEASE.

HEARTBEAT, LEASE = 0.5, 120  # seconds


def lock(path: Path, until: ExitStack, wait: bool = False) -> bool:
    """Hold this lock until the stack closes. If a live process has it, wait for our turn or else return False."""

    def lost(_: object) -> None:  # as after a long suspension. Even tidying up could now harm the next holder's files.
        print(f"error: {path}: this process has lost its lock, so it stops here", file=sys.stderr, flush=True)
        os._exit(1)

    path.parent.mkdir(parents=True, exist_ok=True)
    lease = SoftFileLease(path, lease_duration=LEASE, heartbeat_interval=HEARTBEAT, on_compromise=lost, blocking=False)
    for attempt in itertools.count():
        with suppress(Timeout):
            until.enter_context(lease)
            break
        with suppress(FileNotFoundError):  # it has just been released
            touched = last_touched(path)
            time.sleep(3 * HEARTBEAT)
            is_alive = last_touched(path) != touched
            if is_alive and not wait:
                return False
            # A holder writes its name into the file at once, so an empty one is left from a kill or an older release.
            if not is_alive and (time.time() - touched > LEASE or not path.read_bytes()):
                path.unlink()
            elif attempt == 0:
                print(f"{path}: waiting until its holder ends, or has been silent for {LEASE} s", file=sys.stderr)
    with suppress(OSError):
        sync(path)  # so that other nodes see our name
    return True


def last_touched(path: Path) -> float:
    with path.open("rb") as file:  # opening it makes NFS ask the server instead of its cache
        return os.fstat(file.fileno()).st_mtime


# Writing where the user points. A command replaces only what it wrote itself, and only if that is still as written.
# A picture carries a mark of this inside it. A text file has one beside it, in the hidden file .NAME.written.


PROBES = "probes"  # the kind of picture that infer.py --probe and eval.py --sheet draw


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
def writing(paths: Sequence[Path], command: str) -> Iterator[list[IO[str]]]:
    """Text files that belong together. They take their names once all are complete, so old and new never mix."""
    paths = [path.resolve() for path in paths]
    with ExitStack() as stack:
        for path in paths:
            if not lock(path.with_name(f".{path.name}.lock"), stack):
                raise UserError(f"{path}: another command is writing it")
            check_text(path, command)
            remove_partials(path.parent, f".{path.name}.")
        # The last one to be opened is the first to take its name.
        files = {path: stack.enter_context(replacing(path)) for path in reversed(paths)}
        yield [files[path] for path in paths]

        for path, file in files.items():
            file.flush()
            sync(Path(file.name))
            marks = [*check_text(path, command), f"{command} {digest(Path(file.name))}"]  # both, in case of a crash
            with replacing(receipt(path)) as written:
                print(*marks, sep="\n", file=written)
        for path in paths[1:]:
            path.unlink(missing_ok=True)
