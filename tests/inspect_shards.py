"""Run on two ranks by test_zero.py: train.py itself, with a look at the weights on the way."""

import deepspeed
import pytest
import torch

import train

initialize, models = deepspeed.initialize, []


def assert_sharded(parameters):
    for p in parameters:
        assert p.numel() == 0 and p.ds_tensor.numel() == -(-p.ds_numel // 2)


def inspect_and_initialize(model, **options):
    assert_sharded(model.backbone.stock.parameters())  # before DeepSpeed's engine exists
    models.append(model)
    return initialize(model=model, **options)


with pytest.MonkeyPatch.context() as patch:
    patch.setattr(deepspeed, "initialize", inspect_and_initialize)
    train.main()
(model,) = models
assert_sharded(model.parameters())
assert [buffer.dtype for name, buffer in model.named_buffers() if name.endswith(".inv_freq")] == [torch.float32] * 2
