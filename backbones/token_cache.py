"""The frozen tower's tokens on disk, so that a photo is encoded once by all commands together."""

import hashlib
import os
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import torch
import transformers
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from common.console import UserError
from common.files import cache_folder, code_digest, replacing
from corpus.images import Grid

LIMIT, DEFAULT_GB = "REGULAR_CACHE_GB", 10  # the environment variable that sets the most that the folder holds
CPU = torch.backends.cpu.get_cpu_capability()
ENCODING_CODE = ("corpus/images.py", *(f"backbones/{name}.py" for name in ("backbone", "famil*", "qwen", "tower")))


def limit_in_bytes() -> float:
    with suppress(ValueError):
        if (gigabytes := float(os.environ.get(LIMIT) or DEFAULT_GB)) >= 0:
            return gigabytes * 1e9
    raise UserError(f"{LIMIT} is {os.environ[LIMIT]!r}; it must be a number of gigabytes, or 0 to keep nothing")


class TokenCache:
    """A file is named by a digest of all that decides its contents, and takes that name only once it is complete.

    So any number of commands may share the folder, and it may be deleted at any time: what is missing is encoded again.
    """

    def __init__(self, weights: Iterable[Tensor], settings: str) -> None:
        """For a tower with these weights. The settings are those of the tower and of the preprocessing."""
        digest = hashlib.sha256(f"{settings} {code_digest(*ENCODING_CODE)}".encode())
        for weight in weights:
            digest.update(weight.detach().cpu().flatten().view(torch.uint8).numpy().data)
        # Each kind of processor rounds in its own way, and machines may share a home folder.
        chip = torch.cuda.get_device_name(weight.device) if weight.is_cuda else f"{weight.device.type} {CPU}"
        digest.update(f"{weight.dtype} {chip} {torch.__version__} {transformers.__version__}".encode())
        self.tower, self.folder, self.limit = digest.hexdigest()[:24], cache_folder() / "tokens", limit_in_bytes()
        self.room = 0.0  # the bytes that may still be written before the folder is measured again
        self.began, self.is_full = time.time_ns(), False

    def path_of(self, digest: str, grid: Grid) -> Path:
        return self.folder / f"{self.tower}-{digest}-{grid[0]}x{grid[1]}.safetensors"

    def read(self, digest: str, grid: Grid) -> Tensor | None:
        with suppress(OSError, SafetensorError, KeyError):
            tokens = load((path := self.path_of(digest, grid)).read_bytes())["tokens"]
            mark_as_used(path)
            return tokens
        return None

    def write(self, digest: str, grid: Grid, tokens: Tensor) -> None:
        """A full disk costs only time."""
        if self.is_full or tokens.nbytes > self.limit / 10:
            return
        contents, path = save({"tokens": tokens.cpu().contiguous()}), self.path_of(digest, grid)
        with suppress(OSError):
            self.folder.mkdir(parents=True, exist_ok=True)
            if len(contents) > self.room:
                self.make_room()
            if len(contents) <= self.room:
                self.room -= len(contents)
                with replacing(path, binary=True) as file:
                    file.write(contents)
                mark_as_used(path)

    def make_room(self) -> None:
        """Remove the files that were used longest ago, until two commands may each add a tenth of the limit.

        Those used since this command began stay. Otherwise a command with more images than fit would push out its own
        first ones, and find none when it is run again.
        """
        files = []
        for path in self.folder.iterdir():
            with suppress(FileNotFoundError):  # another command has just removed it
                files.append((path.stat().st_mtime_ns, path.stat().st_size, path))
        size = sum(size for _, size, _ in files)
        for used, freed, path in sorted(files):
            if size > 0.8 * self.limit and used < self.began:
                path.unlink(missing_ok=True)
                size -= freed
        self.is_full = size > 0.8 * self.limit
        self.room = 0 if self.is_full else self.limit / 10


def mark_as_used(path: Path) -> None:
    with suppress(OSError):  # a cache that is only for reading is still of use
        os.utime(path, ns=(time.time_ns(),) * 2)
