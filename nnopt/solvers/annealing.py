"""Simulated annealing (Kirkpatrick, Gelatt and Vecchi, Science 220, 1983): its settings, schedules and stop rules."""

import itertools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from nnopt.problem.checks import check_count, check_option, check_positive
from nnopt.problem.evaluator import Evaluator
from nnopt.problem.gate import Gate
from nnopt.solvers.chains import Chains
from nnopt.solvers.crossing import cross
from nnopt.solvers.loop import Effort, Step, Steps, best_first
from nnopt.solvers.moves import Moves
from nnopt.solvers.steering import Steering, temperature_for
from nnopt.solvers.streams import Streams

WARM_UP = 0.04  # the share of the effort in which chains become feasible and the first temperature is found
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
        moves: "textbook" or "rich"; see `nnopt.solvers.moves`.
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
    def published(cls) -> "Annealing":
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

    def width(self, evaluator: Evaluator, budget: float) -> int:
        return math.prod(self._population(evaluator, budget))

    def _population(self, evaluator: Evaluator, budget: float) -> tuple[int, int]:
        """Chains and proposals: as many designs a step as cost about what the step's overhead does."""
        space, footprint = evaluator.space, evaluator.traits.footprint
        if len(space.free):
            designs, each = min(128, 2**17 // (footprint + 8 * space.size)), 8
        elif space.orders:  # their steps have more overhead
            designs, each = min(384, 2**19 // (footprint + 2 * space.size)), max(8, space.size)
        else:
            designs, each = min(1024, 2**17 // (footprint + 8 * space.size)), max(4, space.size**2 // 8)
        designs = 1 if evaluator.simulation else max(16, designs)
        # Trying each design of a small discrete space many times over gains nothing.
        designs = int(max(1, min(designs, space.designs / 8, budget / _steps(space.size))))
        proposals = self.proposals or min(designs, each)
        return self.chains or max(1, designs // proposals), proposals

    def search(self, gate: Gate, first: Tensor, random: Streams) -> Steps[Tensor]:
        space, rich = gate.space, self.moves == "rich"
        count, proposals = self._population(gate.evaluator, gate.remaining)
        x = space.from_unit(random.uniform(space.size, count).flatten(1)).view(-1, count, gate.size)
        x[:, 0] = first
        chains = Chains(gate, x, Moves(space, rich, self.step_size), proposals, random, rich and not len(space.free))
        steps = _steps(space.size)
        # No refinement can make up for a short search of a discrete space, unless that has seen it many times over.
        if not len(space.free) and 16 <= count * proposals < 20 * space.designs / steps:
            steps = max(steps, min(30_000, max(2000, (40 if chains.moves.guided else 300) * space.size)))
        effort = Effort(gate, self.steps, 2**62 if self.cooling else steps)

        step, hottest = 0, x.new_full((gate.size,), self.first_temperature or math.inf)
        if not self.first_temperature:
            seen: list[Tensor] = []
            enough = max(4, 256 // (count * proposals))
            longest = WARM_UP * steps + 4 * space.size if gate.limits.count else enough
            while not seen or (effort(step) < WARM_UP and step < longest):
                yield Step(chains.advance(hottest))
                seen, step = [*seen[-enough:], chains.uphill], step + 1
            hottest = temperature_for(torch.cat(seen), self.acceptance, gate.limits.spread)
        yield from self._cool(chains, hottest, effort, step)
        return best_first(chains.x, chains.rank)

    def _cool(self, chains: Chains, hottest: Tensor, effort: Effort, step: int) -> Steps[None]:
        gate, space, count, proposals = chains.gate, chains.gate.space, chains.x.shape[1], chains.proposals
        ends = self.cooling or self.final_temperature or len(space.free)
        schedule = self.schedule or ("geometric" if ends else "adaptive")
        steering = Steering(hottest, self.acceptance, space.size, proposals, chains.moves.guided)
        coldest = FINAL_RATIO * hottest if self.final_temperature is None else 0 * hottest + self.final_temperature
        temperature, idle, record = hottest, torch.zeros_like(gate.seeds), gate.best_x
        for stage in itertools.count(1):
            before, watched, accepted = gate.best_rank.clone(), [], torch.zeros_like(hottest)
            for _ in range(self.stage):
                if effort(step) >= 1:
                    break
                yield Step(chains.advance(temperature), {"temperature": temperature})
                watched.append(chains.uphill)
                accepted = accepted + chains.accepted.double().mean(0) if self.min_acceptance else accepted
                step += 1
            if not watched:
                return
            done = effort(step)
            if schedule == "adaptive":
                if steering.steer(torch.cat(watched), step, done) and chains.eager and chains.moves.lone_order:
                    # The record from before this descent is a donor too, in case the descent has beaten it.
                    donors = torch.cat([record[:, None], chains.x], 1)
                    for found in cross(gate, donors, count * proposals, chains.random):
                        yield Step(found, {"temperature": temperature})
                    record = gate.best_x
                temperature = steering.temperature
                if not (self.proposals or chains.moves.guided):
                    # Under limits most proposals may be infeasible, so the rate says little of how many it takes.
                    needed = math.inf if gate.limits.count else max(proposals / 8, 1 / steering.wanted)
                    chains.proposals = math.ceil(min(proposals * max(1, 4 / count), needed))
            elif schedule == "linear":
                temperature = hottest - self.cooling * stage if self.cooling else torch.lerp(hottest, coldest, done)
            else:
                temperature = hottest * (self.cooling**stage if self.cooling else (coldest / hottest) ** done)
            # These rules make the host wait for the device, so they run only when asked for.
            if self.cooling or self.stall or self.min_acceptance:
                # The adaptive schedule is meant to be hot for a while, and no record is to be expected then.
                idle = (idle + 1) * (gate.best_rank >= before) * (schedule != "adaptive" or steering.cold)
                ended = (temperature < coldest) | (idle >= (self.stall or math.inf))
                if (ended | (accepted / self.stage < (self.min_acceptance or 0))).all():
                    return
                temperature = temperature.maximum(coldest)


def _steps(size: int) -> int:
    return max(500, 25 * size)
