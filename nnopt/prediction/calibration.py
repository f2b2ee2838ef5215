"""Fitting the online steps to a trained network: which heads to keep and try, and the plane of equalities."""

from dataclasses import replace

import torch
from torch import Tensor

from nnopt.prediction.labels import Labeler, Labels
from nnopt.prediction.networks import Networks
from nnopt.problem.batches import take

# A head or a place on the shortlist is kept if it brings the best design nearer by this share of the box.
NEARER = 0.003
PLANE_PARAMETERS = 1024  # beyond this, fitting a plane takes longer than the rest of a short training


def with_heads(networks: Networks, heads: Tensor) -> Networks:
    """Only these heads, in this order."""
    *layers, last = networks.stacks[0]
    weight, bias = (part.unflatten(0, (-1, networks.heads))[:, heads].flatten(0, 1) for part in last)
    return replace(networks, stacks=[[*layers, (weight, bias)]], heads=len(heads), shortlist=len(heads))


def calibrate(labeler: Labeler, networks: Networks, held: Labels, prune: bool) -> Networks:
    """On labels that were `held` out of training. With too few of them, nothing is cut."""
    space = labeler.evaluator.space
    target = space.to_unit(held.x)[:, None]
    distances = (networks.by_head(held.parameters)[: space.size].clamp(0, 1) - target).abs().amax(0)
    if held.size >= 20:
        networks = replace(networks, precision=float(distances.amin(0).quantile(0.8).clamp(1e-4, 0.05)))
    if networks.heads > 1 and held.size >= 200:
        if prune:
            networks = with_heads(networks, distances.argmin(0).unique())
        ranked = networks.shortlisted(networks(held.parameters), networks.heads)[: space.size].unflatten(
            1, (networks.heads, -1)
        )
        reached = (ranked.clamp(0, 1) - target).abs().amax(0).cummin(0).values
        # Held-out labels are few, so one more head than they ever needed is kept for safety.
        needed = int((reached > reached[-1] + NEARER).any(1).sum()) + 1
        networks = replace(networks, shortlist=min(networks.heads, needed + (needed > 1)))
    return networks


def find_plane(labeler: Labeler, labels: Labels) -> Tensor | None:
    """The projection onto the linear equalities, if their offsets are linear in the parameters too."""
    evaluator, traits, space = labeler.evaluator, labeler.evaluator.traits, labeler.evaluator.space
    count, inputs = traits.limits.linear_equalities, len(labels.parameters) + 1
    if traits.slopes is None or not count or len(space.stepped) or inputs > PLANE_PARAMETERS:
        return None
    # At one fixed design, the residuals vary with the parameters alone.
    parameters = labeler.evaluator.parameter_space.from_unit(labeler.uniform(inputs - 1, 2 * inputs + 8))
    x = take(labels.x, labeler.pick(1, parameters.shape[1]))
    if labeler.used + x.shape[1] > labeler.allowance.budget / 2:
        return None
    labeler.used += x.shape[1]
    residuals = traits.limits.judge(evaluator.values(x, parameters)).residuals[-count:]
    slopes = space.widened(traits.slopes[-count:])
    offsets, basis = residuals - slopes @ x, torch.cat([parameters, torch.ones_like(x[:1])])
    sizes = basis.abs().amax(1, keepdim=True).clamp(min=1e-300)
    fitted = offsets @ torch.linalg.pinv(basis / sizes) / sizes.T
    if not (
        (fitted @ basis - offsets).abs() <= 1e-11 * (slopes.abs() @ x.abs() + offsets.abs()).amax(1, keepdim=True)
    ).all():
        return None
    inverse: Tensor = space.width * torch.linalg.pinv(slopes * space.width.T)
    return torch.cat([torch.eye(space.size, dtype=x.dtype, device=x.device) - inverse @ slopes, -inverse @ fitted], 1)
