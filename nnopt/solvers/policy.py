"""The policy-network optimizer (Li Xu and Zhang Fan, "A structural optimization algorithm inspired by
reinforcement learning").

A small network maps a state, the values of the limited outputs, to a design. If the design is feasible,
its values become the state and the weights take a gradient step on the objective. If not, the state stays
and they take a step on the violated limits. The answer is the best design seen.
"""

import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from nnopt.problem.batches import either
from nnopt.problem.checks import check_count, check_option, check_positive
from nnopt.problem.definition import Problem
from nnopt.problem.evaluator import Evaluator
from nnopt.problem.gate import Gate
from nnopt.problem.limits import FEASIBLE_BELOW, Evaluation
from nnopt.problem.slopes import linearize
from nnopt.problem.variables import Integer
from nnopt.solvers.loop import Effort, Step, Steps, best_first
from nnopt.solvers.projection import project
from nnopt.solvers.streams import Streams

STEPS = 400
STATE_SIZE = 16  # with more limits than this, the state is the first so many
RESTART_EVERY = 50
LONGEST_MOVE = 0.3
MOMENTUM = 0.9


@dataclass(frozen=True)
class Policy:
    """The policy-network optimizer, for continuous variables.

    Attributes:
        networks: how many run as one batch; None chooses by the budget.
        hidden: units in the one hidden layer. With 0 there is no network: the rule moves the design itself.
        steps: without it, the search uses up the budget or the time, else takes 400.
        step_size: how far a step moves the network's output, at first.
        output: "clamp" reaches the bounds at finite weights; "sigmoid" never does.
        guided: slide along the limits, size a step back from the violation, and adapt the step size.
        restarts: give new weights to networks that have settled or are lost.
        draws: the most random designs to try for a feasible first state.
    """

    networks: int | None = None
    hidden: int = 16
    steps: int | None = None
    step_size: float = 0.05
    output: str = "clamp"
    guided: bool = True
    restarts: bool = True
    draws: int = 0

    def __post_init__(self) -> None:
        for name, least in (("networks", 1), ("hidden", 0), ("steps", 1), ("draws", 0)):
            if getattr(self, name) is not None:
                check_count(getattr(self, name), name, least)
        check_positive(self.step_size, "step_size")
        check_option(self.output, "output", ["clamp", "sigmoid"])

    @classmethod
    def published(cls) -> "Policy":
        """The paper's rule. It gives no sizes; these are ours."""
        return cls(networks=1, steps=2000, step_size=0.03, output="sigmoid", guided=False, restarts=False, draws=4096)

    def check(self, problem: Problem) -> None:
        for name, variable in problem.variables.items():
            if isinstance(variable, Integer) and (variable.low < variable.high).any():
                raise ValueError(
                    f"Policy needs continuous variables, but {name!r} is {type(variable).__name__}; "
                    "use the default solver, Annealing() or Cuckoo()"
                )

    def width(self, evaluator: Evaluator, budget: float) -> int:
        cost = evaluator.space.size * evaluator.traits.footprint
        return self.networks or int(max(1, min(1 if evaluator.simulation else 24, budget / STEPS, 2**22 / cost)))

    def search(self, gate: Gate, first: Tensor, random: Streams) -> Steps[Tensor]:
        space, free, count = gate.space, gate.space.free, self.width(gate.evaluator, gate.remaining)
        if not len(free):
            return first
        yield from self._draw_feasible(gate, random)
        state = _state(gate, gate.limits.judge(gate.best_values)).tile(1, count)
        network = self._fresh_network(len(state), len(free), count, random)
        if self.output == "clamp":
            network.bias[:, : gate.size] = space.to_unit(first)[free]
        pace = Pace.fresh(network.bias, self.step_size)
        best_x, best_rank = first.tile(1, count), torch.full_like(pace.size, math.inf)
        effort = Effort(gate, self.steps, STEPS)

        for step in itertools.count():
            if effort(step) >= 1:
                break
            hidden, raw = network(state)
            unit = raw.sigmoid() if self.output == "sigmoid" else raw.clamp(0, 1)
            x = space.from_unit(torch.zeros_like(best_x).index_copy_(0, free, unit))
            found, jacobian = linearize(gate, x, None)
            jacobian = jacobian.nan_to_num(0, 0, 0) * space.stretch(x)[free]
            feasible = found.rank < FEASIBLE_BELOW
            best_x, best_rank = torch.where(found.rank < best_rank, x, best_x), found.rank.minimum(best_rank)
            if self.guided:
                move, pace = guided_move(gate, found, jacobian, unit, pace)
                signal = raw - unit - move if self.output == "clamp" else -4 * move
            else:
                signal = switched_gradient(gate, found, jacobian)
                signal = signal * unit * (1 - unit) if self.output == "sigmoid" else signal
                signal = self.step_size * _direction(signal)
            network = network.backpropagate(state, hidden, signal)
            state = torch.where(feasible, _state(gate, found), state)
            if self.restarts and step % RESTART_EVERY == RESTART_EVERY - 1:
                spent = (pace.idle > RESTART_EVERY / 2) | (found.rank == math.inf)
                network = either(spent, self._fresh_network(len(state), len(free), count, random), network)
                pace = either(spent, Pace.fresh(unit, self.step_size), pace)
            yield Step(found, {"step_size": pace.size})
        return best_first(best_x.view(space.size, count, -1), best_rank.view(count, -1))

    def _draw_feasible(self, gate: Gate, random: Streams) -> Steps[None]:
        draws = int(min(self.draws, gate.remaining / 2))
        for done in range(0, draws, 64):
            if gate.feasible.all():
                return
            unit = random.uniform(gate.space.size, min(64, draws - done))
            yield Step(gate.evaluate(gate.space.from_unit(unit.flatten(1))))

    def _fresh_network(self, inputs: int, outputs: int, count: int, random: Streams) -> "Network":
        def normal(*shape: int) -> Tensor:
            return random.normal(*shape, count).flatten(-2).double()

        bias = normal(outputs) if self.output == "sigmoid" else random.uniform(outputs, count).flatten(1).double()
        outer = normal(outputs, self.hidden) * 0.02 / math.sqrt(max(1, self.hidden))
        return Network(normal(self.hidden, inputs) / math.sqrt(inputs), normal(self.hidden), outer, bias)


class Network(NamedTuple):
    """One network for each column: state (S, n) → tanh layer (H, n) → output (F, n)."""

    inner: Tensor  # (H, S, n)
    inner_bias: Tensor
    outer: Tensor  # (F, H, n)
    bias: Tensor

    def __call__(self, state: Tensor) -> tuple[Tensor, Tensor]:
        hidden = ((self.inner * state).sum(1) + self.inner_bias).tanh()
        return hidden, (self.outer * hidden).sum(1) + self.bias

    def backpropagate(self, state: Tensor, hidden: Tensor, signal: Tensor) -> "Network":
        """One gradient step on a loss whose gradient at the output is `signal`.

        The rate makes the output move by about −signal, whatever the weights and state are.
        """
        signal = signal / (1 + hidden.square().sum(0))
        inward = (self.outer * signal[:, None]).sum(0) * (1 - hidden.square())
        return Network(
            self.inner - inward[:, None] * state,
            self.inner_bias - inward,
            self.outer - signal[:, None] * hidden,
            self.bias - signal,
        )


def _state(gate: Gate, found: Evaluation) -> Tensor:
    """The limited outputs, each against its limit and typical size; without limits, the objective."""
    limits = gate.limits
    if not limits.count:
        return (found.objective[None] / limits.spread).nan_to_num(0).tanh()
    return (found.residuals / (found.scale + limits.typical[limits.value_rows, None]))[:STATE_SIZE].nan_to_num(0).tanh()


def _direction(vector: Tensor) -> Tensor:
    return vector / vector.square().sum(0).sqrt().clamp(min=1e-300)


def switched_gradient(gate: Gate, found: Evaluation, jacobian: Tensor) -> Tensor:
    """The paper's switch as a mask: the objective's gradient if feasible, else that of the violated limits."""
    violated = gate.limits.excess(found.residuals) > gate.limits.problem.relative * found.scale
    limits = (jacobian[1:] * (violated * found.residuals.sign().nan_to_num(0))[:, None]).sum(0)
    return torch.where(found.rank < FEASIBLE_BELOW, jacobian[0], limits)


class Pace(NamedTuple):
    """What each network remembers of its last feasible design."""

    unit: Tensor  # (F, n)
    objective: Tensor
    size: Tensor
    idle: Tensor  # steps since it last got better

    @staticmethod
    def fresh(like: Tensor, size: float) -> "Pace":
        zero = torch.zeros_like(like[0])
        return Pace(torch.full_like(like, math.nan), zero + math.inf, zero + size, zero)


def guided_move(gate: Gate, found: Evaluation, jacobian: Tensor, unit: Tensor, pace: Pace) -> tuple[Tensor, Pace]:
    """The same switch, without the zigzag.

    A feasible design moves down the objective, along any limits in its way. An infeasible one moves just
    far enough to meet the limits. An undefined one goes halfway back.
    """
    limits, feasible = gate.limits, found.rank < FEASIBLE_BELOW
    better = feasible & (found.objective < pace.objective)
    size = pace.size * torch.where(better, 1.3, torch.where(feasible, 0.4, 0.97))
    travel = (unit - pace.unit).nan_to_num(0)
    wish = (MOMENTUM * travel * better - size * _direction(jacobian[0])) * feasible
    residuals = found.residuals.nan_to_num(0)
    inward = (0.01 * residuals.clamp(min=0) + 1e-12 * found.scale.nan_to_num(0)) * ~limits.equality
    move = project(wish, residuals + inward, jacobian[1:], limits.equality, unit)
    move = move * (LONGEST_MOVE / move.abs().amax(0)).clamp(max=1)
    gained = feasible & (found.objective < pace.objective - 1e-10 * found.objective.abs())
    remembered = either(feasible, Pace(unit, found.objective, size, size), pace)
    pace = remembered._replace(size=size.clamp(max=1e3), idle=(pace.idle + 1) * ~gained)
    return torch.where(found.rank == math.inf, -travel / 2, move), pace
