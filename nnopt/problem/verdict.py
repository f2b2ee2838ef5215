"""Whether a design meets a limit at or near zero, judged from that design alone.

Such a limit has no size of its own to be held to. It takes one from the *terms* that cancel in its output,

    terms = Σ |x_i ∂g/∂x_i|   over the variables' values,

so that the slack is a backward error (Higham, Accuracy and Stability of Numerical Algorithms, section 1.5): it is what
a change in the design's last few digits would make up. `Limits.zero_scale` turns terms into a scale, and caps it.
"""

import torch
from torch import Tensor

from nnopt.problem.batches import finite
from nnopt.problem.limits import ZERO_SHARE, Limits
from nnopt.problem.ranking import WORST_VIOLATION, Evaluation
from nnopt.problem.space import Space

# An element below this share of its vector's largest is rounding error about zero.
NEGLIGIBLE = 1e-14
FRACTION_BITS = 2**52 - 1  # of a float64
# Other code than the model's allows this share of the tolerance. The rest is for its rounding.
CAUTION = 0.9
VAST = torch.tensor(1e300, dtype=torch.float64, device="cpu")


def in_question(limits: Limits, found: Evaluation) -> Tensor:
    """(n,): whether a design exceeds a limit that may be near zero. Every other is rightly judged already."""
    ends = limits.ends(found.values).abs()
    return ((ends < limits.widest_zero) & (limits.excess(found.residuals) > limits.tolerance * ends)).any(0)


def verdict(limits: Limits, found: Evaluation, terms: Tensor | None) -> Evaluation:
    """`found`, judged on scales that owe nothing to the box. Terms (M, n) that are unknown count as 0."""
    if not limits.count:
        return found
    excess, ends = limits.excess(found.residuals), limits.ends(found.values).abs()
    scale = _scale(limits, found, terms)
    # How badly a limit is broken must not rest on its terms, which are measured only where they can decide.
    amount = excess.clamp(max=WORST_VIOLATION)
    broken_scale = torch.where(ends > 0, ends, amount / (amount + 2 * limits.tolerance))
    scale = torch.where(excess > limits.tolerance * scale, broken_scale, scale)
    if limits.problem.absolute:
        scale = torch.where(limits.absolute > 0, limits.measure(found.values)[1], scale)
    return limits.graded(found.values, found.residuals, scale)


def surely_feasible(limits: Limits, values: Tensor, terms: Tensor) -> Tensor:
    """(n,): a verdict for code that runs without the model. It is never looser than `verdict`, given no larger terms.

    Only comparisons judge, since ONNX's reductions pass over NaN.
    """
    fit = values[limits.objective_row].abs() < VAST
    if len(limits.unjudged):
        fit = fit & (values.index_select(0, limits.unjudged).abs() < VAST).all(0)
    if not limits.count:
        return fit
    ends = limits.ends(values)
    scale = ends.abs()
    if limits.ever_zero:  # the constant mask lets a trace drop what the other limits do not need
        near_zero = torch.tensor(limits.zero_sides, device=values.device)[:, None]
        scale = torch.where(near_zero, _scale_by_terms(limits, ends, terms, terms), scale)
    scale = limits.with_absolute(scale) if limits.problem.absolute else scale
    within = limits.excess(limits.measure(values)[0]) <= scale * (CAUTION * limits.tolerance)
    return fit & (within & (ends.abs() < VAST)).all(0)


def reported_violation(limits: Limits, values: Tensor, feasible: Tensor) -> Tensor:
    """The violation as users see it: in the output's own units where its tolerance is absolute."""
    found = verdict(limits, limits.judge(values), None)
    excess = limits.excess(found.residuals)
    relative = torch.where(feasible, (excess / found.scale).clamp(max=limits.tolerance), excess / found.scale)
    return torch.where(limits.absolute > 0, excess, relative).amax(0).clamp(0, WORST_VIOLATION)


def hopeful(limits: Limits, found: Evaluation) -> Tensor:
    """(n,): whether a design would be feasible if its terms were large enough."""
    loosest = limits.with_absolute(limits.scale(limits.ends(found.values), *limits.loosest_zero))
    return ~(limits.excess(found.residuals) > limits.tolerance * loosest).any(0) & found.defined


def undecided(limits: Limits, found: Evaluation) -> Tensor:
    """(M, n): the limits whose terms could make a design feasible."""
    unmet = limits.excess(found.residuals) / limits.tolerance > limits.with_absolute(_scale(limits, found, None))
    return unmet & hopeful(limits, found)


def terms_of(
    limits: Limits,
    space: Space,
    residuals: Tensor,
    jacobian: Tensor,
    x: Tensor,
    variables: Tensor,
    rows: Tensor | None = None,
    looking: bool = True,
) -> Tensor:
    """Of `residuals` (M, n), from their Jacobian (M, V, n) by these rows of the designs `x` (D, n).

    A sparse Jacobian is (entries, n), and `rows` and `variables` give each entry's place. A trace may not be `looking`
    at values for a shortcut.
    """

    def total(parts: Tensor) -> Tensor:
        return parts.sum(1) if rows is None else torch.zeros_like(residuals).index_add_(0, rows, parts)

    slopes = finite(jacobian)
    parts = slopes * x[variables]
    terms = total(parts.abs())
    if limits.equalities or limits.linear_equalities:
        # An equality cannot stay clear of its limit, and its terms may all be due to vanish, as a final state's are.
        # So where it would hold with the negligible elements at 0, those count as if they were of the usual size.
        stand_ins = _stand_ins(space, x)
        if looking and x.is_cpu and not stand_ins.any():
            return terms
        stand_ins = stand_ins[variables]
        left = (residuals - total(parts * (stand_ins > 0))).abs()
        vanishing = limits.equality & (left <= limits.tolerance * (residuals.abs() + ZERO_SHARE * terms))
        terms += total(slopes.abs() * stand_ins) * vanishing
    return terms


def _stand_ins(space: Space, x: Tensor) -> Tensor:
    """For each negligible element of a vector, the largest one, but at most 1. For any other, 0."""
    sizes = x.abs()
    largest = torch.cat([sizes[rows].amax(0).clamp(max=1).expand_as(sizes[rows]) for rows in space.slices.values()])
    return largest * (sizes < NEGLIGIBLE * largest)


def _scale(limits: Limits, found: Evaluation, terms: Tensor | None) -> Tensor:
    ends, cancelled = limits.ends(found.values), _cancelled(found.residuals)
    if terms is None:
        return limits.scale(ends, *limits.zero_scale(cancelled))
    return _scale_by_terms(limits, ends, terms, terms.maximum(cancelled))


def _scale_by_terms(limits: Limits, ends: Tensor, terms: Tensor, rounded: Tensor) -> Tensor:
    scale = limits.scale(ends, *limits.zero_scale(rounded))
    # Large constants add rounding but no terms, as in (300 + x) − 300. An equality cannot stay clear of that, so
    # its terms count in full, as a limit's size does.
    return scale.maximum(terms.clamp(max=1) * (limits.equality & (ends == 0)))


def _cancelled(residuals: Tensor) -> Tensor:
    """The size of the terms that left these residuals, as far as their own digits show it.

    A difference of nearly equal numbers is a whole multiple of their last binary place, as 0.1 + 0.2 − 0.3 = 2⁻⁵⁴ is.
    That needs no derivative, so it also covers constants and permutations.
    """
    size = finite(residuals).abs()
    bits = size.view(torch.int64)
    # Clearing a number's last binary 1 takes away just the value of that place. A power of 2 has only its leading one.
    place = size - torch.where(bits & FRACTION_BITS > 0, bits & (bits - 1), 0).view(torch.float64)
    # Digits may also end in zeros by chance, so only 2⁻⁷ of that size is credited: a slack of 35 last places at the
    # default tolerance. Beyond the cap, a round number such as 2⁻³⁰ would pass for a rounding error.
    return (place * 2.0**45).clamp(max=100)
