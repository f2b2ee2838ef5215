"""Learning from the objective and the violation themselves: the policy's rule, with parameters as its state.

    loss = f / |f|  +  Σ ν max(0, g / size of g)

This is an exact penalty, with no weight left to tune: each limit's ν rises or falls until the limit is broken in a set
share of the instances where it binds. A head's *retreat* learns the same loss with tighter limits and a higher ν.
"""

import torch
from torch import Tensor

from nnopt.prediction.labeling import Labeler
from nnopt.prediction.labels import Labels
from nnopt.prediction.multi_head.heads import Heads
from nnopt.problem.batches import finite, median

# The share of bold designs that may need repair. Fewer would cost objective in all the others. It is divided among
# the limits that bind, but each gets at least the second share of its cases, and counts as binding in the third.
BROKEN, LEAST_BROKEN, LEAST_BINDING = 0.15, 0.06, 0.004
BINDING = 1e-6  # of a limit's size
# A retreat aims this many typical violations inside, and is penalized this many times harder.
CAUTION_MARGIN, CAUTION_PENALTY = 10.0, 20.0
FIRST_DEPTH, DEPTH_RATE = 1e-3, 0.1  # of the running mean that is a typical violation
# An equality is always missed a little. Its penalty rises while the misses favor one side by more than this.
LOPSIDED = 0.2
# ν ← ν exp(ADAPTATION × (share / allowed share − 1)), with the bracket capped, and ν within its ends.
ADAPTATION, FASTEST_RISE = 0.01, 3
FIRST_PENALTY, LEAST_PENALTY, MOST_PENALTY = 2.0, 1e-2, 1e3
INSET = 1e-9  # of the box, which makes the gradient independent of how `clamp` treats its ends
OUTLIER = 30  # a gradient longer than this many times the mean is clipped, lest it swamp the rest


class DirectLoss:
    def __init__(self, labeler: Labeler, heads: Heads, labels: Labels) -> None:
        model = labeler.model
        self.labeler, self.heads, self.space = labeler, heads, model.space
        self.limits = limits = model.facts.limits
        found = limits.judge(labels.values)
        self.sizes = (median(found.scale, 1) + limits.typical[limits.value_rows])[:, None]  # (M, 1)
        self.least_objective = labels.magnitudes().min()
        binding = (found.residuals.abs() < BINDING * self.sizes).double().mean(1, keepdim=True)
        self.inequality = ~limits.equality
        share = (BROKEN / (binding * self.inequality).sum()).clamp(LEAST_BROKEN, BROKEN)
        self.allowed = torch.where(self.inequality, share * binding.clamp(min=LEAST_BINDING), LOPSIDED)
        self.penalty = torch.full_like(self.sizes, FIRST_PENALTY)
        self.least_penalty = self.penalty.masked_fill(self.inequality, LEAST_PENALTY)
        self.depth = torch.full_like(self.sizes, FIRST_DEPTH)

    def gradient(self, unit: Tensor, parameters: Tensor) -> tuple[Tensor, Tensor]:
        """The loss's gradient by `unit`, and the mean violation.

        `unit` (D, B + C) holds a bold design for each of B parameter sets, then cautious ones for the first C.
        """
        count = parameters.shape[1]
        parameters = torch.cat([parameters, parameters[:, : unit.shape[1] - count]], 1)
        with torch.enable_grad():
            inside = unit.double().clamp(INSET, 1 - INSET).requires_grad_()
            found = self.labeler.judge(self.heads.designs(self.space, inside, parameters), parameters)
            bold, cautious = (self.limits.excess(found.residuals) / self.sizes).tensor_split([count], 1)
            objective = found.objective / found.objective.detach().abs().clamp(min=self.least_objective)
            caution = CAUTION_PENALTY * self.inequality * (cautious + CAUTION_MARGIN * self.depth).relu()
            loss = objective.sum() + (self.penalty[:, 0] * (bold.relu().sum(1) + caution.sum(1))).sum()
            gradient = torch.zeros_like(inside)
            if loss.requires_grad:
                (gradient,) = torch.autograd.grad(loss, inside, materialize_grads=True)
        violation = finite(bold.detach()).relu()
        self._adapt(violation, found.residuals.detach()[:, :count])
        # Beyond a bound only a pull back inside counts.
        gradient = finite(gradient).where((unit - inside).sign() * gradient >= 0, 0)
        for part in gradient.tensor_split([count], 1):
            norms = part.square().sum(0).sqrt()
            part *= (OUTLIER * norms.mean() / (norms + 1e-300)).clamp(max=1)
        return gradient.float(), violation.sum(0).mean()

    def _adapt(self, violation: Tensor, residuals: Tensor) -> None:
        """From the bold designs, (M, B)."""
        broken = (violation > 0).double().mean(1, keepdim=True)
        lopsided = finite(residuals.sign()).mean(1, keepdim=True).abs()
        error = (broken.where(self.inequality, lopsided) / self.allowed - 1).clamp(max=FASTEST_RISE)
        self.penalty = (self.penalty * (ADAPTATION * error).exp()).clamp(max=MOST_PENALTY).maximum(self.least_penalty)
        self.depth += DEPTH_RATE * (violation.mean(1, keepdim=True) - broken * self.depth)
