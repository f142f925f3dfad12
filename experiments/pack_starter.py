"""A finished LoRA run, made small enough to ship: in bfloat16, with no processor, log, photo or path of this machine.

    python -m experiments.pack_starter out/starter --scale 0.6 --out packed

Training on short answers makes a model forget what its base knew. A scale below 1 moves it back towards its base, as
WiSE-FT does (arXiv:2109.01903).
"""

import argparse
import shutil
from dataclasses import replace
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor

from backbones.weights import save_weights
from common.console import UserError, run_command
from common.files import new_folder, without_folder
from corpus.images import stack
from corpus.photos import Seen
from runs import SavedModel
from saving.model_files import ADAPTER


def scaled(weights: dict[str, Tensor], scale: float) -> dict[str, Tensor]:
    """LoRA's update is BA, so we scale each B. A changed lora_alpha would not last: a run rebuilds it from the rank."""
    return {name: scale * weight.float() if "lora_B" in name else weight for name, weight in weights.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", help="a finished run's folder")
    parser.add_argument("--scale", type=float, default=1, help="multiplies LoRA's update (default: %(default)s)")
    parser.add_argument("--out", type=Path, required=True, help="a new folder")
    args = parser.parse_args()
    run = SavedModel(args.run).run
    if not (run and run.config.lora and run.regformer_file.exists() and "revision" in run.identities.get("base", {})):
        raise UserError(f"{args.run}: not a run with LoRA and ReGFormer, on a base that was named on the hub")
    if args.out.exists():
        raise UserError(f"{args.out}: exists already; give a new folder as --out")

    with new_folder(args.out) as folder:
        for path in (run.folder / ADAPTER, run.regformer_file):
            halved = {name: weight.bfloat16() for name, weight in scaled(load_file(path), args.scale).items()}
            with safe_open(path, "pt") as file:
                save_weights(halved, folder / path.name, **file.metadata())
        shutil.copyfile(run.folder / "adapter_config.json", folder / "adapter_config.json")
        with (folder / run.photos_file.name).open("wb") as photos:  # their ids and digests, but no thumbnails
            Seen.read(run.photos_file)._replace(thumbnails=stack([]), has_thumbnails=False).write(photos)
        config = replace(run.config, model=without_folder(run.config.model), data=without_folder(run.config.data))
        replace(run, folder=folder, config=config).write()
    print(f"{args.out}: {sum(path.stat().st_size for path in args.out.iterdir()) / 1e6:.2f} MB")


if __name__ == "__main__":
    run_command(main)
