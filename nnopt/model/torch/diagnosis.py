"""What a torch model's first evaluation shows of it: the mistakes in it, and the derivatives that it has."""

import torch
from torch import Tensor

from nnopt.model.probing import noise
from nnopt.model.torch.autodiff import pull_back
from nnopt.model.torch.guard import USE_SIMULATOR
from nnopt.model.torch.model import TorchModel
from nnopt.problem.batches import median

SINGLE_ROUNDING = 1e-4  # by which two ways to one number may differ, if part of the model is in float32
# A difference over this share of the box may be off by these shares of the slopes and the value, and this many bends.
STEP, SLOPE_ERROR, VALUE_ERROR, BENDS = 1e-4, 1e-3, 1e-6, 3
# A Hessian counts as diagonal if it is so this closely, and has enough variables for that to save anything.
DIAGONAL, SEPARABLE_FROM = 1e-9, 9


def check_rows(
    model: TorchModel, x: Tensor, parameters: Tensor, values: Tensor, at: Tensor, extremes: Tensor | None
) -> None:
    """Evaluates the designs `at` again beside two extreme ones, and then each of those two alone.

    A reduction over the batch, such as p.max() or (p > 5).any(), differs between them if it ever can.
    """
    ends = torch.stack(x.aminmax(dim=1), 1)
    for rows in model.space.permutations:
        ends[rows] = x[rows, :2]
    extremes = parameters[:, :2] if extremes is None else extremes
    with torch.no_grad():
        together = model.values(torch.cat([x[:, at], ends], 1), torch.cat([parameters[:, at], extremes], 1))
        alone = [model.values(ends[:, [side]], extremes[:, [side]]) for side in (0, 1)]
    if mismatch := model.facts.limits.first_mismatch(torch.cat([values[:, at], *alone], 1), together, SINGLE_ROUNDING):
        raise ValueError(
            f"the model mixes rows, or is random: for one design in two batches, {mismatch}. Reduce over the last axis "
            "only (x.sum(-1), not x.sum()), and use torch.where for `if`. A random model belongs in a Simulator with "
            "a seed"
        )


def check_gradients(
    model: TorchModel, x: Tensor, parameters: Tensor, functions: Tensor, leaf: Tensor, at: Tensor
) -> None:
    """Compares derivatives with differences along one direction, where both differences agree."""
    space, limits = model.space, model.facts.limits
    step = torch.zeros_like(x)
    step[space.free] = STEP * (0.5 + noise(leaf.shape, 1, x.device)) * space.extent(x)[space.free]
    ahead, behind = (
        limits.judge(model.values((x + side * step)[:, at], parameters[:, at]).detach()).functions for side in (1, -1)
    )
    base = functions.detach()[:, at]
    terms = (model.jacobian(functions, leaf) * step[space.free])[..., at]
    error = ((ahead - behind) / 2 - terms.sum(1)).abs()
    explained = SLOPE_ERROR * terms.abs().sum(1) + BENDS * (ahead + behind - 2 * base).abs() + VALUE_ERROR * base.abs()
    for row in ((error > explained).sum(1) >= 2).nonzero()[:1, 0].tolist():
        name = limits.sides[row - 1].label if row else limits.objective_name
        raise ValueError(
            f"the model cuts the gradient of {name!r}, as .detach(), NumPy or torch.no_grad() do. {USE_SIMULATOR}"
        )


def check_linear(name: str, output: Tensor, leaf: Tensor, parameters: Tensor) -> None:
    """A random mix of its elements must have one gradient everywhere, which nothing changes."""
    if not output.requires_grad:
        return
    mix = noise((len(output), 1), 2, leaf.device).expand_as(output)
    (gradient,) = torch.autograd.grad(output, leaf, mix, create_graph=True, materialize_grads=True)
    typical = median(gradient.detach(), 1)[:, None]
    varies = ((gradient - typical).abs() > VALUE_ERROR * typical.abs()).any()
    if gradient.requires_grad and not varies:
        # Coefficients that depend on a parameter look constant while only one instance is in sight.
        mixed = (gradient * noise(leaf.shape, 3, leaf.device)).sum()
        for part in torch.autograd.grad(mixed, [leaf, parameters], retain_graph=True, materialize_grads=True):
            varies |= part.nan_to_num().any()
    if varies:
        raise ValueError(f"linear= names {name!r}, but a coefficient there changes with the variables or parameters")


def inspect_derivatives(functions: Tensor, leaf: Tensor) -> tuple[int, bool]:
    """The order up to which autograd works in the ways that `differentiate` uses, and whether Hessians are diagonal."""
    if not functions.requires_grad:
        return 2, False
    weights, direction = noise(functions.shape, 2, leaf.device), noise(leaf.shape, 3, leaf.device)
    try:
        torch.autograd.grad(functions, leaf, weights, retain_graph=True, materialize_grads=True)
    except RuntimeError:  # such as x // 2
        return 0, False
    try:
        pull_back(functions, [leaf], torch.stack([weights, weights]))
        dual = weights.clone().requires_grad_()
        (gradient,) = torch.autograd.grad(functions, leaf, dual, create_graph=True, materialize_grads=True)
        slopes, products = pull_back(gradient, [dual, leaf], torch.stack([torch.ones_like(leaf), direction]))
    except RuntimeError, TypeError:  # such as torch.cdist, or a backward pass written in NumPy
        return 1, False
    # A backward pass that leaves PyTorch without complaint loses its part of the slopes.
    forward, backward = slopes[1] * weights, gradient.detach() * direction
    if (
        (forward.sum(0) - backward.sum(0)).abs() > SINGLE_ROUNDING * (forward.abs().sum(0) + backward.abs().sum(0))
    ).any():
        return 1, False
    return 2, len(leaf) >= SEPARABLE_FROM and torch.allclose(products[0] * direction, products[1], DIAGONAL, 0)
