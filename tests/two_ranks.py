"""Run on two ranks by test_other_trainers.py: one step under DDP, and saving under DDP and FSDP2."""

import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from common.console import UserError
from data import read_examples
from tests.fixtures import make_model
from tests.test_other_trainers import loss_of

*_, base, file, out = sys.argv
dist.init_process_group("gloo")
rank, examples, out = dist.get_rank(), read_examples(file), Path(out)


def one_step(model, wrapped):
    """The second rank's examples have no targets, and one has no image."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    loss_of(model, examples[2 * rank : 2 * rank + 2], wrapped).backward()
    optimizer.step()


model = make_model(base, T=3, checkpointing=True)
one_step(model, DistributedDataParallel(model))
model.save_pretrained(out / "by-both")
if rank == 0:
    model.save_pretrained(out / "by-the-first")
else:
    model.save_pretrained(out / "by-the-second")

model = make_model(base, T=3, checkpointing=True)
one_step(model, fully_shard(model, mesh=init_device_mesh("cpu", (2,))))
with pytest.raises(UserError, match="FSDP holds this model in shards.*full state dict"):
    model.save_pretrained(out / "refused")
state = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
if rank == 0:
    (whole := make_model(base, T=3)).load_state_dict(state)
    whole.save_pretrained(out / "by-the-way-out-of-fsdp")
dist.destroy_process_group()
