"""What the tests share: tiny random backbones of both families, and a small file of awkward examples."""

import gc
import importlib
import json
import random
import re
import resource
import shutil
import signal
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import torch
import transformers
import transformers.dynamic_module_utils
from huggingface_hub.constants import HF_HOME
from PIL import Image
from safetensors.torch import load_file
from torch.nn.modules.module import register_module_forward_hook
from torch.optim.optimizer import register_optimizer_step_post_hook

import train
from backbones.prompt import Prompter
from config import flag, make_config
from corpus.examples import HAS_ATTRIBUTE
from corpus.photos import Seen, held_out_examples
from data import collate, read_examples, sample_targets
from model import ReGuLaR
from saving.pretrained import Pretrained
from tests.launching import ROOT, call, warm_up
from toy import pretrain
from training.loader import Loader
from training.log import SPEED
from variants import OTHER_ASSIGNMENTS

RELATIONS = [HAS_ATTRIBUTE, "on", "under"]
COLORS = ["red", "green", "blue", "yellow", "purple", "black"]
TEXTS = ["What is the cup on now?", *(f" {color}" for color in COLORS), "<latent>", "</latent>", "<think>", "</think>"]
# All that a preset could set is pinned here, so that tuning one cannot move the tests.
PINNED = {"preset": "small", "min_visual_tokens": 4, "max_visual_tokens": 24, "regformer_width": 16, "workers": 0}
PINNED |= {"lambda_rel": 1, "lambda_attn": 1, "lr": 1e-3, "regformer_lr": 4e-3, "warmup": 0.03, "token_budget": 10_000}
PINNED |= {"steps": 3, "eval_every": 200, "save_every": 400, "min_warmup": 0, "dtype": "float32"}
SHARED = ROOT.parent / "shared" / "data"
needs_samples = pytest.mark.skipif(not SHARED.exists(), reason="the samples of public data are not beside the project")
QWEN_TEMPLATE = (
    "<|im_start|>system\nHelp.<|im_end|>\n{% for m in messages %}<|im_start|>{{ m.role }}\n{% for part in m.content %}"
    "{{ '<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' else part.text }}"
    "{% endfor %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SMOL_TEMPLATE = (
    "{% for m in messages %}{{ m.role | capitalize }}:{{ '' if m.content[0].type == 'image' else ' ' }}"
    "{% for part in m.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}<end_of_utterance>\n"
    "{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keep the tests' checked files out of the user's cache, but leave downloaded models where they are."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", HF_HOME)
        patch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path_factory.mktemp("modules")))
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        warm_up()
        importlib.import_module("deepspeed")  # or a stock model's first save would, and print into some test's output
        torch.set_num_threads(1)  # the models are tiny, and `make test` runs two tests at a time
        gc.freeze()
        yield


@pytest.fixture(scope="session")
def qwen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen")
    torch.manual_seed(0)
    processor = pretrain.make_processor(TEXTS)
    pretrain.make_model(processor.tokenizer, layers=2, key_value_heads=2).save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="session")
def tied(qwen, tmp_path_factory):
    """Like Qwen2.5-VL-3B: its LM head is its embedding table."""
    folder = shutil.copytree(qwen, tmp_path_factory.mktemp("tied"), dirs_exist_ok=True)
    config = transformers.AutoConfig.from_pretrained(qwen, tie_word_embeddings=True)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    return str(folder)


def write_smol(folder, kind):
    """`kind` is how the names of the family's classes begin in transformers."""
    torch.manual_seed(0)
    tokenizer = pretrain.make_processor(TEXTS).tokenizer
    added = ["<global-img>", "<fake_token_around_image>", "<image>", "<end_of_utterance>"]
    tokenizer.add_special_tokens({"extra_special_tokens": added})
    sizes = {"size": {"longest_edge": 128}, "max_image_size": {"longest_edge": 64}}
    parts = [getattr(transformers, f"{kind}ImageProcessor")(**sizes), tokenizer]
    parts += [transformers.SmolVLMVideoProcessor()] if kind == "SmolVLM" else []
    processor = getattr(transformers, f"{kind}Processor")(*parts, image_seq_len=16, chat_template=SMOL_TEMPLATE)
    layers = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = getattr(transformers, f"{kind}Config")(
        vision_config=layers | {"image_size": 64, "patch_size": 8},
        text_config=layers
        | {"model_type": "llama", "vocab_size": len(tokenizer), "num_key_value_heads": 2, "initializer_range": 0.1}
        | {"eos_token_id": tokenizer.convert_tokens_to_ids("<end_of_utterance>"), "pad_token_id": 0},
        image_token_id=processor.image_token_id,
        pad_token_id=0,
        scale_factor=2,
    )
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="session")
def smol(tmp_path_factory):
    return write_smol(tmp_path_factory.mktemp("smol"), "Idefics3")


@pytest.fixture(scope="session")
def smol2(tmp_path_factory):
    return write_smol(tmp_path_factory.mktemp("smol2"), "SmolVLM")


def write_newer_qwen(folder, config_class, template, text, vision):
    torch.manual_seed(0)
    tokenizer = pretrain.make_processor(TEXTS).tokenizer
    older = pretrain.make_model(tokenizer, layers=3, key_value_heads=2).config.to_dict()
    sizes = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    same = (*sizes, "num_key_value_heads", "initializer_range", "rope_parameters", "eos_token_id")
    tower = {"depth": 2, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "num_position_embeddings": 16}
    config = config_class(
        text_config={key: older["text_config"][key] for key in same} | {"head_dim": 16} | text,
        vision_config=tower | {"out_hidden_size": 64, "initializer_range": 0.1} | vision,
        **{key: value for key, value in older.items() if key.startswith(("image_", "video_")) or "n_start" in key},
    )
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for name, p in model.named_parameters():
        if name.endswith("A_log"):  # slow forgetting, so that a slip in the recurrent state shows
            p.data.uniform_(-4, -2)
    model.save_pretrained(folder)
    images, videos = transformers.Qwen2VLImageProcessor(patch_size=16), transformers.Qwen3VLVideoProcessor()
    transformers.Qwen3VLProcessor(images, tokenizer, videos, template).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="session")
def qwen3(tmp_path_factory):
    """With two levels of deepstack, and a template that has a system turn and role names, as real Qwens do."""
    vision = {"deepstack_visual_indexes": [0, 1]}
    return write_newer_qwen(tmp_path_factory.mktemp("qwen3"), transformers.Qwen3VLConfig, QWEN_TEMPLATE, {}, vision)


def write_qwen35(folder, **text):
    """With linear attention on both sides of a full layer, and a template that opens a passage of reasoning."""
    rope = {"rope_type": "default", "rope_theta": 1000.0, "mrope_section": [2, 1, 1], "partial_rotary_factor": 0.25}
    text |= {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
    text |= {"head_dim": 32, "rope_parameters": rope}  # as in the real ones, a quarter of each head is rotated
    text |= {
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    }
    thought = "<think>\n\n</think>\n\n"
    template = QWEN_TEMPLATE.replace(
        "{% for part", "{% if m.role == 'assistant' %}" + thought + "{% endif %}{% for part"
    )
    template += "{% if add_generation_prompt %}{% if enable_thinking is false %}" + thought
    template += "{% else %}<think>\n{% endif %}{% endif %}"
    return write_newer_qwen(folder, transformers.Qwen3_5Config, template, text, {})


@pytest.fixture(scope="session")
def qwen35(tmp_path_factory):
    return write_qwen35(tmp_path_factory.mktemp("qwen35"))


@pytest.fixture(scope="session")
def run(qwen, examples, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    call(train, *tiny_flags(qwen, examples), "--out", folder)
    return folder


@pytest.fixture(params=["qwen", "qwen3", "qwen35", "smol"])
def base(request):
    return request.getfixturevalue(request.param)


def split(corpus):
    """The indices of the examples that train.py would train on, and of those that it would hold out."""
    held = held_out_examples(corpus, 500, Seen())
    return [place for place in range(len(corpus)) if place not in held], held


def photo(number, size=(96, 64)):
    pixels = np.random.default_rng(number).integers(0, 256, (6, 6, 3), dtype=np.uint8)
    return Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    return tmp_path / "hub"


def put_on_hub(folder, name, hub):
    """Into a cache of the hub's, as if it had been downloaded."""
    repository = hub / f"models--{name.replace('/', '--')}"
    shutil.copytree(folder, repository / "snapshots" / ("0" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("0" * 40)


def train_until(step, *flags):
    """Train, and press Ctrl-C during this step."""

    def interrupt(optimizer, *_):
        if max(int(state["step"]) for state in optimizer.state.values() if state) == step:
            signal.raise_signal(signal.SIGINT)

    with register_optimizer_step_post_hook(interrupt), pytest.raises(SystemExit, match=f"saved at step {step}"):
        call(train, *flags)


@contextmanager
def calls_of(class_name):
    """The arguments and the result of every call of a torch module whose class's name fits this pattern."""
    calls = []

    def note(module, arguments, result):
        if re.fullmatch(class_name, type(module).__name__):
            calls.append((arguments, result))

    with register_module_forward_hook(note):
        yield calls


@pytest.fixture
def opened(monkeypatch):
    """The image files that Pillow has opened."""
    paths, open_file = [], Image.open
    monkeypatch.setattr(Image, "open", lambda path: (paths.append(path), open_file(path))[1])
    return paths


@contextmanager
def full_disk(after_bytes):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (after_bytes, limits[1]))  # a write past this fails as on a full disk
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def write_awkward_examples(folder, count=23):
    """Examples of different lengths, with 1, 2, 0 or 1 images of any shape; every fourth has an image but no target."""
    rng, pixels = random.Random(0), np.random.default_rng(0)
    records = []
    for i in range(count):
        sizes = [(rng.randrange(60, 200), rng.randrange(60, 200)) for _ in range((1, 2, 0, 1)[i % 4])]
        for j, (width, height) in enumerate(sizes):
            Image.fromarray(pixels.integers(0, 256, (height, width, 3), dtype=np.uint8)).save(folder / f"{i}-{j}.png")
        record = {"id": f"e{i}", "images": [f"{i}-{j}.png" for j in range(len(sizes))]}
        record |= {"question": "What is the cup on" + " now" * rng.randrange(6) + "?"}
        record |= {"answer": " ".join(rng.sample(COLORS, rng.randint(1, 4)))}
        if i % 4 < 2:
            record["objects"] = [
                {"id": "a", "name": "cup", "box": [5, 5, rng.randrange(10, 60), 30], "attributes": ["red"]},
                {"id": "b", "name": "table", "box": [20, 35, 60, 60], "image": len(sizes) - 1},
            ]
            record["targets"] = [["a", "on", "b"], ["b", "under", "a"], ["a", HAS_ATTRIBUTE, "red"]][: 1 + i % 3]
        records.append(record)
    return write_lines(folder / "examples.jsonl", records)


@pytest.fixture(scope="session")
def examples(tmp_path_factory):
    return write_awkward_examples(tmp_path_factory.mktemp("examples"))


@pytest.fixture
def poisoned(qwen, examples, tmp_path):
    """A model and examples such that the loss of the example on line 8, and of no other, is NaN."""
    model = transformers.AutoModelForImageTextToText.from_pretrained(shutil.copytree(qwen, tmp_path / "model"))
    model.get_input_embeddings().weight.data[Prompter(qwen, "sft", 4, 24).words("~")] = torch.nan
    model.save_pretrained(tmp_path / "model")
    copy = shutil.copytree(examples.parent, tmp_path / "examples") / examples.name
    records = [json.loads(line) for line in copy.read_text().splitlines()]
    records[7]["question"] = "~"
    return tmp_path / "model", write_lines(copy, records)


def make_loader(base, examples, **settings):
    config = make_config(PINNED | {"batch_size": 32} | settings)
    prompter, corpus = replace(Pretrained.find(str(base)), config=config).prompter, read_examples(examples)
    choose = OTHER_ASSIGNMENTS.get(config.assign, sample_targets)
    collate_fn = partial(collate, prompter=prompter, relations=RELATIONS, choose=choose)
    return Loader(corpus, held_out_examples(corpus, config.held_out, Seen()), prompter, collate_fn, config)


def make_model(base, T, checkpointing=False, dtype=torch.float32, **settings):
    settings = ({"latent_steps": T} if T else {"mode": "sft"}) | settings
    settings |= {name: PINNED[name] for name in ("min_visual_tokens", "max_visual_tokens", "regformer_width")}
    torch.manual_seed(0)
    model = ReGuLaR.from_pretrained(base, RELATIONS, checkpointing=checkpointing, dtype=dtype, **settings)
    if model.regformer:
        model.regformer.gate.data.fill_(0.5)  # open, so that the cross-attention stack matters
    return model


def tiny_flags(base, examples):
    flags = [word for name, value in PINNED.items() for word in (flag(name), value)]
    return [*flags, "--batch-size", 5, "--checkpointing", "--no-cache-images", "--model", base, "--data", examples]


def manuals_code(page, heading):
    """The blocks of Python under a heading of the manual."""
    section = (ROOT / "docs" / page).read_text().split(f"## {heading}\n")[1].split("\n## ")[0]
    return re.findall(r"(?s)```python\n(.*?)```", section)


def manuals_loop(base, lora, folder):
    """The training script of docs/python.md for another backbone, with its file of examples written into a folder."""
    (folder / "data").mkdir()
    write_awkward_examples(folder / "data", count=10).rename(folder / "data/coco.jsonl")
    script = manuals_code("python.md", "A training loop of your own")[0]
    return script.replace("HuggingFaceTB/SmolVLM-256M-Instruct", base).replace("lora=8", f"lora={lora}")


def edited_code(folder, **edits):
    """A copy of the code. Each edit names a root file, and gives some of its text and what takes that text's place."""
    shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(".*", "out", "data", "docs", "starter", "test*"))
    for name, (old, new) in edits.items():
        text = (folder / f"{name}.py").read_text()
        assert old in text
        (folder / f"{name}.py").write_text(text.replace(old, new, 1))
    return folder


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def weights_of(folder):
    files = sorted(Path(folder).glob("*.safetensors"))
    return {f"{file.stem}/{name}": tensor for file in files for name, tensor in load_file(file).items()}


def metrics_of(folder):
    """Without the speed, which differs from run to run."""
    records = read_lines(Path(folder) / "metrics.jsonl")
    return [{key: record[key] for key in record if key not in (*SPEED, "seconds", "cpu_seconds")} for record in records]
