"""ReGuLaR's inference (§3.1) in plain transformers. Under trust_remote_code=True, this is the model's `generate`.

    prompt, <latent>,  z_1 ... z_T,  </latent>, answer

Read the prompt, feed the last hidden state back T times, and leave the rest to the stock `generate`. So sampling and
its other options work as usual, and what comes back is the prompt and the answer.

Shapes: B prompts, L their length with padding, d the model's width.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, GenerationMixin

IMAGE_INPUTS = ("pixel_values", "pixel_attention_mask", "image_grid_thw")


@torch.no_grad()
def generate(inputs: Tensor | None = None, *, model: Any, latent_steps: int | None = None, **options: Any) -> Any:
    trained = model.config.regular
    opening, closing = trained["markers"]  # the tokens of <latent> and of </latent>
    T = trained["settings"]["latent_steps"] if latent_steps is None else latent_steps
    prompt = options.pop("input_ids") if inputs is None else inputs  # (B, L)
    images = {name: options.pop(name) for name in IMAGE_INPUTS if name in options}
    options.pop("mm_token_type_ids", None)  # it would be as long as the prompt alone

    # Lay out the whole sequence. A latent step has no token, so any token holds its place.
    inserted = prompt.new_tensor(opening + opening[:1] * T + closing).expand(len(prompt), -1)
    ids = torch.cat([prompt, inserted], dim=1)
    mask = torch.cat([options.pop("attention_mask", torch.ones_like(prompt)), torch.ones_like(inserted)], dim=1)
    positions, cache = positions_of(model, ids, mask, images), DynamicCache()

    def read(end: int, **new: Tensor) -> Tensor:
        """Go on from the cache up to position `end`, and return the last hidden state. (B, 1, d)."""
        where = {"attention_mask": mask[:, :end], "position_ids": positions[..., cache.get_seq_length() : end]}
        return model.model(**new, **where, cache=cache, use_cache=True).last_hidden_state[:, -1:]

    if T:
        start = prompt.shape[1] + len(opening)
        z = read(start, input_ids=ids[:, :start], **images)  # z_1 is the state at <latent>
        for t in range(1, T + 1):
            z = read(start + t, inputs_embeds=z)  # embedding feedback: reading z_t gives z_{t+1}
        cache.batch_repeat_interleave(copies_of_a_prompt(model, options))

    # The stock loop reads what the cache lacks, which after the steps is </latent>, and then decodes.
    options |= {"cache": cache, "use_cache": True} if T else images
    output = GenerationMixin.generate(model, ids, attention_mask=mask, position_ids=positions, **options)
    sequences = output if isinstance(output, Tensor) else output.sequences
    sequences = torch.cat([sequences[:, : prompt.shape[1]], sequences[:, ids.shape[1] :]], dim=1)
    return sequences if isinstance(output, Tensor) else type(output)(**{**output, "sequences": sequences})


def positions_of(model: Any, ids: Tensor, mask: Tensor, images: dict[str, Tensor]) -> Tensor:
    """Qwen gives an image's tokens a time, a row and a column. Otherwise the tokens are counted, without padding."""
    if "image_grid_thw" not in images:
        return (mask.cumsum(-1) - 1).clamp(min=0)
    is_image = (ids == model.config.image_token_id).int()
    grids = images["image_grid_thw"]
    return model.model.get_rope_index(ids, mm_token_type_ids=is_image, image_grid_thw=grids, attention_mask=mask)[0]


def copies_of_a_prompt(model: Any, options: dict[str, Any]) -> int:
    """For beams or several samples, the stock loop repeats each prompt, but not its cache."""
    config = options.get("generation_config") or model.generation_config
    return max(options.get(name) or getattr(config, name) or 1 for name in ("num_beams", "num_return_sequences"))
