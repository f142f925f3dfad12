"""A Hugging Face model, taken apart into the pieces that model.py calls; its LoRA adapter; and saving either."""

import copy
import json
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers import AutoModelForImageTextToText, GenerationConfig
from transformers.core_model_loading import revert_weight_conversion

from backbones.decoder import Decoder, Past
from backbones.families import family_of
from backbones.prompt import Prompter
from backbones.tower import Tower
from backbones.weights import save_weights
from common.console import blaming
from common.files import write_json
from common.machine import gathered

ADAPTER, ADAPTER_CONFIG = "adapter_model.safetensors", "adapter_config.json"
ADDED = "added.safetensors"  # beside an adapter, the weights that an edit of the code adds
OUR_CLASS = {"AutoModelForImageTextToText": "modeling_regular.ReGuLaRForConditionalGeneration"}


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


class Backbone:
    """The pieces share the stock model's weights, so saving `stock` saves what they learned."""

    def __init__(self, stock: Any, prompter: Prompter, checkpointing: bool = False, visual_layer: int = 0) -> None:
        self.stock, self.prompter, self.family = stock, prompter, family_of(stock.config.model_type)
        self.folder = Path(stock.name_or_path).absolute()  # that it was loaded from
        self.pretrained: dict[str, nn.Parameter] = dict(stock.named_parameters())
        self.adapter: Any = None  # with LoRA, peft's wrapper around `stock`
        fuse_norms(stock)
        text_model, encoder, projector = self.family.take_apart(stock)
        self.width: int = text_model.config.hidden_size
        # cuDNN's attention, torch's first choice on an H100, can give NaN gradients at some lengths (pytorch 196678).
        torch.backends.cuda.enable_cudnn_sdp(False)
        self.tower = Tower(self.family, encoder, projector, self.width)
        self.embed, self.lm_head = text_model.embed_tokens, stock.lm_head
        self.decoder = Decoder(text_model, self.family, checkpointing, visual_layer)
        stop = stock.generation_config.eos_token_id
        self.stop_tokens = set(stop) if isinstance(stop, list) else {stop}

    def cache_images(self, device: torch.device) -> None:
        """From here on, the tower keeps each image's tokens on disk, and the prompter looks there before it decodes."""
        with gathered(self.tower.to(device).parameters()):
            self.prompter.cache = self.tower.open_cache(self.prompter.preprocessing())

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

        with blaming(f"{folder}: peft could not load its adapter on its base"):
            config = LoraConfig.from_peft_type(
                **json.loads((folder / ADAPTER_CONFIG).read_bytes()) | {"peft_type": "LORA"}
            )
            options = {"is_trainable": True, "autocast_adapter_dtype": False, "strict_adapter_check": "error"}
            self.adapter = PeftModel.from_pretrained(self.stock, folder, config=config, torch_device="cpu", **options)

    @property
    def lora_rank(self) -> int:
        return self.adapter.active_peft_config.r if self.adapter else 0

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

    def save(self, folder: Path, weights: dict[str, Tensor], settings: dict[str, Any], guard: str = "") -> None:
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
        end_of_turn = self.prompter.end_of_turn
        stop_tokens = [end_of_turn, *sorted(self.stop_tokens - {end_of_turn, None})]
        GenerationConfig(eos_token_id=stop_tokens, pad_token_id=end_of_turn).save_pretrained(folder)
        save_weights(revert_weight_conversion(empty, weights), folder / "model.safetensors")


def fuse_norms(stock: nn.Module) -> None:
    """Put torch's RMS norm, which is one kernel, in place of each stock one, which is eight. It takes the same weight.

    Qwen3.5's have no `variance_epsilon`, and stay: they scale by 1 + weight, a sum that bfloat16 would round.
    """
    norm: Any
    for name, norm in list(stock.named_modules()):
        if type(norm).__name__.endswith("RMSNorm") and hasattr(norm, "variance_epsilon"):
            shape = getattr(norm.weight, "ds_shape", norm.weight.shape)  # a sharded weight's own shape is (0,)
            fused = nn.RMSNorm(shape, norm.variance_epsilon, device="meta")
            fused.weight = norm.weight
            stock.set_submodule(name, fused)


def saved_settings(folder: Path) -> dict[str, Any] | None:
    """What `Backbone.save` was given, if it wrote this folder."""
    with blaming(f"{folder}: its config.json or its adapter is damaged"):
        if (folder / ADAPTER).exists():
            with safe_open(folder / ADAPTER, "pt") as file:
                return json.loads((file.metadata() or {}).get("regular", "null"))
        config = folder / "config.json"
        return json.loads(config.read_bytes()).get("regular") if config.exists() else None
