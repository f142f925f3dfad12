"""`--head similarity`, which is not in the paper: a ReGFormer that starts by looking where the image is like the step.

The paper's head starts at random, and must learn from the boxes alone which words go with which pixels. The language
model's own states already pair them up, so this head starts from those. It helps when photos are few.

Shapes: B examples, T latent steps, n visual tokens, d the backbone's width, d_r this head's width.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from regformer import Facts, ReGFormer


class SimilarityReGFormer(ReGFormer):
    @torch.no_grad()
    def __init__(self, d: int, relations: int, d_r: int) -> None:
        """Eq. 4's score starts as z · v / √d_r, or as much of it as d_r dimensions hold. Training unties the maps."""
        super().__init__(d, relations, d_r)
        self.W_v.weight.copy_(nn.init.orthogonal_(self.W_z.weight))
        for W in (self.W_qs, self.W_qo, self.W_K):
            nn.init.eye_(W.weight)

    def forward(self, z: Tensor, v: Tensor, mask: Tensor) -> Facts:
        """Both sides go in at unit size, and v without what all of an example's tokens share. v is 0 on padding."""
        mean = v.float().sum(1, keepdim=True) / mask.sum(1).clamp(min=1)[:, None, None]  # (B, 1, d)
        z, v = (F.rms_norm(h, h.shape[-1:], eps=1e-6).to(z) for h in (z.float(), v - mean))
        return super().forward(z, v, mask)
