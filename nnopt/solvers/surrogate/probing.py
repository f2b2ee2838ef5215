"""Calls that are made to learn rather than to gain, and the doubt that a step allows for."""

import torch
from torch import Tensor

from nnopt.nlp.projection import project
from nnopt.solvers.surrogate import discrete
from nnopt.solvers.surrogate.features import Features
from nnopt.solvers.surrogate.fit import Calls, Fit
from nnopt.solvers.surrogate.merit import Merit
from nnopt.solvers.surrogate.process import Mean
from nnopt.solvers.surrogate.region import TrustRegion
from nnopt.solvers.surrogate.stepping import Steps

DIRECTIONS = 8  # for each coordinate, among which the least known are picked
LONGEST_SHIFT = 0.3  # of the radius, by which a step is moved inside the limits


def normal(random: torch.Generator, *shape: int) -> Tensor:
    return torch.randn(shape, generator=random, dtype=torch.float64, device="cpu")


def _stepped(features: Features, x: Tensor, center: Tensor, steps: Tensor) -> Tensor:
    """Each step is turned back in any coordinate in which it would leave the box."""
    center = center[: features.real].clamp(0, 1)
    return features.moved(x, (center + steps).where((center + steps - 0.5).abs() <= 0.5, center - steps))


def first_steps(
    features: Features, calls: Calls, center: int, radius: float, count: int, random: torch.Generator
) -> Tensor:
    """From the center, in the directions that the calls so far span the least."""
    x, real = (
        discrete.mutated(features, calls.x[:, center, None].repeat(1, count), 1.0, random, every=True),
        features.real,
    )
    if not real:
        return x
    apart = torch.cat([(calls.places - calls.places[center])[:, :real], 1e-3 * normal(random, real, real)])
    directions = torch.cat([torch.linalg.svd(apart, full_matrices=False).Vh.flip(0), normal(random, count, real)])[
        :count
    ]
    return _stepped(features, x, calls.places[center], radius * directions / directions.norm(dim=1, keepdim=True))


def least_known(
    fit: Fit,
    features: Features,
    region: TrustRegion,
    merit: Merit,
    center: Tensor,
    count: int,
    random: torch.Generator,
    share: float = 1.0,
) -> Tensor:
    """Designs this `share` of the way to the region's edge, where the merit is the most in doubt."""
    directions = normal(random, DIRECTIONS * features.real + count, features.real)
    steps = share * directions / directions.norm(dim=1, keepdim=True) @ region.axes()[:, : features.real]
    x = _stepped(features, center.repeat(1, len(steps)), features(center)[0], steps)
    return x[:, merit(fit, fit.moments(features(x))[1]).topk(count).indices]


def tilts(fit: Fit, region: TrustRegion, center: Tensor, count: int, random: torch.Generator) -> Tensor:
    """(K, count, F): draws of how each function's slope, across the radius, may differ from the fit's."""
    axes = region.axes()
    inward, real = torch.where(axes @ (center - 0.5) > 0, -0.5, 0.5), len(axes)
    both = fit.process.covariance(fit.at(torch.cat([center[None], center + inward[:, None] * axes])))
    values, vectors = torch.linalg.eigh(both[:, 1:, 1:] - both[:, :1, 1:] - both[:, 1:, :1] + both[:, :1, :1])
    changes = (vectors * values.relu().sqrt()[:, None]) @ normal(random, len(both), real, count)
    return changes.mT / inward @ region.metric[:real, :real]  # type: ignore[no-any-return]


def inside(fit: Fit, steps: Steps, equality: Tensor, radius: float, real: int) -> Tensor:
    """The steps' ends, moved inside each inequality by the fit's doubt there, so that most of them are feasible."""
    places, reach = steps.places, radius / fit.scale
    if not len(equality):
        return places
    doubt = fit.moments(places)[1].hypot(fit.process.noise[:, None]).clamp(max=LONGEST_SHIFT * reach)
    residuals = steps.functions[1:] + (doubt[1:] + 1e-9) * ~equality[:, None]
    gradients = (Mean(fit.process)(fit.at(places))[1][1:] @ fit.metric[:, :real]).mT * reach
    low, high = (((end - places[:, :real].T) / radius).clamp(-LONGEST_SHIFT, LONGEST_SHIFT) for end in (0, 1))
    held = (low == 0) | (high == 0)  # by the search, on a bound
    shift = project(0 * low, residuals, gradients * ~held, equality[:, None], low, high) * steps.met
    return places + torch.nn.functional.pad(radius * shift.T, (0, places.shape[1] - real))
