"""The toy's backbone: a tiny but real Qwen2.5-VL, made and briefly pretrained here, so that nothing is downloaded.

The method starts from a model that can already see. From random weights, minutes of it teach where to look but not
what to answer. So the toy first learns single look-ups, with the cells numbered 1 to 9:

    "is the ring" -> 5        "above the ring" -> 2        "2" -> "red cross"

It meets no question, no latent step, and no chain of two look-ups: those are left to train.py.
"""

import random
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from backbones.backbone import Backbone
from backbones.batch import pad
from backbones.prompt import Prompter
from common.progress import progress
from data import HAS_ATTRIBUTE
from toy.scenes import COLORS, DIRECTIONS, GRID, SHAPES, Shape, draw_scene, make_scene, neighbours, questions

WIDTH = 64
CONTROL_TOKENS = ["<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
# Qwen's chat format without the system turn and the role names, which would be a third of every toy prompt.
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ ' ' if message.role == 'assistant' }}{% for part in message.content %}"
    "{{ '<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' else part.text }}"
    "{% endfor %}<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>{% endif %}"
)


def make_processor() -> Any:
    """A byte-level tokenizer: the toy's words are one token each, and any other text falls back to bytes."""
    rng = random.Random(0)
    asked = [q for _ in range(50) for kind in questions(make_scene(rng)).values() for q in kind]
    texts = [f"{q['question']} {q['answer']}" for q in asked] + ["<latent>", "</latent>", "<think>", "</think>"]
    # The text baseline's triplets too, or it would have to spell them out letter by letter.
    relations = [relation.replace(" ", "_") for relation in (*DIRECTIONS, HAS_ATTRIBUTE)]
    texts += [f"{s}-{r}-{o}; {s}" for s in SHAPES for r in relations for o in (*SHAPES, *COLORS)]
    tokenizer = transformers.Qwen2Tokenizer().train_new_from_iterator(texts, 512, show_progress=False)
    tokenizer.add_special_tokens({"eos_token": "<|im_end|>", "extra_special_tokens": CONTROL_TOKENS})
    images, videos = transformers.Qwen2VLImageProcessor(), transformers.Qwen2VLVideoProcessor()
    return transformers.Qwen2_5_VLProcessor(images, tokenizer, videos, CHAT_TEMPLATE)


def make_model(tokenizer: Any, layers: int = 3, key_value_heads: int = 4) -> Any:
    """Qwen2.5-VL with random weights."""
    token = tokenizer.convert_tokens_to_ids
    text = {
        "vocab_size": len(tokenizer),
        "hidden_size": WIDTH,
        "intermediate_size": 2 * WIDTH,
        "num_hidden_layers": layers,
        "num_attention_heads": 4,
        "num_key_value_heads": key_value_heads,
        "initializer_range": 0.08,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1000.0, "mrope_section": [4, 2, 2]},
        "bos_token_id": None,
        "eos_token_id": token("<|im_end|>"),
    }
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "fullatt_block_indexes": [0]}
    config = transformers.Qwen2_5_VLConfig(
        text_config=text,
        vision_config=vision | {"out_hidden_size": WIDTH},
        image_token_id=token("<|image_pad|>"),
        video_token_id=token("<|video_pad|>"),
        vision_start_token_id=token("<|vision_start|>"),
        vision_end_token_id=token("<|vision_end|>"),
    )
    return transformers.Qwen2_5_VLForConditionalGeneration(config)


@torch.no_grad()
def set_embeddings(model: Any, prompter: Prompter) -> dict[str, Tensor]:
    """Give nearby cells like embeddings, and make a word's output vector point along its input. Returns the words'."""
    table = model.get_input_embeddings().weight.normal_(std=0.5)
    angle = torch.arange(GRID) * 2 * torch.pi / (GRID + 1)
    rows, columns = 0.5 * torch.stack([angle.sin(), angle.cos()], dim=1) @ torch.randn(2, 2, WIDTH)
    cells = [str(1 + cell) for cell in range(GRID * GRID)]
    table[prompter.words("".join(cells))] = (rows[:, None] + columns).flatten(0, 1)
    model.lm_head.weight.copy_(0.3 * table)
    return {word: table[prompter.words(word)[0]].clone() for word in [*cells, *(f" {w}" for w in (*SHAPES, *COLORS))]}


def describe(scene: list[Shape], embedding: dict[str, Tensor]) -> Tensor:
    """The visual tokens that the tower should give: each cell's number, plus its shape's name and colour."""
    v = torch.stack([embedding[str(1 + cell)] for cell in range(GRID * GRID)])
    for shape in scene:
        v[shape.row * GRID + shape.column] += embedding[f" {shape.name}"] + embedding[f" {shape.color}"]
    return v


def pretrain_tower(model: Any, prompter: Prompter, embedding: dict[str, Tensor], rng: random.Random) -> None:
    scenes, steps = [make_scene(rng) for _ in range(512)], 400
    pixels = torch.stack([prompter.pixels(draw_scene(scene)).normalized(model.lm_head.weight) for scene in scenes])
    wanted = torch.stack([describe(scene, embedding) for scene in scenes])
    optimizer = torch.optim.Adam(model.model.visual.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=steps)
    for _ in progress(range(steps), "pretraining the toy's vision tower"):
        chosen, patches = torch.randint(len(scenes), (16,)), torch.tensor([[1, 2 * GRID, 2 * GRID]] * 16)
        v = model.model.visual(pixels[chosen].flatten(0, 1).flatten(1), grid_thw=patches).pooler_output
        F.mse_loss(v, wanted[chosen].flatten(0, 1)).backward()
        optimizer.step()
        schedule.step()
        model.zero_grad()


def look_ups(scene: list[Shape], prompter: Prompter, rng: random.Random) -> tuple[list[int], list[bool]]:
    """The tokens of a few look-ups in a row, and which of them are results."""
    pairs = [(f" {relation} the {b.name}", a.id) for a, relation, b in rng.sample(neighbours(scene), 3)]
    pairs += [(f" is the {a.name}", a.id) for a in rng.sample(scene, 1)]
    pairs += [(a.id, " {} {}".format(*rng.sample([a.color, a.name], 2))) for a in rng.sample(scene, 2)]
    rng.shuffle(pairs)
    tokens, is_result = [], []
    for asked, result in pairs:
        before, after = prompter.words(asked), prompter.words(result)
        tokens += before + after
        is_result += [False] * len(before) + [True] * len(after)
    return tokens, is_result


def pretrain_decoder(model: Any, prompter: Prompter, embedding: dict[str, Tensor], rng: random.Random) -> None:
    steps, size, decoder = 500, 32, list(model.model.language_model.layers.parameters())
    empty = prompter.encode("", [(GRID, GRID)])
    start = empty.prompt.index(model.config.vision_end_token_id) + 1
    # Muon finds these look-ups in a few hundred steps; Adam stays at chance for longer than the demo may take.
    matrices = [p for p in decoder if p.ndim == 2]
    optimizers = [
        torch.optim.Muon(matrices, weight_decay=0, momentum=0.9, adjust_lr_fn="match_rms_adamw"),
        torch.optim.Adam([model.lm_head.weight, *(p for p in decoder if p.ndim < 2)], betas=(0.9, 0.95)),
    ]
    for step in progress(range(steps), "pretraining the toy's language model"):
        scenes = [make_scene(rng) for _ in range(size)]
        rows = [look_ups(scene, prompter, rng) for scene in scenes]
        ids = pad([empty.prompt[:start] + tokens for tokens, _ in rows])[0]
        is_result = pad([[False] * start + flags for _, flags in rows])[0].bool()
        x = model.get_input_embeddings()(ids).detach()
        x[ids == prompter.image_token] = torch.cat([describe(scene, embedding) for scene in scenes])
        image = torch.from_numpy(empty.positions[:, :start])
        positions = torch.cat([image, image[:, -1:] + 1 + torch.arange(ids.shape[1] - start)], dim=1)
        labels = ids.masked_fill(~is_result, -100)
        model(inputs_embeds=x, position_ids=positions[:, None].expand(3, size, -1), labels=labels).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = 8e-3 * min(1, (step + 1) / 20, 3 * (1 - step / steps))
            optimizer.step()
        model.zero_grad()


def write_model(folder: Path, seed: int) -> None:
    torch.manual_seed(seed)
    processor, rng = make_processor(), random.Random(f"pretraining {seed}")
    model = make_model(processor.tokenizer)
    processor.save_pretrained(folder)
    model.config.save_pretrained(folder)
    prompter = Prompter(str(folder), "sft", GRID * GRID, GRID * GRID)
    embedding = set_embeddings(model, prompter)
    pretrain_tower(model, prompter, embedding, rng)
    pretrain_decoder(model, prompter, embedding, rng)
    backbone = Backbone(model)
    weights = {name: p.detach() for name, p in backbone.trained_parameters().items()}
    backbone.save(folder, weights, settings={}, end_of_turn=prompter.end_of_turn)
