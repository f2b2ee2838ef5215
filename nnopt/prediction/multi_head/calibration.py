"""Fitting the online rule to a trained network: which heads to keep and try, and the plane of equalities."""

from dataclasses import replace

import torch
from torch import Tensor

from nnopt.prediction.labels import Labels
from nnopt.prediction.multi_head.heads import Heads
from nnopt.prediction.training import Training
from nnopt.problem.batches import take
from nnopt.problem.space import Space

# Held-out labels that it takes to measure the precision, and to judge the heads.
FOR_PRECISION, FOR_HEADS = 20, 100
USUAL, FINEST, COARSEST = 0.8, 1e-4, 0.05  # the precision is this quantile of the misses, within these ends
NEARER = 0.003  # a place on the shortlist is kept if it brings the best design nearer by this share of the box
PLANE_PARAMETERS = 1024  # beyond this, fitting a plane takes longer than the rest of a short training
SPARE_POINTS = 8  # beyond twice the unknowns of a plane, to see that it is one
FLAT = 1e-11  # the share of its terms by which a plane may be off


def calibrate(space: Space, heads: Heads, held: Labels, prune: bool) -> Heads:
    """On labels that were `held` out of training. With too few of them, nothing is cut."""
    if held.size < FOR_PRECISION:
        return heads
    nearest, winner = heads.misses(space, heads.outputs(held.parameters), held.x).min(0)
    heads = replace(heads, precision=float(nearest.quantile(USUAL).clamp(FINEST, COARSEST)))
    if heads.heads == 1 or held.size < FOR_HEADS:
        return heads
    if prune:
        heads = heads.only(winner.unique())
    ranked = heads.ranked(held.parameters, heads.heads).unflatten(1, (heads.heads, -1))
    reached = heads.misses(space, ranked, held.x).cummin(0).values
    needed = int((reached > reached[-1] + NEARER).any(1).sum()) + 1
    # Held-out labels are few, so where the first head is not always enough, one more than they needed is kept.
    return replace(heads, shortlist=1 if needed == 1 else min(heads.heads, needed + 1))


def find_plane(training: Training, labels: Labels) -> Tensor | None:
    """The projection onto the linear equalities A x + b(p) = 0, if their offsets b are linear in the parameters too."""
    facts, space, sampler, budget = training.model.facts, training.space, training.sampler, training.budget
    count, unknowns = facts.limits.linear_equalities, training.inputs + 1
    if facts.slopes is None or not count or len(space.stepped) or unknowns > PLANE_PARAMETERS:
        return None
    # At one fixed design, the residuals vary with the parameters alone.
    parameters = sampler.space.from_unit(sampler.uniform(training.inputs, 2 * unknowns + SPARE_POINTS))
    x = take(labels.x, sampler.pick(1, parameters.shape[1]))
    if budget.used + x.shape[1] > budget.calls / 2:
        return None
    slopes = space.widened(facts.slopes[-count:])
    offsets = training.labeler.judge(x, parameters).residuals[-count:] - slopes @ x
    basis = torch.cat([parameters, torch.ones_like(x[:1])])
    sizes = basis.abs().amax(1, keepdim=True).clamp(min=1e-300)
    fitted = offsets @ torch.linalg.pinv(basis / sizes) / sizes.T
    terms = (slopes.abs() @ x.abs() + offsets.abs()).amax(1, keepdim=True)
    if not ((fitted @ basis - offsets).abs() <= FLAT * terms).all():
        return None
    inverse: Tensor = space.span * torch.linalg.pinv(slopes * space.span.T)
    return torch.cat([torch.eye(space.size, dtype=x.dtype, device=x.device) - inverse @ slopes, -inverse @ fitted], 1)
