"""Simulated annealing (Kirkpatrick, Gelatt and Vecchi, Science 220, 1983), as a batch of chains.

Propose a neighbor; accept it if it is no worse, else with probability exp(−Δ/T). Each chain tries several
proposals at once and takes the first that is accepted, which is the same chain as trying them in turn.
"""

import itertools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from nnopt.problem.checks import check_count, check_option, check_positive
from nnopt.problem.evaluator import Evaluator
from nnopt.problem.gate import Gate
from nnopt.problem.limits import FEASIBLE_BELOW, Evaluation
from nnopt.solvers.loop import Effort, Step, Steps, best_first
from nnopt.solvers.moves import Moves
from nnopt.solvers.streams import Streams

WARM_UP = 0.04  # the share of the effort in which chains become feasible and the first temperature is found
CYCLE_STEPS = 150  # for each variable, in one descent of the adaptive schedule
REHEAT_PHASE = 0.1  # the point of the first descent that later ones start from
FINAL_RATIO = 1e-8  # of the last temperature to the first, if none is given
FINAL_ACCEPTANCE = 0.015  # over the number of variables: where the adaptive schedule ends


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
        stall: end after this many stages in which the best design did not improve.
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
        space = evaluator.space
        designs = 1 if evaluator.simulation else max(16, 2**17 // (evaluator.traits.footprint + 8 * space.size))
        # Trying each design of a small discrete space many times over gains nothing.
        most = 128 if len(space.free) else min(1024, float((space.width + 1).prod()) / 8)
        designs = int(max(1, min(designs, most, budget / _steps(space.size))))
        proposals = self.proposals or min(designs, 8 if len(space.free) else max(4, space.size**2 // 8))
        return self.chains or max(1, designs // proposals), proposals

    def search(self, gate: Gate, first: Tensor, random: Streams) -> Steps[Tensor]:
        space, size = gate.space, gate.size
        count, proposals = self._population(gate.evaluator, gate.remaining)
        x = space.from_unit(random.uniform(space.size, count).flatten(1)).view(-1, count, size)
        x[:, 0] = first
        chains = Chains(gate, x, Moves(space, self.moves == "rich", self.step_size), proposals, random)
        steps = _steps(space.size)
        if count * proposals >= 16 and not len(space.free):  # no refinement can make up for a short search here
            steps = max(steps, min(30_000, max(2000, 300 * space.size)))
        effort = Effort(gate, self.steps, 2**62 if self.cooling else steps)
        ends = self.cooling or self.final_temperature or len(space.free)
        schedule = self.schedule or ("geometric" if ends else "adaptive")

        step, hottest = 0, x.new_full((size,), self.first_temperature or math.inf)
        if not self.first_temperature:
            seen: list[Tensor] = []
            while not seen or (effort(step) < WARM_UP and step < WARM_UP * steps + 4 * space.size):
                yield Step(chains.advance(hottest))
                seen, step = [*seen[-max(4, 256 // (count * proposals)) :], chains.uphill], step + 1
            hottest = _temperature_for(torch.cat(seen), self.acceptance, gate.limits.spread)
        coldest = FINAL_RATIO * hottest if self.final_temperature is None else 0 * hottest + self.final_temperature
        temperature, idle = hottest, torch.zeros_like(gate.seeds)

        cycles, cycle, reheated = 0, 0.0, hottest

        for stage in itertools.count(1):
            before, watched = gate.best_rank.clone(), []
            for _ in range(self.stage):
                if effort(step) >= 1:
                    return best_first(chains.x, chains.rank)
                yield Step(chains.advance(temperature), {"temperature": temperature})
                watched.append(chains.uphill if schedule == "adaptive" else chains.accepted)
                step += 1
            done = effort(step)
            if schedule == "adaptive":
                # With effort to spare, several short descents beat one long one.
                cycles = cycles or max(1, int(step / max(done, 1e-9) / (CYCLE_STEPS * space.size)))
                turn, phase = divmod(done * cycles, 1)
                if turn == 0 and phase < REHEAT_PHASE:
                    reheated = temperature
                elif turn > cycle:
                    cycle, temperature = turn, reheated
                phase = max(phase, REHEAT_PHASE * bool(turn))
                # Good orders take shape at very low acceptance rates, so those get most of the effort.
                phase = phase**0.17 if space.orders else phase
                wanted = self.acceptance * (FINAL_ACCEPTANCE / (space.size * self.acceptance)) ** phase
                if not self.proposals:
                    # Under limits most proposals may be infeasible, so the rate says little of how many it takes.
                    needed = math.inf if gate.limits.count else max(proposals / 8, 1 / wanted)
                    chains.proposals = int(min(proposals * max(1, 4 / count), needed))
                rate = (-torch.cat(watched) / temperature).exp().nanmean(0)
                temperature = temperature * (1 + 0.03 * (1 - rate / wanted)).nan_to_num(1).clamp(min=0.8)
            elif schedule == "linear":
                temperature = hottest - self.cooling * stage if self.cooling else torch.lerp(hottest, coldest, done)
            else:
                temperature = hottest * (self.cooling**stage if self.cooling else (coldest / hottest) ** done)
            # These rules make the host wait for the device, so they run only when asked for.
            if self.cooling or self.stall or self.min_acceptance:
                idle = (idle + 1) * (gate.best_rank >= before)
                ended = (temperature < coldest) | (idle >= (self.stall or math.inf))
                if (ended | (chains.accepted.double().mean(0) < (self.min_acceptance or 0))).all():
                    break
                temperature = temperature.maximum(coldest)
        return best_first(chains.x, chains.rank)


def _steps(size: int) -> int:
    return max(500, 25 * size)


class Chains:
    """C chains for each of N instances. An infeasible chain moves only towards the limits."""

    uphill: Tensor  # (K·C, N): how much worse the last proposals were, NaN unless worse and feasible
    accepted: Tensor  # (K·C, N)

    def __init__(self, gate: Gate, x: Tensor, moves: Moves, proposals: int, random: Streams) -> None:
        self.gate, self.x, self.moves, self.proposals, self.random = gate, x, moves, proposals, random
        self.rank = gate.evaluate(x.flatten(1)).rank.view(x.shape[1:])

    def advance(self, temperature: Tensor) -> Evaluation:
        neighbors = self.moves(self.x, self.proposals, self.random)
        found = self.gate.evaluate(neighbors.flatten(1))
        rank = found.rank.view(neighbors.shape[1:])
        rise = rank - self.rank
        # Metropolis: u < exp(−Δ/T) is Δ < −T ln u. No temperature bridges the gap to an infeasible rank.
        allowed = (self.random.uniform(*rank.shape[:2]).log() * -temperature).clamp_(max=FEASIBLE_BELOW)
        accepted = rank <= self.rank + allowed
        moved, first = accepted.max(0, keepdim=True)
        self.x = torch.where(moved, neighbors.gather(1, first.expand(len(neighbors), 1, -1, -1))[:, 0], self.x)
        self.rank = torch.where(moved, rank.gather(0, first), self.rank)[0]
        worse = (rise > 1e-12 * rank.abs()) & (rank < FEASIBLE_BELOW)
        self.uphill, self.accepted = rise.where(worse, math.nan).flatten(0, 1), accepted.flatten(0, 1)
        return found


def _temperature_for(uphill: Tensor, acceptance: float, fallback: float) -> Tensor:
    """The temperature at which that share of these rises is accepted (Ben-Ameur's iteration, 2004)."""
    temperature = uphill.nanmedian(0).values / -math.log(acceptance)
    for _ in range(20):
        temperature = temperature * (-uphill / temperature).exp().nanmean(0).log() / math.log(acceptance)
    return temperature.nan_to_num(fallback)
