"""The policy-network optimizer: Li Xu and Zhang Fan, "A structural optimization algorithm inspired by reinforcement
learning" (in Chinese).

The limited outputs g, which the paper calls bound functions, are the state s. The design x is the action.

    1. Draw a random design that meets the limits. Its bound functions are the first state.
    2. Act: x = π(s; θ).
    3. If x meets every limit:   s ← g(x),   θ ← θ − η ∇θ f(x)
    4. If not:                   s stays,    θ ← θ − η ∇θ Σ violated g(x)
    5. Repeat. The answer is the best feasible design seen.

`switched_gradient` is the choice between steps 3 and 4. The paper gives no sizes or scales, so `Policy.published()`
is this rule with ours: η is set anew at each step, so that the network's output moves by `step_size`; and the state is
the first 16 bound functions, each against its own size and squashed into (−1, 1).

Departures of `Policy()`, against the weaknesses that the paper names:
- Several networks run as a batch, and are restarted when they settle, since one depends on its initial weights.
- Step 1 is skipped, since the feasible region may be tiny. The first network begins at the start.
- The output is clamped, since a sigmoid never reaches a bound.
- Steps 3 and 4 follow `guidance`, since the plain switch zigzags along a limit, and cannot meet an equality.
- Without limits, a case that the paper does not have, the state is the objective.
"""

import itertools
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from nnopt.engine.loop import Steps
from nnopt.engine.search import Search
from nnopt.model.interface import Model
from nnopt.problem.batches import best_first, either, finite, normalized
from nnopt.problem.checks import check_count, check_option, check_positive
from nnopt.problem.definition import Problem
from nnopt.problem.limits import Limits
from nnopt.problem.ranking import UNDEFINED, Evaluation
from nnopt.problem.variables import Integer
from nnopt.solvers.effort import Effort
from nnopt.solvers.policy.guidance import Pace, guided_move
from nnopt.solvers.policy.network import Network
from nnopt.solvers.protocol import Habits

STEPS = 400  # that a network is given; a larger budget buys more networks
NETWORKS = 24  # at most, which a small model evaluates in about the time of one
STEP_WORK = 2**22  # elements in one step's Jacobians, beyond which a large model gets fewer networks
STATE_SIZE = 16  # with more limits than this, the state is the first so many
RESTART_EVERY = 50  # steps; a network that was idle for half of them is restarted
DRAWN_AT_ONCE = 64
SIGMOID_SLOPE = 1 / 4  # at its steepest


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

    habits: ClassVar[Habits] = Habits(ends=True, autograd=False)

    def __post_init__(self) -> None:
        for name, least in (("networks", 1), ("hidden", 0), ("steps", 1), ("draws", 0)):
            if getattr(self, name) is not None:
                check_count(getattr(self, name), name, least)
        check_positive(self.step_size, "step_size")
        check_option(self.output, "output", ["clamp", "sigmoid"])

    @classmethod
    def published(cls) -> Policy:
        """The paper's rule. It gives no sizes; these are ours."""
        return cls(networks=1, steps=2000, step_size=0.03, output="sigmoid", guided=False, restarts=False, draws=4096)

    def check(self, problem: Problem) -> None:
        for name, variable in problem.variables.items():
            if isinstance(variable, Integer) and (variable.low < variable.high).any():
                raise ValueError(
                    f"Policy needs continuous variables, but {name!r} is {type(variable).__name__}; "
                    "use the default solver, Annealing() or Cuckoo()"
                )

    def population(self, model: Model, budget: float) -> int:
        work = model.space.size * model.facts.footprint
        most = 1 if model.calls.costly else NETWORKS
        return self.networks or int(max(1, min(most, budget / STEPS, STEP_WORK / work)))

    def search(self, search: Search) -> Steps[Tensor | None]:
        """Tensors have a column for each network of each instance, n in all, and F rows for the free variables."""
        space, limits, free = search.space, search.limits, search.space.free
        count = self.population(search.model, search.remaining)
        if not len(free):
            return None
        # 1. The first state.
        yield from self._draw_feasible(search)
        state = _state(limits, limits.judge(search.incumbent.values)).tile(1, count)
        network = self._fresh_network(search, len(state), count)
        if self.output == "clamp":
            network = network.starting_at(space.to_unit(search.first)[free])
        pace = Pace.fresh(network.bias, self.step_size)
        best_x, best_key = search.first.tile(1, count), torch.full_like(pace.rate, UNDEFINED)
        effort = Effort(search, self.steps, STEPS)

        for step in itertools.count():
            if effort(step) >= 1:
                break
            # 2. The action.
            hidden, output = network(state)
            unit = output.sigmoid() if self.output == "sigmoid" else output.clamp(0, 1)
            x = space.from_unit(torch.zeros_like(best_x).index_copy_(0, free, unit))
            found, jacobian = search.linearize(x, None)
            jacobian = finite(jacobian) * space.stretch(x)[free]
            best_x, best_key = torch.where(found.key < best_key, x, best_x), found.key.minimum(best_key)
            # 3 and 4. The gradient of the loss at the network's output, and the next state.
            if self.guided:
                move, pace = guided_move(limits, found, jacobian, unit, pace)
                signal = output - unit - move if self.output == "clamp" else -move / SIGMOID_SLOPE
            else:
                gradient = switched_gradient(limits, found, jacobian)
                gradient = gradient * unit * (1 - unit) if self.output == "sigmoid" else gradient
                signal = self.step_size * normalized(gradient)
            network = network.backpropagate(state, hidden, signal)
            state = torch.where(found.feasible, _state(limits, found), state)

            if self.restarts and step % RESTART_EVERY == RESTART_EVERY - 1:
                spent = (pace.idle > RESTART_EVERY / 2) | ~found.defined
                network = either(spent, self._fresh_network(search, len(state), count), network)
                pace = either(spent, Pace.fresh(unit, self.step_size), pace)
            yield {"step_size": pace.rate}
        return search.to_unit(best_first(best_x.view(space.size, count, -1), best_key.view(count, -1)))

    def _draw_feasible(self, search: Search) -> Steps[None]:
        """With at most half of the budget."""
        draws = int(min(self.draws, search.remaining / 2))
        for done in range(0, draws, DRAWN_AT_ONCE):
            if search.incumbent.feasible.all():
                return
            search.evaluate(search.uniform(min(DRAWN_AT_ONCE, draws - done)))
            yield None

    def _fresh_network(self, search: Search, inputs: int, count: int) -> Network:
        """Whose first designs are spread over the box."""
        draw = search.random.normal if self.output == "sigmoid" else search.random.uniform
        bias = draw(len(search.space.free), count).flatten(1).double()
        return Network.fresh(inputs, self.hidden, bias, count, search.random)


def switched_gradient(limits: Limits, found: Evaluation, jacobian: Tensor) -> Tensor:
    """The paper's switch: ∇f where the design is feasible, else the sum of ∇g over the violated limits."""
    violated = limits.excess(found.residuals) > limits.tolerance * found.scale
    side = torch.where(violated, found.residuals.sign(), 0)  # an equality may be missed on either
    return torch.where(found.feasible, jacobian[0], (jacobian[1:] * side[:, None]).sum(0))


def _state(limits: Limits, found: Evaluation) -> Tensor:
    """The bound functions, each against its limit and typical size, squashed into (−1, 1); 0 where undefined."""
    if limits.count:
        state = (found.residuals / (found.scale + limits.typical[limits.value_rows, None]))[:STATE_SIZE]
    else:
        state = found.objective[None] / limits.spread
    return state.nan_to_num(nan=0.0).tanh()
