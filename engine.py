"""How the loop's forward, backward and optimiser step are carried out in one process. zero.py does it across many."""

import math
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from config import Config

Value = TypeVar("Value")
Groups = list[dict[str, Any]]  # of parameters, as torch.optim takes them


def from_all(value: Value) -> list[Value]:
    """Every rank's value. No rank returns before all have called."""
    values = [value] * (dist.get_world_size() if dist.is_initialized() else 1)
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


class Engine:
    name = "python"  # the command that launches it
    rank, ranks = 0, 1

    def __init__(self, config: Config) -> None:
        self.clip = config.clip
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")

    def loading(self) -> AbstractContextManager:
        """A backbone loaded inside this goes straight to where the engine keeps it."""
        return nullcontext()

    def prepare(
        self, model: nn.Module, make_optimizer: Callable[[Groups], Any], groups: Groups, saved: Path | None
    ) -> None:
        """Put the model on its device and make the optimiser; restore both from a checkpoint if one is given."""
        self.model: Any = model.to(self.device)
        # At a rate of 1e-5 most updates are smaller than bfloat16 can hold, so the optimiser works on float32 copies.
        self.masters = {
            p: p if p.dtype == torch.float32 else nn.Parameter(p.detach().float()) for g in groups for p in g["params"]
        }
        self.optimizer = make_optimizer([g | {"params": [self.masters[p] for p in g["params"]]} for g in groups])
        if saved:
            self.load(saved)

    def backward(self, loss: Tensor) -> None:
        """Add to the gradient. The step's gradient is the plain sum over calls and ranks."""
        loss.backward()
        for p, master in self.masters.items():
            if master is not p and p.grad is not None:
                master.grad = p.grad.float() if master.grad is None else master.grad.add_(p.grad)
                p.grad = None

    def step(self) -> float:
        """Clip and update. Returns the gradient's norm before clipping; if that is not finite, nothing is updated."""
        gradients = [master.grad for master in self.masters.values() if master.grad is not None]
        norm = nn.utils.get_total_norm(gradients)
        if math.isfinite(norm):
            if self.clip:
                nn.utils.clip_grads_with_norm_(self.masters.values(), self.clip, norm)
            self.optimizer.step()
            self.publish()
        self.optimizer.zero_grad()
        return float(norm)

    @torch.no_grad()
    def publish(self) -> None:
        for p, master in self.masters.items():
            if master is not p:
                p.copy_(master)

    def on_first(self, job: Callable[[], Value]) -> Value:
        """Run a job on rank 0 while the others wait, and give all of them its result."""
        result: Any = job() if self.rank == 0 else None
        return from_all(result)[0]

    def whole(self, parameters: Iterable[nn.Parameter]) -> AbstractContextManager:
        """Inside this, the parameters are not sharded. All ranks must enter."""
        return nullcontext()

    def save(self, folder: Path) -> None:
        tensors = {}
        for i, master in enumerate(self.masters.values()):
            tensors[f"{i}.weight"] = master.detach()
            tensors |= {f"{i}.{key}": value for key, value in self.optimizer.state[master].items()}
        save_file(tensors, folder / "optimizer.safetensors")

    def load(self, folder: Path) -> None:
        state: dict[int, dict[str, Tensor]] = {i: {} for i in range(len(self.masters))}
        for name, tensor in load_file(folder / "optimizer.safetensors").items():
            number, key = name.split(".")
            state[int(number)][key] = tensor.clone()  # off the file, which the next checkpoint removes
        for i, master in enumerate(self.masters.values()):
            master.data.copy_(state[i].pop("weight"))
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state})
        self.publish()

    def stop_requested(self) -> bool:
        """Whether the run was told to stop in some way other than by a signal to this process."""
        return False
