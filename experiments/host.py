"""`bench.py host`: the work on the CPU that would leave a GPU waiting, measured or counted without one."""

import argparse
import json
import random
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image

from backbones.backbone import Backbone
from backbones.families import Qwen25VL
from backbones.prompt import Prompter
from backbones.tower import Tower
from common.corpus import Corpus
from config import Config
from experiments.shapes import QUESTION
from toy import pretrain
from training.loader import Loader
from training.packing import pack

RANKS, PHOTOS, PHOTO_SIZE = 4, 16, (640, 480)
LENGTHS = {17_000: 0.014, 1000: 0.14, 400: 0.846}  # an example's tokens in a simulated mix, and their shares


def seconds_to_receive(prompter: Prompter, folder: Path) -> list[float]:
    """The training thread's time in `next`, for 18 photos (7,038 visual tokens) that a worker has ready."""
    noise = np.random.default_rng(0).integers(0, 256, (*PHOTO_SIZE[::-1], 3), dtype=np.uint8)
    Image.fromarray(noise).save(folder / "photo.jpg")
    lines = (json.dumps({"id": i, "images": ["photo.jpg"], "question": "?", "answer": "!"}) for i in range(18))
    (folder / "examples.jsonl").write_text("\n".join(lines))
    config = Config(steps=8, batch_size=18, workers=1)
    batches, seconds = Loader(Corpus(folder / "examples.jsonl"), prompter, [], [], config).training(0), []
    next(batches)
    for _ in range(config.steps - 1):
        time.sleep(2)  # about what an A100 would spend on them
        start = time.perf_counter()
        next(batches)
        seconds.append(time.perf_counter() - start)
    return seconds


def attention_calls(qwen: transformers.PreTrainedModel, prompter: Prompter) -> tuple[int, int]:
    """Of the stock tower, and of ours."""
    images = [prompter.pixels(Image.new("RGB", PHOTO_SIZE))] * PHOTOS
    tower, counts = Tower(Qwen25VL(), qwen.model.visual, None, pretrain.WIDTH), []
    for _ in range(2):
        with torch.profiler.profile() as profile:
            tower(images)
        counts.append(sum(event.name == "aten::scaled_dot_product_attention" for event in profile.events()))
        tower = Backbone(qwen).tower
    return counts[0], counts[1]


def imbalance(longest: int, spread: float) -> float:
    """The slowest rank's tokens, padding included, over an even share. Ranks wait for it at each micro-batch."""
    rng, config, slowest, even = random.Random(0), Config(), 0, 0.0
    for _ in range(1000):
        drawn = rng.choices(list(LENGTHS), list(LENGTHS.values()), k=config.batch_size)
        lengths = [min(longest, round(length * rng.uniform(1 - spread, 1 + spread))) for length in drawn]
        groups = pack(lengths, config.token_budget, RANKS)
        tokens = [len(group) * max((lengths[i] for i in group), default=0) for group in groups]
        slowest += sum(max(tokens[first : first + RANKS]) for first in range(0, len(tokens), RANKS))
        even += sum(lengths) / RANKS
    return slowest / even


def main(args: argparse.Namespace) -> None:
    processor = pretrain.make_processor(pretrain.toy_texts())
    config = pretrain.make_model(processor.tokenizer).config
    config.vision_config.update({"depth": 32, "fullatt_block_indexes": [7, 15, 23, 31]})  # as in the 7B
    qwen = transformers.Qwen2_5_VLForConditionalGeneration(config)
    with tempfile.TemporaryDirectory() as name:
        processor.save_pretrained(name)
        config.save_pretrained(name)
        prompter = Prompter(name, "regular", Config.min_visual_tokens, Config.max_visual_tokens)
        seconds = seconds_to_receive(prompter, Path(name))
    median, least, most = statistics.median(seconds), min(seconds), max(seconds)
    print(f"seconds to receive 7,038 visual tokens: {median:.3f} ({least:.3f} to {most:.3f})")
    stock, ours = attention_calls(qwen, prompter)
    print(f"attention calls in the tower for {PHOTOS} photos: {ours:,}; the stock tower makes {stock:,}")
    longest = Config.total_visual_tokens + QUESTION
    print(f"the slowest of {RANKS} ranks over an even share: {imbalance(longest, 0):.2f}")
    print(f"the same, with each length varied by up to 25%: {imbalance(longest, 0.25):.2f}")
