"""Attention in Qwen's vision tower, with one call for all the windows of a length.

The stock tower makes a call for each window of 8 x 8 patches: thousands a batch, each too small to keep a GPU busy.

Shapes: P patches of all the images, end to end; W windows of one length.
"""

from collections import defaultdict
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface


def batch_windows(qwen: Any) -> None:
    """Through two public hooks: transformers' for an attention function, and torch's for a module's arguments."""
    AttentionInterface.register("by_windows", attend)
    qwen.set_attn_implementation({"vision_config": "by_windows"})
    for block in qwen.model.visual.blocks:
        block.attn.register_forward_pre_hook(pass_windows_on, with_kwargs=True)


def pass_windows_on(_: nn.Module, args: tuple, options: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    """The stock layer is told of one large window, and hands the real boundaries on to `attend`."""
    boundaries = options.get("boundaries") or options["cu_seqlens"].tolist()  # a model may have been wrapped twice
    return args, options | {"cu_seqlens": torch.tensor([0, boundaries[-1]]), "boundaries": boundaries}


def attend(_: nn.Module, q: Tensor, k: Tensor, v: Tensor, boundaries: list[int], **options: Any) -> tuple[Tensor, None]:
    """Three times (1, heads, P, width) -> (1, P, heads, width)."""
    starts = defaultdict(list)
    for start, end in pairwise(boundaries):
        starts[end - start].append(start)
    output = torch.empty_like(q[0])
    for length, firsts in starts.items():
        patches = (torch.tensor(firsts)[:, None] + torch.arange(length)).to(q.device, non_blocking=True)  # (W, length)
        query, key, value = (x[0][:, patches].transpose(0, 1) for x in (q, k, v))  # (W, heads, length, width)
        output[:, patches] = F.scaled_dot_product_attention(query, key, value, scale=options["scaling"]).transpose(0, 1)
    return output.transpose(0, 1)[None], None
