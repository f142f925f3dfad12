"""Files: telling when one has changed, and writing one so that a crash or a full disk never leaves a part."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

ROOT = Path(__file__).parents[1]
LARGE_FILE = 50_000_000  # bytes


def without_folder(name: str) -> str:
    """For what is shared: a path on this machine loses its folders, and a name on the hub stays whole."""
    return Path(name).name if Path(name).is_absolute() else name


def stamp(path: str | Path) -> str:
    """Changes when the file does, and costs no reading."""
    try:
        status = os.stat(path)
    except FileNotFoundError:
        return "missing"
    return f"{status.st_size}:{status.st_mtime_ns}"


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


def remembered_digest(path: Path) -> str:
    """A large file's digest is kept until the file is written to or replaced: a 7B's weights take a minute to read."""
    status = path.stat()
    if status.st_size < LARGE_FILE:
        return digest(path)
    kept = cache_folder() / f"digest-{status.st_dev}-{status.st_ino}-{status.st_size}-{status.st_ctime_ns}.json"
    if not kept.exists():
        write_json(kept, digest(path))
    return json.loads(kept.read_bytes())


def code_digest(*patterns: str) -> str:
    """Changes when one of these files of ours is edited, so that what they once computed is not taken for current."""
    paths = sorted(path for pattern in patterns for path in ROOT.glob(pattern))
    return hashlib.sha256("".join(map(digest, paths)).encode()).hexdigest()[:32]


def cache_folder() -> Path:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "regular"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    if os.name == "nt" and path.is_dir():  # Windows cannot open a folder, and flushes only a file that it may write
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def partial_path(path: Path) -> Path:
    """Where a file is written before it takes its name. No two writers get the same."""
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")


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
    partial = partial_path(path)
    partial.mkdir(parents=True)
    try:
        yield partial
        partial.rename(path)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def drop_torn_line(path: Path) -> None:
    """Make a file of lines fit to append to: a kill may have cut its last one short."""
    path.touch()
    os.truncate(path, path.read_bytes().rfind(b"\n") + 1)


def write_json(path: Path, value: Any) -> None:
    with replacing(path) as file:
        file.write(json.dumps(value, indent=2) + "\n")
