"""The toy's backbone: a tiny but real Qwen2.5-VL, made and briefly pretrained here, so that nothing is downloaded.

The method starts from a model that can already see. From random weights, minutes of it teach where to look but not
what to answer. So the toy first learns single look-ups, with the cells named A to Y:

    red -> the red arrow's cell        an arrow's cell -> the cell that it points to
    a shape's cell -> its name         a shape's name -> that name again

It meets no question, no latent step, and no chain of two look-ups: those are left to train.py.
"""

import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from backbones.backbone import Backbone
from backbones.prompt import Prompter, pad
from common.console import progress
from corpus.examples import HAS_ATTRIBUTE
from saving.model_files import write_whole
from toy.scenes import CELLS, COLORS, GRID, MOVES, NAMES, RELATIONS, SHAPES, Scene, draw_scene, make_scene, question

WIDTH = 64
CONTROL_TOKENS = ["<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
# Qwen's chat format without the system turn and the role names, which would be a third of every toy prompt.
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ ' ' if message.role == 'assistant' }}{% for part in message.content %}"
    "{{ '<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' else part.text }}"
    "{% endfor %}<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>{% endif %}"
)
# With the template's control tokens, these are all that stands between a question's colour and its reply.
IDLE_WORDS = ("Where does the arrow lead?", "What is the shape?", "<latent>", "</latent>", "<think>")


def toy_texts() -> list[str]:
    scenes = [make_scene(random.Random(seed)) for seed in range(50)]
    texts = ["{question} {answer}".format(**question(scene, start)) for scene in scenes for start in scene.colors]
    texts += [f" {way}" for way in MOVES]
    # The words of the text baseline's triplets too, or it would have to spell them out letter by letter.
    texts += [f"-{word.replace(' ', '_')}" for word in (*RELATIONS.values(), HAS_ATTRIBUTE, *SHAPES, *COLORS)]
    return [*texts, "<latent>", "</latent>", "<think>", "</think>"]


def make_processor(texts: Sequence[str]) -> Any:
    """A byte-level tokenizer: the words of these texts are one token each, and any other falls back to bytes."""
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
    """Make a word's output vector point along its input, so that a state that is fed back reads like that word.

    Returns the embeddings of the cells' names and of the words for what a cell holds.
    """
    table = model.get_input_embeddings().weight.normal_()
    rows, columns = torch.randn(2, GRID, WIDTH) / 2**0.5
    tokens = {name: prompter.words(name)[0] for name in NAMES}
    table[list(tokens.values())] = (rows[:, None] + columns).flatten(0, 1)
    tokens |= {word: prompter.words(f" {word}")[0] for word in (*SHAPES, *COLORS, *MOVES)}
    for word in (*SHAPES, *COLORS):  # in the text baseline's triplets, these follow a hyphen and are other tokens
        table[prompter.words(f"-{word}")[0]] = table[tokens[word]]
    model.lm_head.weight.copy_(0.25 * table)
    return {word: table[token].clone() for word, token in tokens.items()}


def describe(scene: Scene, embedding: dict[str, Tensor]) -> Tensor:
    """The visual tokens that the tower should give: each cell's name, plus its shape or its arrow's way and colour."""
    contents = scene.shapes | scene.arrows
    v = torch.stack([embedding[name] for name in NAMES]) + torch.stack([embedding[contents[cell]] for cell in CELLS])
    v[list(scene.colors)] += torch.stack([embedding[color] for color in scene.colors.values()])
    return v


def pretrain_tower(model: Any, prompter: Prompter, embedding: dict[str, Tensor], rng: random.Random) -> None:
    scenes, steps = [make_scene(rng) for _ in range(512)], 400
    pixels = torch.stack([prompter.pixels(draw_scene(scene)).normalized(model.lm_head.weight) for scene in scenes])
    wanted = torch.stack([describe(scene, embedding) for scene in scenes])
    optimizer = torch.optim.Adam(model.model.visual.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=steps)
    for _ in progress(range(steps), "pretraining the toy's vision tower"):
        chosen = torch.randint(len(scenes), (16,))
        v = prompter.family.encode(model.model.visual, None, list(pixels[chosen]), [(GRID, GRID)] * 16)
        F.mse_loss(torch.stack(list(v)), wanted[chosen]).backward()
        optimizer.step()
        schedule.step()
        model.zero_grad()


def look_ups(scene: Scene, prompter: Prompter, idle: list[int], rng: random.Random) -> tuple[list[int], list[int]]:
    """The tokens of a few look-ups in a row, and the result that each token should predict.

    Idle words follow a key, and must all predict its result. Otherwise the model could not carry what it has found from
    the question's colour to the first latent step.
    """
    pairs = [(f" {scene.colors[cell]}", NAMES[cell]) for cell in rng.sample(list(scene.colors), 2)]
    pairs += [(NAMES[cell], NAMES[scene.trail(cell)[1]]) for cell in rng.sample(list(scene.arrows), 4)]
    pairs += [(NAMES[cell], f" {scene.shapes[cell]}") for cell in rng.sample(list(scene.shapes), 1)]
    pairs += [(f" {shape}", f" {shape}") for shape in rng.sample(SHAPES, 1)]  # so that a trail's result lasts
    rng.shuffle(pairs)
    tokens, results = [], []
    for key, result in pairs:
        asked = prompter.words(key) + rng.choices(idle, k=rng.randint(0, 4 if key in NAMES else 8))
        tokens += asked
        results += prompter.words(result) * len(asked)
    return tokens, results


def pretrain_decoder(model: Any, prompter: Prompter, embedding: dict[str, Tensor], rng: random.Random) -> None:
    steps, size, decoder = 450, 32, list(model.model.language_model.layers.parameters())
    empty = prompter.encode("", [(GRID, GRID)])
    start = empty.prompt.index(model.config.vision_end_token_id) + 1
    idle = [token for text in IDLE_WORDS for token in prompter.words(text)] + empty.prompt[start:]
    # Muon finds these look-ups in a few hundred steps; Adam stays at chance for longer than the demo may take.
    matrices = [p for p in decoder if p.ndim == 2]
    optimizers = [
        torch.optim.Muon(matrices, weight_decay=0, momentum=0.9, adjust_lr_fn="match_rms_adamw"),
        torch.optim.Adam([p for p in decoder if p.ndim < 2], betas=(0.9, 0.95)),
    ]  # The LM head is not trained, so that a word's output vector goes on pointing along its input.
    for step in progress(range(steps), "pretraining the toy's language model"):
        scenes = [make_scene(rng) for _ in range(size)]
        rows = [look_ups(scene, prompter, idle, rng) for scene in scenes]
        ids = pad([empty.prompt[:start] + tokens for tokens, _ in rows])[0]
        results, is_real = pad([results for _, results in rows])
        x = model.get_input_embeddings()(ids).detach()
        x[ids == prompter.image_token] = torch.cat([describe(scene, embedding) for scene in scenes])
        image = torch.from_numpy(empty.positions[:, :start])
        positions = torch.cat([image, image[:, -1:] + 1 + torch.arange(ids.shape[1] - start)], dim=1)
        states = model.model(inputs_embeds=x, position_ids=positions[:, None].expand(3, size, -1)).last_hidden_state
        F.cross_entropy(model.lm_head(states[:, start:][is_real]), results[is_real]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = 8e-3 * min(1, (step + 1) / 20, 3 * (1 - step / steps))
            optimizer.step()
        model.zero_grad()


def write_model(folder: Path, seed: int) -> None:
    torch.manual_seed(seed)
    processor, rng = make_processor(toy_texts()), random.Random(f"pretraining {seed}")
    model = make_model(processor.tokenizer)
    processor.save_pretrained(folder)
    model.config.save_pretrained(folder)
    prompter = Prompter(str(folder), "sft", GRID * GRID, GRID * GRID)
    embedding = set_embeddings(model, prompter)
    pretrain_tower(model, prompter, embedding, rng)
    pretrain_decoder(model, prompter, embedding, rng)
    weights = {name: p.detach() for name, p in model.named_parameters()}
    write_whole(Backbone(model, prompter), folder, weights, settings={})
