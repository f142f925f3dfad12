"""A model's files: fetching them from the hub, knowing them by their contents, and writing weights."""

import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from backbones.families import load_config
from common import hub
from common.files import remembered_digest
from common.latest import KEPT, STARTER

# All but the backbone's weights
SMALL_FILES = ["*.json", "*.jsonl", "*.txt", "*.jinja", "*.model", "*.npz", "adapter_model.*", "added.*", "regformer.*"]


def local_folder(name: str, revision: str | None = None, weights: bool = True) -> Path:
    """The folder that a name stands for. One from the hub is in its cache, and is read like any other from here on."""
    if Path(name).is_dir():
        return Path(name)
    if name == STARTER.name:
        return STARTER

    def fetch(*patterns: str) -> Path:
        unwanted = ["checkpoints/*", f"{KEPT}/*", "onnx/*"]
        failure = "not a folder, and not a model that the hub could supply"
        return hub.fetch(name, failure, revision=revision, allow_patterns=[*patterns], ignore_patterns=unwanted)

    folder = fetch(*SMALL_FILES)
    if (folder / "config.json").exists():
        load_config(str(folder))  # before gigabytes are fetched for a model that we would refuse
    if weights and not any(fetch("*.safetensors").glob("*.safetensors")):
        fetch("pytorch_model*.bin")
    return folder


def digest_of(paths: Iterable[Path]) -> str:
    return hashlib.sha256("".join(sorted(map(remembered_digest, paths))).encode()).hexdigest()[:32]


def config_digest(folder: Path) -> str:
    return digest_of(path for path in (folder / "config.json", folder / "adapter_config.json") if path.is_file())


def weights_digest(folder: Path) -> str:
    files = [path for path in folder.glob("*.safetensors") if path.name != "regformer.safetensors"]
    return digest_of(files or folder.glob("pytorch_model*.bin"))


def identify(name: str) -> dict[str, str]:
    """What tells this model from any other, wherever it is kept."""
    folder = local_folder(name)
    revision = {} if Path(name).is_dir() else {"revision": folder.name}
    return {"config": config_digest(folder), "weights": weights_digest(folder)} | revision


def holds(folder: Path, identity: dict[str, str]) -> bool:
    try:
        return config_digest(folder) == identity["config"] and weights_digest(folder) == identity["weights"]
    except PermissionError:
        return False


def find(name: str, identity: dict[str, str], nearby: Iterable[Path]) -> Path | None:
    """The model that was at `name`: there, or else in one of the nearby folders."""

    def places() -> Iterator[Path]:
        if Path(name).is_dir():
            yield Path(name)
        elif "revision" in identity and not Path(name).is_absolute():
            # Any revision will do whose contents are the same, and with one in the cache the hub is not asked at all.
            yield from sorted(hub.cached_revisions(name), key=lambda folder: folder.name != identity["revision"])
            yield local_folder(name, identity["revision"])
        yield from nearby

    return next((place for place in places() if holds(place, identity)), None)


def save_weights(weights: dict[str, Tensor], path: Path, **metadata: str) -> None:
    """With the permissions of any other new file; safetensors would leave it to its owner alone."""
    path.unlink(missing_ok=True)
    path.touch()
    mode = path.stat().st_mode
    save_file(weights, path, {"format": "pt", **metadata})
    path.chmod(mode)
