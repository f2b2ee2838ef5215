"""Teaching a trained network the limits' multipliers, which give refinement its Hessian and the rows that bind.

The last hidden layer already bends where the optimum does, so a ridge regression on it is enough. An inequality's
multiplier y and slack s are never both positive, and one output stands for the two: y − c·s, whose sign tells which.
"""

import torch
from torch import Tensor

from nnopt.prediction.labels import Labels
from nnopt.prediction.multi_head.heads import Heads, Prices
from nnopt.problem.batches import median
from nnopt.problem.limits import Limits
from nnopt.problem.space import Space

RIDGE = 1e-7  # of the features' mean square, for each label
FEWEST, MOST = 8, 20_000  # labels


def priced(heads: Heads, space: Space, limits: Limits, labels: Labels) -> Heads:
    """Each head learns from the labels that it is nearest to."""
    labels = labels.where(labels.multipliers.isfinite().all(0)).part(slice(-MOST, None))
    if labels.size < FEWEST:
        return heads
    rows, targets = _targets(limits, labels)
    features = heads.network.features(heads.network.inputs(labels.parameters)).double().nan_to_num()
    winner = heads.misses(space, heads.outputs(labels.parameters), labels.x).argmin(0)
    fits = []
    for head in range(heads.heads):
        own = winner == head if (winner == head).sum() >= FEWEST else torch.ones_like(labels.feasible)
        fits.append(_regression(features[:, own], targets[:, own]))
    return heads.with_prices(Prices(rows, len(labels.multipliers)), torch.stack(fits, 1).float())


def _targets(limits: Limits, labels: Labels) -> tuple[Tensor, Tensor]:
    """The rows that ever bind, and y − c·s for each, where c gives both parts the same mean."""
    y, slack = limits.complementary(labels.values, labels.multipliers, labels.magnitudes())
    count = (slack == 0).sum(1, keepdim=True)
    weight = (y.sum(1, keepdim=True) / count) / (slack.sum(1, keepdim=True) / (labels.size - count))
    rows = count[:, 0].nonzero()[:, 0]
    return rows, (y - weight.nan_to_num(nan=0.0, posinf=0.0) * slack)[rows]


def _regression(features: Tensor, targets: Tensor) -> Tensor:
    """(targets, features + 1): the weights, and then the bias.

    Multipliers soar where a case is barely feasible. Such labels count for less, so that the errors are relative ones.
    """
    usual = median(targets.abs(), 1)[:, None] + 0.01 * targets.abs().mean(1, keepdim=True) + 1e-300
    shares = 1 / (1 + (targets / usual).square().sum(0) / max(1, len(targets)))
    shares /= shares.sum()
    middle, mean = (features @ shares)[:, None], (targets @ shares)[:, None]
    weighted = (features - middle) * shares
    gram = weighted @ (features - middle).T
    gram.diagonal().add_(RIDGE * gram.diagonal().mean() + 1e-30)
    weight = torch.linalg.solve(gram, weighted @ (targets - mean).T).T
    return torch.cat([weight, mean - weight @ middle], 1)
