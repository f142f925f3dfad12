"""What stands in for DeepSpeed's engine under `python train.py`."""

import math
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from backbones.weights import save_weights

CHECKPOINT = "optimizer.safetensors"


class OneProcess:
    """The few methods of DeepSpeed's engine that we call."""

    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer, clip: float, device: torch.device) -> None:
        self.module, self.optimizer, self.clip, self.device = model.to(device), optimizer, clip, device
        self.norm = math.nan
        # At a learning rate of 1e-5 most updates are smaller than bfloat16 can hold. So, as under DeepSpeed, the
        # optimiser works on float32 master copies. A float32 parameter is its own master.
        self.masters: dict[Tensor, Tensor] = {}
        for group in optimizer.param_groups:
            for p in group["params"]:
                self.masters[p] = p if p.dtype == torch.float32 else nn.Parameter(p.detach().float())
            group["params"] = [self.masters[p] for p in group["params"]]

    def __call__(self, *inputs: Any) -> Any:
        return self.module(*inputs)

    def backward(self, loss: Tensor, **_: Any) -> None:
        """Add to the gradient."""
        loss.backward()
        for p, master in self.masters.items():
            if master is not p and p.grad is not None:
                master.grad = p.grad.float() if master.grad is None else master.grad.add_(p.grad)
                p.grad = None

    def step(self) -> None:
        """Clip and update, unless the gradient is not finite."""
        norm = nn.utils.get_total_norm([master.grad for master in self.masters.values() if master.grad is not None])
        self.norm = float(norm)
        if self.was_step_applied():
            if self.clip:
                nn.utils.clip_grads_with_norm_(self.masters.values(), self.clip, norm)
            self.optimizer.step()
            self.copy_masters_to_model()
        self.optimizer.zero_grad()

    def was_step_applied(self) -> bool:
        return math.isfinite(self.norm)

    def get_global_grad_norm(self) -> float:
        """The last step's, before clipping."""
        return self.norm

    def empty_partition_cache(self) -> None:
        """Nothing is sharded here, so no gathered weights are ever left to release."""

    def save_checkpoint(self, folder: str, **_: Any) -> None:
        tensors = {}
        for i, master in enumerate(self.masters.values()):
            tensors[f"{i}.weight"] = master.detach()
            tensors |= {f"{i}.{key}": value for key, value in self.optimizer.state[master].items()}
        save_weights(tensors | self.buffers(), Path(folder) / CHECKPOINT)

    def buffers(self) -> dict[str, Tensor]:
        """Such as running means. Only an edited model has any."""
        return {
            name: x for name, x in self.module.state_dict(keep_vars=True).items() if not isinstance(x, nn.Parameter)
        }

    def load_checkpoint(self, folder: str, **_: Any) -> None:
        state: dict[int, dict[str, Tensor]] = {i: {} for i in range(len(self.masters))}
        buffers = self.buffers()
        for name, tensor in load_file(Path(folder) / CHECKPOINT).items():
            if name in buffers:
                buffers[name].copy_(tensor)
                continue
            number, key = name.split(".")
            state[int(number)][key] = tensor.clone()  # it is mapped from the file, which the next checkpoint removes
        for i, master in enumerate(self.masters.values()):
            master.data.copy_(state[i].pop("weight"))
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state})
        self.copy_masters_to_model()

    @torch.no_grad()
    def copy_masters_to_model(self) -> None:
        for p, master in self.masters.items():
            if master is not p:
                p.copy_(master)
