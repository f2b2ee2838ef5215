"""How the policy explores: it samples actions around its output, in mirrored pairs, and learns from their rewards.

`survey` lets the width fall on a schedule while the center moves slowly, so that the center follows the minimum of an
ever less blurred landscape and no single ripple holds it. `home_in` lets the rewards set the width, and begins anew
elsewhere whenever an optimum has been reached.
"""

import itertools
import math

import torch
from torch import Tensor

from nnopt.engine.loop import Steps
from nnopt.engine.search import Search
from nnopt.problem.ranking import UNDEFINED, outclassed
from nnopt.solvers.effort import Effort
from nnopt.solvers.policy.spread import Spread

FIRST_WIDTH, LAST_WIDTH = 0.25, 0.02  # of the box, in a survey
MOVING, SHAPING = 0.15, 0.1  # shares of the usual rates in a survey, whose rewards are mostly noise
SURVEY_STEPS, HOMING_STEPS = 200, 1000  # a larger budget buys more actions in a step
MOST_ACTIONS = 1024
LARGEST_LAYER = 100  # variables; a larger layer would need more steps to learn than it gets
NARROWEST = 1e-12  # of the box
PATIENCE, PATIENCE_ACTIONS = 30, 100  # steps, and more actions for each variable, with no better median
EDGE = 0.05  # of the box, within which `folded` bends


def survey_actions(size: int) -> int:
    """For a survey that no budget limits."""
    return min(10 * size, MOST_ACTIONS // 4)


def can_explore(search: Search) -> bool:
    """A sampled action never meets an equality, so that its reward would say nothing of the objective."""
    return len(search.space.free) > 0 and not search.equalities.any()


def first_spread(search: Search, shaped: bool) -> Spread:
    """About the middle of the box."""
    size = len(search.space.free)
    center = 0.3 + 0.4 * search.uniform(1)[..., search.space.free]
    return Spread.round(center, FIRST_WIDTH, shaped and size <= LARGEST_LAYER)


def survey(search: Search, spread: Spread, effort: Effort, designs: float) -> Steps[Spread]:
    """With about this many `designs` for each instance, which may be infinity."""
    size = len(search.space.free)
    actions = _actions(size, survey_actions(size) if math.isinf(designs) else designs / SURVEY_STEPS)
    for step in itertools.count():
        if (done := effort(step)) >= 1:
            break
        width = FIRST_WIDTH * (LAST_WIDTH / FIRST_WIDTH) ** done
        spread = spread._replace(width=torch.full_like(spread.width, width))
        noise, _ = _ranked(search, spread, _mirrored(search, actions))
        spread = spread.rewarded(noise, MOVING, SHAPING)
        yield {"spread": width}
    return spread


def home_in(search: Search, spread: Spread, effort: Effort) -> Steps[None]:
    size, designs = len(search.space.free), effort.designs
    actions = _actions(size, 0 if math.isinf(designs) else designs / HOMING_STEPS)
    patience = PATIENCE + PATIENCE_ACTIONS * size / actions
    record = torch.full_like(search.incumbent.key, UNDEFINED)
    idle = torch.zeros_like(record)
    for step in itertools.count():
        if effort(step) >= 1:
            break
        noise, keys = _ranked(search, spread, _mirrored(search, actions))
        spread, median = spread.rewarded(noise), keys[:, actions // 2]
        record, idle = record.minimum(median), (idle + 1) * (median >= record)
        ended = outclassed(keys[:, 0], median, search.incumbent.key) | (idle > patience)
        ended |= ~(spread.width[:, 0, 0] > NARROWEST)
        # Narrow starts find the basins that a wide one blurs away.
        lots = search.random.uniform(size + 1).double().T[:, None]
        fresh = Spread.round(lots[..., 1:], FIRST_WIDTH * 10 ** -lots[..., :1], spread.full)
        spread = Spread(*(torch.where(ended[:, None, None], new, old) for new, old in zip(fresh, spread)))
        record, idle = record.masked_fill(ended, UNDEFINED), idle * ~ended
        yield {"spread": spread.width}


def designs_around(search: Search, spread: Spread, count: int) -> Tensor:
    """(D, count·N): the center, and then actions ever farther from it, up to the spread's width."""
    reach = torch.linspace(0, 1, count, dtype=torch.float64, device=search.device)[:, None]
    noise = search.normal(count)[..., search.space.free]
    return _designs(search, spread.center + spread.shaped(reach * noise))


def _designs(search: Search, actions: Tensor) -> Tensor:
    """Actions (N, K, F) as designs (D, K·N). Fixed and discrete variables are as in the best design."""
    space, unit = search.space, folded(actions)
    if len(space.free) == space.size:
        return search.to_codes(unit)
    rest = search.to_unit(search.incumbent.x).expand(-1, unit.shape[1], -1)
    return search.to_codes(rest.index_copy(2, space.free, unit))


def folded(actions: Tensor) -> Tensor:
    """Into the unit box, by mirroring at its faces. The crease is rounded, so that an optimum on a bound is smooth."""
    half = 1 + 2 * EDGE
    inside = ((actions + EDGE + half) % (2 * half) - half).abs() - EDGE
    return inside + ((EDGE - inside).relu().square() - (inside - 1 + EDGE).relu().square()) / (4 * EDGE)


def _actions(size: int, wanted: float) -> int:
    """An even number, and at least Hansen's 4 + 3 ln F."""
    return 2 * max(math.ceil(2 + 1.5 * math.log(size)), int(min(wanted, MOST_ACTIONS) / 2))


def _mirrored(search: Search, actions: int) -> Tensor:
    half = search.random.normal(actions // 2, len(search.space.free)).double().permute(2, 0, 1)
    return torch.cat([half, -half], 1)


def _ranked(search: Search, spread: Spread, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Takes the actions. Gives their noise (N, K, F) and keys (N, K), the best first."""
    found = search.evaluate_codes(_designs(search, spread.center + spread.shaped(noise)))
    keys, order = found.key.view(-1, search.instances).T.sort(stable=True)
    return noise.gather(1, order[..., None].expand_as(noise)), keys
