"""ReGuLaR's inference (§3.1) in plain transformers, which loads this class under trust_remote_code=True.

    prompt, <latent>,  z_1 ... z_T,  </latent>, answer

`generate` reads the prompt, takes the latent steps, and leaves the rest to the stock `generate`. That sees only the
prompt's tokens and the answer's, so sampling, streaming and its limits on length work as usual.

A finished run gets a copy of this file, with the source of Feedback and the name of its own backbone written in.

Shapes: B prompts, L their length with padding, d the model's width.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache
from transformers import Qwen2_5_VLForConditionalGeneration as Stock
from transformers.conversion_mapping import get_checkpoint_conversion_mapping, register_checkpoint_conversion_mapping

from model import Feedback

IMAGE_INPUTS = ("pixel_values", "pixel_attention_mask", "image_grid_thw")
# Each of these needs a cache or a pass of its own over the prompt, which would not hold the latent steps.
REFUSED = (
    *("cache", "past_key_values", "cache_implementation", "prefill_chunk_size", "token_healing", "custom_generate"),
    *("assistant_model", "assistant_early_exit", "prompt_lookup_num_tokens", "guidance_scale"),
    *("inputs_embeds", "position_ids", "pixel_values_videos", "image_hidden_states", "mm_encoder_outputs"),
)


class ReGuLaRForConditionalGeneration(Stock):
    def __init__(self, config: Any) -> None:
        # The configuration names no real activation function, so that the stock class stops where it would skip steps.
        guard, config.text_config.hidden_act = config.text_config.hidden_act, config.regular["hidden_act"]
        super().__init__(config)
        config.text_config.hidden_act = guard
        takes_steps = config.regular["settings"]["mode"] == "regular"  # the text baseline needs only its marker
        self.loop: Any = nn.ModuleDict({"feedback": Feedback(config.text_config.hidden_size)} if takes_steps else {})

    @classmethod
    def from_pretrained(cls, *args: Any, output_loading_info: bool = False, **options: Any) -> Any:
        # A class of our own would lose the stock class's renaming of the keys in Qwen2.5-VL's files.
        renaming = get_checkpoint_conversion_mapping(Stock.__name__)
        renaming = renaming or get_checkpoint_conversion_mapping(Stock.config_class.model_type)
        register_checkpoint_conversion_mapping(cls.__name__, renaming or [], overwrite=True)
        options.setdefault("use_kernels", False)  # on CUDA, the default fetches code from the hub
        model, report = super().from_pretrained(*args, output_loading_info=True, **options)
        if report["missing_keys"]:  # transformers would go on with random ones
            raise ValueError(f"weights are missing, such as {min(report['missing_keys'])}")
        if "feedback" in model.loop:  # it was built empty, so build it again for what its __init__ computes
            trained, model.loop["feedback"] = model.loop["feedback"], Feedback(model.config.text_config.hidden_size)
            model.loop["feedback"].load_state_dict(trained.state_dict())
            model.loop.to(model.device, model.dtype).eval()
        return (model, report) if output_loading_info else model

    @torch.no_grad()
    def generate(self, inputs: Tensor | None = None, *, latent_steps: int | None = None, **options: Any) -> Any:
        def setting(name: str) -> Any:
            configs = options.get("generation_config"), self.generation_config
            values = [options.get(name), *(getattr(config, name, None) for config in configs)]
            return next((value for value in values if value is not None), None)

        for name in REFUSED:
            if setting(name) is not None and setting(name) is not False:
                raise ValueError(f"`{name}` cannot be used with this model, since it would skip the latent steps")
        prompt = options.pop("input_ids") if inputs is None else inputs  # (B, L)
        mask = options.pop("attention_mask", torch.ones_like(prompt))
        images = {name: options.pop(name) for name in IMAGE_INPUTS if name in options}
        options.pop("mm_token_type_ids", None)  # it would be as long as the prompt alone
        T = self.config.regular["settings"]["latent_steps"] if latent_steps is None else latent_steps
        state = self.take_steps(prompt, mask, images, T)

        copies = max(setting("num_beams") or 1, setting("num_return_sequences") or 1)
        if copies > 1:  # the stock loop repeats each prompt, but not its cache
            state["cache"].reorder_cache(torch.arange(len(prompt)).repeat_interleave(copies))
        for limit in ("max", "min"):  # the stock loop takes the length of inputs_embeds off these limits
            if setting(f"{limit}_length") and setting(f"{limit}_new_tokens") is None:
                options[f"{limit}_length"] = setting(f"{limit}_length") + state["inputs_embeds"].shape[1]
        return super().generate(input_ids=prompt, **options | state)

    def take_steps(self, prompt: Tensor, mask: Tensor, images: dict[str, Tensor], T: int) -> dict[str, Any]:
        """Read all that comes before the answer but its last token. Returns what the stock loop needs to go on."""
        opening, closing = self.config.regular["markers"]  # the tokens of <latent> and of </latent>
        order = mask.argsort(dim=1, stable=True)  # the padding goes first, as linear attention needs
        steps = opening[:1] * T  # any token will do to hold a step's place
        inserted = prompt.new_tensor(opening + steps + closing).expand(len(prompt), -1)
        ids = torch.cat([prompt.gather(1, order), inserted], dim=1)
        mask = torch.cat([mask.gather(1, order), torch.ones_like(inserted)], dim=1)
        positions, cache, done = self.positions_of(ids, mask, images), DynamicCache(config=self.config), 0

        def read(z: Tensor | None = None, **tokens: Tensor) -> Tensor:
            """Add a latent step or some tokens to the cache, and return the last hidden state. (B, 1, d)."""
            nonlocal done
            start, done = done, done + (tokens["input_ids"] if z is None else z).shape[1]
            where = {"attention_mask": mask[:, :done], "position_ids": positions[..., start:done]}
            output = self.model(inputs_embeds=z, **tokens, **where, cache=cache, use_cache=True)
            return output.last_hidden_state[:, -1:].to(self.device)

        if T:
            h = read(input_ids=ids[:, : prompt.shape[1] + len(opening)], **images)
            feedback = self.loop["feedback"]
            for _ in range(T):
                h = read(feedback.as_input(feedback(h)))
        else:
            read(input_ids=ids[:, :-1], **images)
        embeddings = self.get_input_embeddings()(ids)  # of these, the stock loop reads only what the cache lacks
        return {"inputs_embeds": embeddings, "attention_mask": mask, "position_ids": positions, "cache": cache}

    def positions_of(self, ids: Tensor, mask: Tensor, images: dict[str, Tensor]) -> Tensor:
        """Qwen gives an image's tokens a time, a row and a column. Otherwise tokens are counted, without padding."""
        if "image_grid_thw" not in images:
            return (mask.cumsum(-1) - 1).clamp(min=0)
        is_image, grids = (ids == self.config.image_token_id).int(), images["image_grid_thw"]
        return self.model.get_rope_index(ids, mm_token_type_ids=is_image, image_grid_thw=grids, attention_mask=mask)[0]

    def init_continuous_batching(self, *_: Any, **__: Any) -> Any:
        raise ValueError("continuous batching cannot be used with this model, since it would skip the latent steps")
