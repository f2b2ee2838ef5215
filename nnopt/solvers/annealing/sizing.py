"""How many chains, proposals and steps annealing takes when it is not told.

A step has a fixed overhead, so it evaluates as many designs as cost about that much.
"""

import math
from typing import NamedTuple

from nnopt.model.interface import Model
from nnopt.problem.space import Space


class _Step(NamedTuple):
    overhead: int  # in tensor elements
    per_variable: int  # elements that a move produces
    designs: int  # at most


REAL, DISCRETE, PERMUTED = _Step(2**17, 8, 128), _Step(2**17, 8, 1024), _Step(2**19, 2, 384)
FEWEST_DESIGNS = 16
PROPOSALS = 8  # of a chain in a step. A discrete chain, whose good neighbors are rarer, tries more.
FEWEST_DISCRETE_PROPOSALS = 4
SPACE_SHARE = 1 / 8  # of a small discrete space that a step may cover, since trying a design again gains nothing

# Steps: enough to find a basin, from which refinement goes on.
FEWEST_STEPS, STEPS_PER_VARIABLE = 500, 25
# No refinement can make up for a short search of a discrete space, unless that has seen it this many times over.
SEEN_ENOUGH = 20
FEWEST_DISCRETE_STEPS, MOST_STEPS, DISCRETE_STEPS_PER_VARIABLE, GUIDED_STEPS_PER_VARIABLE = 2000, 30_000, 300, 40


def chains_and_proposals(model: Model, budget: float, chains: int | None, proposals: int | None) -> tuple[int, int]:
    """With those that the user has set."""
    space = model.space
    if len(space.free):
        step, each = REAL, PROPOSALS
    elif space.permutations:
        step, each = PERMUTED, max(PROPOSALS, space.size)
    else:
        step, each = DISCRETE, max(FEWEST_DISCRETE_PROPOSALS, space.size**2 // PROPOSALS)
    designs: float = min(step.designs, step.overhead // (model.facts.footprint + step.per_variable * space.size))
    designs = 1 if model.calls.costly else max(FEWEST_DESIGNS, designs)
    designs = int(max(1, min(designs, SPACE_SHARE * space.designs, budget / _basin_steps(space))))
    proposals = proposals or min(designs, each)
    return chains or max(1, designs // proposals), proposals


def steps(space: Space, designs: int, guided: bool) -> int:
    """For a run without a budget or a deadline, with this many `designs` in a step."""
    short = _basin_steps(space)
    if len(space.free) or not FEWEST_DESIGNS <= designs < SEEN_ENOUGH * space.designs / short:
        return short
    long = space.size * (GUIDED_STEPS_PER_VARIABLE if guided else DISCRETE_STEPS_PER_VARIABLE)
    return max(short, min(MOST_STEPS, max(FEWEST_DISCRETE_STEPS, long)))


def proposals_at(acceptance: float, usual: int, chains: int, limited: bool) -> int:
    """About as many as it takes for one to be accepted. A few chains may go beyond the `usual` number."""
    most = usual * max(1, FEWEST_DISCRETE_PROPOSALS / chains)
    # Under limits most proposals may be infeasible, so the rate says little of how many it takes.
    return math.ceil(most if limited else min(most, max(usual / PROPOSALS, 1 / acceptance)))


def _basin_steps(space: Space) -> int:
    return max(FEWEST_STEPS, STEPS_PER_VARIABLE * space.size)
