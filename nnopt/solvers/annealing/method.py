"""Simulated annealing: Kirkpatrick, Gelatt and Vecchi, "Optimization by simulated annealing", Science 220, 1983.

    1. Propose a neighbor of the design, whose objective is higher by Δ.
    2. Accept it if Δ ≤ 0, else with probability exp(−Δ/T). That is Metropolis's rule, in `chains`.
    3. After each stage of L proposals, cool: T ← r T (geometric), or T ← T − d (linear).
    4. End at a final temperature, after stages without progress, or when too few proposals are accepted.

An infeasible neighbor is rejected, and the answer is the best design seen. `Annealing.published()` is just this.

Departures of `Annealing()`:
- Many chains try many proposals at once, since one at a time is slower in PyTorch than in plain Python.
- The first temperature is measured, so that the objective's units do not matter.
- Cooling is spread over the budget or the time. On a discrete problem it follows `steering`, since the temperatures
  at which good designs take shape are a narrow band that is not known beforehand.
- `moves` are richer than the textbook's.
"""

import itertools
import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from nnopt.engine.loop import Steps
from nnopt.engine.search import Search
from nnopt.model.interface import Model
from nnopt.problem.batches import best_first
from nnopt.problem.checks import check_count, check_option, check_positive
from nnopt.solvers.annealing import sizing
from nnopt.solvers.annealing.chains import Chains
from nnopt.solvers.annealing.moves import Moves
from nnopt.solvers.annealing.steering import Steering, temperature_for
from nnopt.solvers.effort import Effort
from nnopt.solvers.protocol import Habits

WARM_UP = 0.04  # the share of the effort in which chains become feasible and the first temperature is found
WARM_UP_STEPS = 4  # at least; under limits, this many for each variable besides
RISES = 256  # that the first temperature is measured on
FINAL_RATIO = 1e-8  # of the last temperature to the first, if none is given


@dataclass(frozen=True)
class Annealing:
    """Simulated annealing. A setting that is None is chosen for the problem.

    Attributes:
        chains: independent chains for each instance.
        proposals: neighbors that a chain tries at once.
        steps: how many times it does so. Without it, cooling is spread over the budget or the time.
        schedule: "geometric", "linear", or "adaptive", which steers the acceptance rate down to nearly 0.
        first_temperature: else it is set so that `acceptance` of the uphill moves are accepted.
        final_temperature: the run ends there.
        cooling: for each stage, the factor r of a geometric schedule or the decrement d of a linear one.
        stage: steps at each temperature.
        stall: end after this many stages in which the best design did not improve. The adaptive schedule
            counts only those in the colder half of a descent.
        min_acceptance: end after a stage in which a smaller share of the proposals was accepted.
        moves: "textbook" or "rich"; see `nnopt.solvers.annealing.moves`.
        step_size: the longest move, as a share of a variable's range.
    """

    chains: int | None = None
    proposals: int | None = None
    steps: int | None = None
    schedule: str | None = None
    first_temperature: float | None = None
    acceptance: float = 0.85
    final_temperature: float | None = None
    cooling: float | None = None
    stage: int = 8
    stall: int | None = None
    min_acceptance: float | None = None
    moves: str = "rich"
    step_size: float = 0.5

    habits: ClassVar[Habits] = Habits(ends=True, autograd=False)

    def __post_init__(self) -> None:
        for name in ("chains", "proposals", "steps", "stage", "stall"):
            if getattr(self, name) is not None:
                check_count(getattr(self, name), name)
        for name in ("first_temperature", "final_temperature", "cooling", "min_acceptance", "step_size"):
            if getattr(self, name) is not None:
                check_positive(getattr(self, name), name)
        check_positive(self.acceptance, "acceptance", 0.999)
        check_option(self.schedule or "adaptive", "schedule", ["geometric", "linear", "adaptive"])
        check_option(self.moves, "moves", ["textbook", "rich"])
        if self.schedule == "adaptive" and (self.cooling or self.final_temperature):
            raise ValueError("the adaptive schedule sets its own temperatures: leave out cooling and final_temperature")
        if self.cooling and self.schedule != "linear":
            check_positive(self.cooling, "a geometric schedule's cooling", 1 - 1e-9)
        if (self.first_temperature or math.inf) < (self.final_temperature or 0):
            raise ValueError("final_temperature must not be above first_temperature")

    @classmethod
    def published(cls) -> Annealing:
        """The textbook form: one chain, T from 100 to 0.01, r = 0.999, one proposal at each temperature."""
        return cls(
            chains=1,
            proposals=1,
            schedule="geometric",
            first_temperature=100.0,
            final_temperature=0.01,
            cooling=0.999,
            stage=1,
            moves="textbook",
            step_size=0.1,
        )

    def population(self, model: Model, budget: float) -> int:
        return math.prod(sizing.chains_and_proposals(model, budget, self.chains, self.proposals))

    def search(self, search: Search) -> Steps[Tensor]:
        space, rich = search.space, self.moves == "rich"
        count, proposals = sizing.chains_and_proposals(search.model, search.remaining, self.chains, self.proposals)
        x = space.from_unit(search.random.uniform(space.size, count).flatten(1)).view(-1, count, search.instances)
        x[:, 0] = search.first
        moves = Moves(space, rich, self.step_size)
        chains = Chains(search, x, moves, search.random, eager=rich and not len(space.free))
        steps = sizing.steps(space, count * proposals, moves.guided)
        # With a rate of cooling, the temperature says when the run ends.
        effort = Effort(search, self.steps, 2**62 if self.cooling else steps)
        if self.first_temperature:
            step, hottest = 0, x.new_full((search.instances,), self.first_temperature)
        else:
            step, hottest = yield from self._warm_up(chains, proposals, effort, steps)
        yield from self._cool(chains, proposals, hottest, effort, step)
        return search.to_unit(best_first(chains.x, chains.key))

    def _warm_up(self, chains: Chains, proposals: int, effort: Effort, steps: int) -> Steps[tuple[int, Tensor]]:
        """Walks at an infinite temperature. Returns the steps taken, and the first temperature (N,)."""
        search = chains.search
        enough = max(WARM_UP_STEPS, RISES // (chains.count * proposals))
        longest = WARM_UP * steps + WARM_UP_STEPS * search.size if search.limits.count else enough
        step, rises, infinite = 0, list[Tensor](), chains.x.new_full((search.instances,), math.inf)
        while not rises or (effort(step) < WARM_UP and step < longest):
            chains.advance(infinite, proposals)
            yield None
            step, rises = step + 1, [*rises[-enough:], chains.uphill]
        return step, temperature_for(torch.cat(rises), self.acceptance, search.limits.spread)

    def _cool(self, chains: Chains, proposals: int, hottest: Tensor, effort: Effort, step: int) -> Steps[None]:
        search, most = chains.search, proposals
        fixed_course = self.cooling or self.final_temperature or len(search.space.free)
        schedule = self.schedule or ("geometric" if fixed_course else "adaptive")
        steering = Steering(hottest, self.acceptance, search.size, proposals, chains.moves.guided)
        coldest = torch.full_like(hottest, self.final_temperature) if self.final_temperature else FINAL_RATIO * hottest
        temperature, idle = hottest, torch.zeros_like(search.seeds)
        for stage in itertools.count(1):
            # 1 and 2. A stage at one temperature.
            before, rises, accepted = search.incumbent.key.clone(), list[Tensor](), []
            while len(rises) < self.stage and effort(step) < 1:
                chains.advance(temperature, proposals)
                yield {"temperature": temperature}
                rises.append(chains.uphill)
                accepted.append(chains.accepted)
                step += 1
            if not rises:
                return
            # 3. The next temperature.
            done = effort(step)
            if schedule == "geometric":
                temperature = hottest * (self.cooling**stage if self.cooling else (coldest / hottest) ** done)
            elif schedule == "linear":
                temperature = hottest - self.cooling * stage if self.cooling else torch.lerp(hottest, coldest, done)
            else:
                steering.steer(torch.cat(rises), step, done)
                temperature = steering.temperature
                if not (self.proposals or chains.moves.guided):
                    proposals = sizing.proposals_at(steering.wanted, most, chains.count, search.limits.count > 0)
            # 4. These rules make the host wait for the device, so they run only when asked for.
            if self.cooling or self.stall or self.min_acceptance:
                # The adaptive schedule is meant to be hot for a while, and no record is to be expected then.
                stalling = (search.incumbent.key >= before) & (schedule != "adaptive" or steering.cold)
                idle = torch.where(stalling, idle + 1, 0)
                rare = torch.cat(accepted).double().mean(0) < (self.min_acceptance or 0)
                if ((temperature < coldest) | (idle >= (self.stall or math.inf)) | rare).all():
                    return
                temperature = temperature.maximum(coldest)
