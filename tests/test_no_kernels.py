"""Loading a model fetches no code and swaps in no kernel. On CUDA, transformers would do both by default."""

import json
import shutil
from unittest.mock import Mock

import pytest
import torch
import transformers
from transformers.integrations import hub_kernels

import eval as evaluate
import infer
import prepare
import runs
import train
from common.console import UserError
from tests.fixtures import make_model, tiny_flags
from tests.launching import call


@pytest.fixture
def swap(monkeypatch):
    """Stands in for the function that fetches the hub's kernels and swaps them in, which does nothing on a CPU."""
    monkeypatch.setattr(hub_kernels, "_kernels_kernelize", stand_in := Mock())
    return stand_in


def test_the_stock_loader_would_swap(qwen, swap):
    transformers.AutoModelForImageTextToText.from_pretrained(qwen)
    swap.assert_called()


@pytest.mark.parametrize("lora", [0, 2])
def test_no_command_swaps_a_kernel_or_puts_weights_on_a_gpu_unasked(qwen, examples, tmp_path, swap, monkeypatch, lora):
    monkeypatch.setattr("peft.peft_model.infer_device", lambda: "cuda")  # as on any machine that has one
    monkeypatch.setattr("peft.utils.save_and_load.infer_device", lambda: "cuda")
    run, asking = tmp_path / "run", ["--checkpoint", tmp_path / "run", "--max-new-tokens", 1, "--device", "cpu"]
    call(train, *tiny_flags(qwen, examples), "--steps", 1, "--lora", lora, "--out", run)
    call(infer, *asking, "--question", "?")
    call(evaluate, *asking, "--limit", 1, "--out", tmp_path)
    call(prepare, "export", run, "--out", tmp_path / "shared")
    transformers.AutoModelForImageTextToText.from_pretrained(tmp_path / "shared", trust_remote_code=True)
    swap.assert_not_called()


def test_no_backbone_swaps_a_kernel(base, swap):
    make_model(base, T=1)
    swap.assert_not_called()


@pytest.mark.parametrize(
    "wish",
    [
        {"attn_implementation": "kernels-community/flash-attn2"},
        {"attn_implementation": "flash_attention_2"},
        {"fusion_config": {"patch_embeddings": True}},
    ],
    ids=str,
)
def test_a_config_json_cannot_ask_for_one(qwen, tmp_path, hub, wish):
    file = shutil.copytree(qwen, tmp_path / "model") / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | wish))
    model = make_model(file.parent, T=1)
    torch.testing.assert_close(model.state_dict(), make_model(qwen, T=1).state_dict(), rtol=0, atol=0)
    model.save_pretrained(tmp_path / "saved")


def test_an_error_that_is_not_about_the_weights_does_not_blame_them(qwen, monkeypatch):
    failing = Mock(side_effect=ValueError("a kernel is not in the local cache"))
    monkeypatch.setattr(transformers.AutoModelForImageTextToText, "from_pretrained", failing)
    with pytest.raises(UserError, match=r"transformers could not load it \(a kernel is not in the local cache\)$"):
        runs.load(qwen)
