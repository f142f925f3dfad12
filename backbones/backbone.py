"""A Hugging Face model: finding and loading it, taking it apart into what model.py calls, LoRA, and saving it."""

import copy
import hashlib
import json
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import AutoModelForImageTextToText, GenerationConfig, PreTrainedModel, logging
from transformers.core_model_loading import revert_weight_conversion

from backbones.decoder import Decoder, Past
from backbones.families import family_of, load_config
from backbones.tower import Tower
from common import hub
from common.console import UserError, blaming
from common.files import ROOT, remembered_digest, write_json

ADAPTER, ADAPTER_CONFIG = "adapter_model.safetensors", "adapter_config.json"
ADDED = "added.safetensors"  # beside an adapter, the weights that an edit of the code adds
OUR_CLASS = {"AutoModelForImageTextToText": "modeling_regular.ReGuLaRForConditionalGeneration"}


KEPT = "kept"  # inside a run's folder: the models of --keep-every


STARTER = ROOT / "starter"  # the small trained model that comes with the code


# Stock code would load a run and then answer without its latent steps. So a run's files hold one of these sentences in
# place of a name that stock code must look up: the activation function, or the type of adapter. Stock code stops there
# and quotes the sentence, and our own code puts the name back.
NEEDS_OUR_CLASS = (
    "This model needs its own generate: load it with AutoModelForImageTextToText and trust_remote_code=True"
)
NEEDS_OUR_CODE = "This model was trained with edits to the ReGuLaR code, and only that code can run it"
NEEDS_MERGING = (
    "This adapter needs the ReGuLaR code. For transformers, merge it: python prepare.py export RUN --out NEW"
)


def load_stock(name: str, dtype: torch.dtype) -> PreTrainedModel:
    """The pretrained model, by its folder or its name on the hub. The paper's is Qwen/Qwen2.5-VL-7B-Instruct."""
    with blaming(f"{name}: its weights are damaged or absent"), ExitStack() as afterwards:
        # Its own report would call the weights that an edit adds unexpected. What matters in it is checked below.
        afterwards.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity_error()
        stock, report = AutoModelForImageTextToText.from_pretrained(
            name,
            config=load_config(name),
            dtype=dtype,
            trust_remote_code=False,
            attn_implementation="sdpa",  # it takes Decoder's boolean masks; eager attention would add them to scores
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # to name them below
        )
    if report["missing_keys"]:  # transformers would go on with random ones
        raise UserError(f"{name}: weights are missing, such as {min(report['missing_keys'])}")
    if report["mismatched_keys"]:
        key, stored, wanted = min(report["mismatched_keys"])
        raise UserError(f"{name}: weights have the wrong shape, such as {key}: {list(stored)} for {list(wanted)}")
    return stock


class Backbone:
    """The pieces share the stock model's weights, so saving `stock` saves what they learned."""

    def __init__(self, stock: Any, checkpointing: bool = False, visual_layer: int = 0) -> None:
        self.stock, self.family = stock, family_of(stock.config.model_type)
        self.pretrained: dict[str, nn.Parameter] = dict(stock.named_parameters())
        self.adapter: Any = None  # with LoRA, peft's wrapper around `stock`
        text_model, encoder, projector = self.family.take_apart(stock)
        self.width: int = text_model.config.hidden_size
        # cuDNN's attention, torch's first choice on an H100, can give NaN gradients at some lengths (pytorch 196678).
        torch.backends.cuda.enable_cudnn_sdp(False)
        self.tower = Tower(self.family, encoder, projector, self.width)
        self.embed, self.lm_head = text_model.embed_tokens, stock.lm_head
        self.decoder = Decoder(text_model, self.family, checkpointing, visual_layer)
        stop = stock.generation_config.eos_token_id
        self.stop_tokens = set(stop) if isinstance(stop, list) else {stop}

    def embed_words(self, prompt: Tensor, reply: Tensor) -> tuple[Tensor, ...]:
        """The embeddings of both. They share a call, so that ZeRO-3 gathers the table once."""
        words = self.embed(torch.cat([prompt, reply], dim=1))
        if torch.is_grad_enabled():
            words.requires_grad_()  # ZeRO-3 collects the loop's gradients when they reach its input, even a frozen one
        return words.split([prompt.shape[1], reply.shape[1]], dim=1)

    def decode_greedily(self, states: Tensor, past: Past, end_of_turn: int, max_new_tokens: int) -> list[list[int]]:
        """Each row's answer, going on from the last of its states, without the token that ends it."""
        answers: list[list[int]] = [[] for _ in states]
        unfinished, stop_tokens = set(range(len(answers))), {end_of_turn, *self.stop_tokens}
        for length in range(1, max_new_tokens + 1):
            token = self.lm_head(states[:, -1]).argmax(-1)
            chosen = token.tolist()
            unfinished = {row for row in unfinished if chosen[row] not in stop_tokens}
            for row in unfinished:
                answers[row].append(chosen[row])
            if not unfinished or length == max_new_tokens:
                break
            states = self.decoder(self.embed(token[:, None]), past)
        return answers

    def add_lora(self, rank: int) -> None:
        """Freeze the model, and give every linear map in the decoder a trainable update of this rank."""
        from peft import LoraConfig, get_peft_model

        config = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=self.family.lora_targets)
        self.adapter = get_peft_model(self.stock, config, autocast_adapter_dtype=False)

    def load_lora(self, folder: Path) -> None:
        from peft import LoraConfig, PeftModel

        with blaming(f"{folder}: its adapter is damaged, or does not fit its base"):
            config = LoraConfig.from_peft_type(
                **json.loads((folder / ADAPTER_CONFIG).read_bytes()) | {"peft_type": "LORA"}
            )
            options = {"is_trainable": True, "autocast_adapter_dtype": False, "strict_adapter_check": "error"}
            self.adapter = PeftModel.from_pretrained(self.stock, folder, config=config, **options)

    def merge_lora(self) -> None:
        """Add any adapter's updates into the stock weights."""
        if self.adapter:
            self.stock, self.adapter = self.adapter.merge_and_unload(), None

    def saved_parameters(self) -> dict[str, nn.Parameter]:
        """What `save` needs, by name: the adapter's parameters, or else all the pretrained ones."""
        if self.adapter:
            return {name: p for name, p in self.adapter.named_parameters() if ".lora_" in name}
        return self.pretrained

    def save_adapter(
        self, folder: Path, weights: dict[str, Tensor], added: dict[str, Tensor], settings: dict[str, Any], guard: str
    ) -> None:
        """The settings that the weights need go into their file."""
        from peft import get_peft_model_state_dict

        config = self.adapter.active_peft_config.to_dict() | {"inference_mode": True, "peft_type": guard or "LORA"}
        config["base_model_name_or_path"] = settings["base"]  # peft would name this machine's cache of the hub
        write_json(folder / ADAPTER_CONFIG, config)
        weights = get_peft_model_state_dict(self.adapter, weights, save_embedding_layers=False)
        save_weights(weights, folder / ADAPTER, regular=json.dumps(settings))
        if added:
            save_weights(added, folder / ADDED)

    def save(
        self, folder: Path, weights: dict[str, Tensor], settings: dict[str, Any], end_of_turn: int, guard: str = ""
    ) -> None:
        """A whole model. The settings that its weights need go into config.json."""
        # save_pretrained would import DeepSpeed, so its work is done here. The weights get the key names of the
        # original files, which a model loaded in shards has forgotten and a new, empty one knows.
        with torch.device("meta"):
            empty = AutoModelForImageTextToText.from_config(copy.deepcopy(self.stock.config))
        config = empty.config
        config.architectures = [type(empty).__name__]
        if settings:
            config.regular = settings
        if guard:
            config.regular = settings | {"hidden_act": config.text_config.hidden_act}
            config.text_config.hidden_act = guard
        if guard == NEEDS_OUR_CLASS:
            config.auto_map = OUR_CLASS
        config.save_pretrained(folder)
        # Greedy, as infer.py is. Qwen's own file asks for sampling and a repetition penalty.
        stop_tokens = [end_of_turn, *sorted(self.stop_tokens - {end_of_turn, None})]
        GenerationConfig(eos_token_id=stop_tokens, pad_token_id=end_of_turn).save_pretrained(folder)
        save_weights(revert_weight_conversion(empty, weights), folder / "model.safetensors")


def saved_settings(folder: Path) -> dict[str, Any] | None:
    """What `Backbone.save` was given, if it wrote this folder."""
    with blaming(f"{folder}: its config.json or its adapter is damaged"):
        if (folder / ADAPTER).exists():
            with safe_open(folder / ADAPTER, "pt") as file:
                return json.loads((file.metadata() or {}).get("regular", "null"))
        config = folder / "config.json"
        return json.loads(config.read_bytes()).get("regular") if config.exists() else None


# A model's files: fetching them from the hub, and knowing them by their contents.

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

    def candidates() -> Iterator[Path]:
        if Path(name).is_dir():
            yield Path(name)
        elif "revision" in identity and not Path(name).is_absolute():
            # Any revision will do whose contents are the same, and with one in the cache the hub is not asked at all.
            yield from sorted(hub.local_copies(name), key=lambda folder: folder.name != identity["revision"])
            yield local_folder(name, identity["revision"])
        yield from nearby

    return next((folder for folder in candidates() if holds(folder, identity)), None)


def save_weights(weights: dict[str, Tensor], path: Path, **metadata: str) -> None:
    """With the permissions of any other new file; safetensors would leave it to its owner alone."""
    path.unlink(missing_ok=True)
    path.touch()
    mode = path.stat().st_mode
    save_file(weights, path, {"format": "pt", **metadata})
    path.chmod(mode)
