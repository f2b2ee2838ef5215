"""Learning from the objective and the violation themselves: the policy's rule, with parameters as its state.

No weight is left to tune. Each limit's penalty rises or falls until the limit is broken in a set share of
the instances where it binds.
"""

import torch
from torch import Tensor

from nnopt.prediction.labels import Labeler, Labels, magnitudes
from nnopt.prediction.networks import Networks

# The share of bold designs that may need repair. Fewer would cost objective in all the others.
BROKEN = 0.15
# A retreat aims this many typical violations inside, and is penalized this many times harder.
CAUTION_MARGIN, CAUTION_PENALTY = 10.0, 20.0
# An equality is always missed a little. Its penalty rises while the misses favor one side by more than this.
LOPSIDED = 0.2
ADAPTATION = 0.01


class DirectLoss:
    def __init__(self, labeler: Labeler, networks: Networks, labels: Labels) -> None:
        self.labeler, self.networks = labeler, networks
        self.limits = limits = labeler.evaluator.traits.limits
        found = limits.judge(labels.values)
        self.unit = (found.scale.median(1).values + limits.typical[limits.value_rows])[:, None]
        self.floor = magnitudes(labels).min()
        binding = (found.residuals.abs() < 1e-6 * self.unit).double().mean(1, keepdim=True)
        self.inequality = ~limits.equality
        share = (BROKEN / (binding * self.inequality).sum()).clamp(0.06, BROKEN)
        self.allowed = torch.where(self.inequality, share * binding.clamp(min=0.004), LOPSIDED)
        self.penalty = torch.full_like(self.unit, 2.0)
        self.least_penalty = self.penalty.masked_fill(self.inequality, 1e-2)
        self.depth = torch.full_like(self.unit, 1e-3)  # the mean of a limit's violations

    def gradient(self, unit: Tensor, parameters: Tensor) -> tuple[Tensor, Tensor]:
        """The loss's gradient by `unit`, and the mean violation.

        `unit` (D, B + C) holds a bold design for each of B parameter sets, then cautious ones for the first C.
        """
        evaluator, limits, count = self.labeler.evaluator, self.limits, parameters.shape[1]
        parameters = torch.cat([parameters, parameters[:, : unit.shape[1] - count]], 1)
        self.labeler.used += unit.shape[1]
        with torch.enable_grad():
            # Staying a hair inside makes the gradient independent of how `clamp` treats its ends.
            inside = unit.double().clamp(1e-9, 1 - 1e-9).requires_grad_()
            found = limits.judge(
                evaluator.values(self.networks.designs(evaluator.space, inside, parameters), parameters)
            )
            bold, cautious = (limits.excess(found.residuals) / self.unit).tensor_split([count], 1)
            objective = found.objective / found.objective.detach().abs().clamp(min=self.floor)
            caution = CAUTION_PENALTY * self.inequality * (cautious + CAUTION_MARGIN * self.depth).relu()
            loss = objective.sum() + (self.penalty[:, 0] * (bold.relu().sum(1) + caution.sum(1))).sum()
            (gradient,) = (
                torch.autograd.grad(loss, inside, materialize_grads=True) if loss.requires_grad else (0 * inside,)
            )
        violation = bold.detach().nan_to_num(0, 0, 0).relu()
        broken = (violation > 0).double().mean(1, keepdim=True)
        sides = found.residuals.detach()[:, :count].sign().nan_to_num(0).mean(1, keepdim=True).abs()
        change = (ADAPTATION * (broken.where(self.inequality, sides) / self.allowed - 1).clamp(max=3)).exp()
        self.penalty = (self.penalty * change).clamp(max=1e3).maximum(self.least_penalty)
        self.depth += 0.1 * (violation.mean(1, keepdim=True) - broken * self.depth)
        # Beyond a bound only a pull back inside counts. Outliers are clipped, lest they swamp the rest.
        gradient = gradient.nan_to_num(0, 0, 0).where((unit - inside).sign() * gradient >= 0, 0)
        for part in gradient.tensor_split([count], 1):
            norms = part.square().sum(0).sqrt()
            part *= (30 * norms.mean() / (norms + 1e-300)).clamp(max=1)
        return gradient.float(), violation.sum(0).mean()
