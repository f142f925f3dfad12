"""The written-out layer, against a stock model that none of our code has touched. test_regular.py has the rest."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from peft import get_peft_model
from safetensors.torch import load_file, save_file

from backbones import qwen as qwen_family
from backbones.decoder import KEPT_COPIES
from backbones.weights import load_stock
from common.console import UserError
from losses import example_losses
from test_regular import oracle_losses
from tests.fixtures import RELATIONS, make_loader, make_model


@pytest.fixture(params=["qwen", "qwen3", "qwen35", "smol", "smol2"])
def uneven(request, tmp_path):
    """A new model's norms are all alike and its biases are 0, so a slip among those would not show."""
    file = shutil.copytree(request.getfixturevalue(request.param), tmp_path / "model") / "model.safetensors"
    torch.manual_seed(0)
    save_file({name: w + 0.2 * torch.randn_like(w) * (w.ndim == 1) for name, w in load_file(file).items()}, file)
    return file.parent


@pytest.mark.parametrize("lora", [0, 4])
def test_losses_and_gradients_are_those_of_the_stock_layers_in_a_plain_loop(uneven, examples, lora):
    T, loader = KEPT_COPIES + 1, make_loader(uneven, examples, assign="ordered")
    model, stock = make_model(uneven, T, checkpointing=True, lora=lora), load_stock(uneven, torch.float32)
    if lora:
        for name, p in model.named_parameters():
            if "lora_B" in name:
                p.data.normal_(std=0.05)
        get_peft_model(stock, model.backbone.adapter.active_peft_config)
        stock.load_state_dict(model.backbone.stock.state_dict())
    (micro,) = loader.micro_batches(range(4), T, "")
    logits, _, facts = model(micro.batch)
    ours = sum(example_losses(logits, micro.batch.reply, micro.batch.is_answer, facts, micro.targets).values()).sum()

    plain = SimpleNamespace(backbone=SimpleNamespace(stock=stock), embed=stock.get_input_embeddings(), T=T)
    plain.regformer = model.regformer
    theirs = sum(oracle_losses(plain, loader, i, RELATIONS).sum() for i in range(4))
    assert ours.item() == pytest.approx(theirs.item(), rel=1e-5)
    (ours + theirs).backward()
    trained = {name: p for name, p in model.backbone.stock.named_parameters() if p.requires_grad}
    assert trained
    for name, p in trained.items():
        expected = stock.get_parameter(name).grad
        assert (p.grad - expected).norm() <= 2e-4 * expected.norm() + 1e-6, name


def test_the_tiny_qwen35_rotates_a_quarter_of_each_head(qwen35):
    decoder = make_model(qwen35, T=1).loop.decoder
    assert 4 * 2 * len(decoder.rotary.inv_freq) == decoder.layers[1].self_attn.head_dim


def test_the_stock_models_choice_of_attention_changes_nothing(base, examples):
    model, (micro,) = make_model(base, T=4), make_loader(base, examples).micro_batches(range(4), 4, "")
    before = model(micro.batch).z
    model.backbone.stock.set_attn_implementation("eager")
    torch.testing.assert_close(model(micro.batch).z, before, atol=1e-4, rtol=0)


def test_the_tower_finds_its_windows_once_for_all_its_blocks(qwen, examples):
    model, (micro,) = make_model(qwen, T=1), make_loader(qwen, examples).micro_batches(range(4), 1, "")
    model.tower.encoder.blocks.extend([model.tower.encoder.blocks[0]] * 5)  # the first alone attends to whole images
    qwen_family.windows.cache_clear()
    model.tower(micro.batch.images)
    assert qwen_family.windows.cache_info()[:2] == (4, 2)  # found in the cache, and worked out


@pytest.mark.parametrize(
    ("backbone", "change"),
    [
        ("smol", {"model_type": "granite", "residual_multiplier": 0.5}),
        ("qwen", {"use_sliding_window": True, "sliding_window": 4, "layer_types": ["sliding_attention"] * 2}),
    ],
)
def test_a_layer_of_another_kind_is_refused(request, tmp_path, backbone, change):
    file = shutil.copytree(request.getfixturevalue(backbone), tmp_path / "model") / "config.json"
    config = json.loads(file.read_text())
    file.write_text(json.dumps(config | {"text_config": config["text_config"] | change}))
    with pytest.raises(UserError, match="attention.py is not written for"):
        make_model(file.parent, T=1)
