"""The policy's noise layer, which shapes the spread of its actions:  action = center + width · A ε,  ε ~ N(0, I).

It learns by the natural gradient of the expected reward (Wierstra and others, Natural evolution strategies, 2014), with
an action's rank as its reward. With weights w that fall with the rank and are negative in the worse half,

    step   = Σ w⁺ ε
    path   ← (1 − c) path + √(c (2 − c)) step / |step expected by chance|
    center ← center + width · A step
    A      ← A (I + c₁ (path pathᵀ − I) / 2 + cμ Σ w (ε εᵀ − I) / 2)
    width  ← width · exp(c (|path| / E|ε| − 1) / damping)

This form of the update needs no factorization (Beyer and Sendhoff, Simplify your covariance matrix adaptation evolution
strategy, 2017). The weights and rates are those of Hansen's tutorial (arXiv 1604.00772).
"""

import math
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

WIDEST = 0.5  # of the box
FASTEST_GROWTH = 0.5  # of the width's logarithm in a step


class Rates(NamedTuple):
    """For K mirrored actions in F variables."""

    better: Tensor  # w⁺ (K,) by rank, which sum to 1
    worse: Tensor  # the negative weights
    chance: float  # the size of each element of `step` if the ranks are random
    path: float  # c
    rank_one: float  # c₁
    rank_many: float  # cμ
    damping: float


@lru_cache(64)
def rates(actions: int, size: int, full: bool, device: torch.device) -> Rates:
    with torch.inference_mode(False):
        raw = math.log((actions + 1) / 2) - torch.arange(1, actions + 1, dtype=torch.float64, device="cpu").log()
        better, worse = (part / part.sum() for part in (raw.clamp(min=0), raw.clamp(max=0)))
        mass = 1 / float(better.square().sum())
        faster = 1 if full else (size + 2) / 3  # a diagonal has fewer weights to learn
        path = (mass + 2) / (size + mass + 5)
        rank_one = faster * 2 / ((size + 1.3) ** 2 + mass)
        rank_many = min(1 - rank_one, faster * 2 * (mass - 1.75 + 1 / mass) / ((size + 2) ** 2 + mass))
        # The second bound keeps A from turning singular.
        negative = min(1 + rank_one / rank_many, 2 * (1 - rank_one - rank_many) / (size * rank_many))
        chance = math.sqrt(1 / mass - (1 - 1 / mass) / (actions - 1))  # mirrored actions cancel in part
        damping = 1 + path + 2 * max(0, math.sqrt((mass - 1) / (size + 1)) - 1)
        return Rates(better.to(device), (-negative * worse).to(device), chance, path, rank_one, rank_many, damping)


class Spread(NamedTuple):
    """One for each of N instances. Noise and actions are (N, K, F)."""

    center: Tensor  # (N, 1, F)
    width: Tensor  # (N, 1, 1), the largest deviation of any one variable
    layer: Tensor  # Aᵀ (N, F, F); or its diagonal (N, 1, F), which is a plain vector of widths
    path: Tensor  # (N, 1, F)

    @staticmethod
    def round(center: Tensor, width: Tensor | float, full: bool) -> Spread:
        zero = torch.zeros_like(center)
        layer = torch.diag_embed(zero[:, 0] + 1) if full else zero + 1
        return Spread(center, zero[..., :1] + width, layer, zero)

    @property
    def full(self) -> bool:
        return self.layer.shape[1] > 1

    def shaped(self, noise: Tensor) -> Tensor:
        return self.width * (noise @ self.layer if self.full else noise * self.layer)

    def rewarded(self, noise: Tensor, moving: float = 1.0, shaping: float = 1.0) -> Spread:
        """After actions whose noise is sorted with the best first. The center's and the layer's rates may be slowed."""
        size = noise.shape[2]
        rate = rates(noise.shape[1], size, self.full, noise.device)
        step = (rate.better @ noise)[:, None]
        path = torch.add((1 - rate.path) * self.path, step, alpha=math.sqrt(rate.path * (2 - rate.path)) / rate.chance)

        # Long noise would take too much away, so that the worse actions count as if of the usual length.
        weights = rate.better + rate.worse * size / noise.square().sum(2).clamp(min=1)
        rows = torch.cat([noise, path], 1)
        weights = torch.cat([rate.rank_many * weights, torch.full_like(weights[:, :1], rate.rank_one)], 1)
        weighted = rows * (shaping / 2 * weights[..., None])
        kept = 1 - shaping / 2 * (rate.rank_one + rate.rank_many * (1 + rate.worse.sum()))
        if self.full:
            layer = torch.baddbmm(kept * self.layer, weighted.mT, rows @ self.layer)
        else:
            layer = self.layer * (kept + (weighted * rows).sum(1, keepdim=True))
        scale = layer.square().sum(1, keepdim=True).amax(2, keepdim=True).sqrt()

        excess = path.norm(dim=2, keepdim=True) / (math.sqrt(size) * (1 - 1 / (4 * size))) - 1
        growth = (rate.path / rate.damping * excess).clamp(max=FASTEST_GROWTH).exp()
        width = (self.width * scale * growth).clamp(max=WIDEST)
        return Spread(self.center + moving * self.shaped(step), width, layer / scale, path)
