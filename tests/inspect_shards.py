"""Launched under deepspeed by test_zero.py: train.py's set-up, with a look at the weights on the way."""

import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1]))

import start
import train
from config import make_parser


def assert_sharded(parameters, ranks):
    for p in parameters:
        assert p.numel() == 0 and p.ds_tensor.numel() == -(-p.ds_numel // ranks)


args = make_parser().parse_args()
run = start.read_flags(args)
engine = start.make_engine(run, args.config)
loader = start.open_data(run, args, engine)
model = start.build_model(run, loader, engine)
assert_sharded(model.backbone.stock.parameters(), engine.ranks)  # before DeepSpeed's engine exists

engine.prepare(model, train.make_optimizer, train.parameter_groups(model, run.config), None)
train.run_batch(engine, loader.training_step(0), run.config)
engine.step()
assert_sharded(model.parameters(), engine.ranks)
assert [buffer.dtype for name, buffer in model.named_buffers() if name.endswith(".inv_freq")] == [torch.float32] * 2
