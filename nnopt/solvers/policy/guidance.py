"""The paper's switch without its zigzag: gradient projection (Rosen, 1960), with momentum and an adaptive length.

    feasible:     d = the step nearest to  β (last step) − η ∇f / |∇f|  that meets the linearized limits
    infeasible:   d = the shortest step that meets them
    undefined:    d = halfway back to the last feasible design

Steps are in the unit box.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from nnopt.nlp.projection import project
from nnopt.problem.batches import either, normalized
from nnopt.problem.limits import Limits
from nnopt.problem.ranking import Evaluation

MOMENTUM = 0.9  # β, only while the objective falls
# η is multiplied by these after a better design, a worse one, and an infeasible one, which says little about η.
GROWTH, SHRINKAGE, DRIFT = 1.3, 0.4, 0.97
LARGEST_RATE = 1e3  # against overflow
LONGEST_MOVE = 0.3  # of the box, beyond which linearized limits say little
# A step aims inside an inequality by these shares of its excess and of its scale, lest curvature or rounding undo it.
OVERSHOOT, CLEARANCE = 0.01, 1e-12
GAIN = 1e-10  # the share of the objective that counts as progress


class Pace(NamedTuple):
    """What each network remembers of its last feasible design."""

    unit: Tensor  # (F, n), NaN before the first
    objective: Tensor
    rate: Tensor  # η
    idle: Tensor  # steps since it last made progress

    @staticmethod
    def fresh(like: Tensor, rate: float) -> Pace:
        zero = torch.zeros_like(like[0])
        return Pace(torch.full_like(like, math.nan), zero + math.inf, zero + rate, zero)


def guided_move(limits: Limits, found: Evaluation, jacobian: Tensor, unit: Tensor, pace: Pace) -> tuple[Tensor, Pace]:
    """The step (F, n) from designs `unit` (F, n), with their Jacobian (1 + M, F, n)."""
    feasible = found.feasible
    better = feasible & (found.objective < pace.objective)
    rate = pace.rate * torch.where(better, GROWTH, torch.where(feasible, SHRINKAGE, DRIFT))
    last_step = (unit - pace.unit).nan_to_num(nan=0.0)
    wish = (MOMENTUM * last_step * better - rate * normalized(jacobian[0])) * feasible
    residuals, scale = found.residuals.nan_to_num(nan=0.0), found.scale.nan_to_num(nan=0.0)  # of undefined designs
    inward = (OVERSHOOT * residuals.clamp(min=0) + CLEARANCE * scale) * ~limits.equality
    move = project(wish, residuals + inward, jacobian[1:], limits.equality, -unit, 1 - unit)
    move = move * (LONGEST_MOVE / move.abs().amax(0)).clamp(max=1)

    gained = feasible & (found.objective < pace.objective - GAIN * found.objective.abs())
    remembered = either(feasible, pace._replace(unit=unit, objective=found.objective), pace)
    pace = remembered._replace(rate=rate.clamp(max=LARGEST_RATE), idle=(pace.idle + 1) * ~gained)
    return torch.where(found.defined, move, -last_step / 2), pace
