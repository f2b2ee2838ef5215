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
- After that it samples actions around its output and learns from their rewards, as the reinforcement-learning methods
  behind the paper do, since a gradient sees only the nearest optimum: see `exploration` and `spread`. A last network
  then backpropagates from the best design.
- Without limits, a case that the paper does not have, the state is the objective.
"""

import itertools
import math
from collections.abc import Callable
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
from nnopt.solvers.policy.exploration import SURVEY_STEPS, can_explore, first_spread, home_in, survey, survey_actions
from nnopt.solvers.policy.guidance import Pace, guided_move
from nnopt.solvers.policy.network import Network
from nnopt.solvers.protocol import Habits

STEPS = 400  # that a network is given; a larger budget buys more networks
PUBLISHED_STEPS = 2000
# A gradient is worth more samples the more variables it has: with this many, the networks get half of the budget.
EVEN_SIZE = 90
FEWEST_DESIGNS = 2000  # that they get before any go to sampling
SURVEY_SHARE, HOMING_SHARE = 0.5, 0.95  # of what is left when each begins
LAST_STEP_SIZE = 1e-3  # from the best design, which is near an optimum already
NETWORKS = 24  # at most, which a small model evaluates in about the time of one
STEP_WORK = 2**22  # elements in one step's Jacobians, beyond which a large model gets fewer networks
STATE_SIZE = 16  # with more limits than this, the state is the first so many
RESTART_EVERY = 50  # steps; a network that was idle for half of them is restarted
ASK_EVERY = 100  # steps, whether the networks agree. That ends a run which nothing else bounds.
DRAWN_AT_ONCE, MOST_DRAWS = 64, 4096
SIGMOID_SLOPE = 1 / 4  # at its steepest


@dataclass(frozen=True)
class Policy:
    """The policy-network optimizer, for continuous variables.

    Attributes:
        networks: how many run as one batch; None chooses by the budget.
        hidden: units in the one hidden layer. With 0 there is no network: the rule moves the design itself, and the
            spread of the actions is a plain vector of widths.
        steps: the most in each phase. Without it, the search uses up the budget or the time, else takes up to 400.
        step_size: how far a step moves the network's output, at first.
        output: "clamp" reaches the bounds at finite weights; "sigmoid" never does.
        guided: slide along the limits, size a step back from the violation, and adapt the step size.
        restarts: give new weights to networks that have settled or are lost.
        draws: the most random designs to try for a feasible first state.
        explores: also sample actions. Without a budget or a deadline, only where the networks end at different optima.
    """

    networks: int | None = None
    hidden: int = 16
    steps: int | None = None
    step_size: float = 0.05
    output: str = "clamp"
    guided: bool = True
    restarts: bool = True
    draws: int = 0
    explores: bool = True

    habits: ClassVar[Habits] = Habits(ends=True, autograd=False)

    def __post_init__(self) -> None:
        for name, least in (("networks", 1), ("hidden", 0), ("steps", 1), ("draws", 0)):
            if getattr(self, name) is not None:
                check_count(getattr(self, name), name, least)
        check_positive(self.step_size, "step_size")
        check_option(self.output, "output", ["clamp", "sigmoid"])

    @classmethod
    def published(cls) -> Policy:
        """The paper's rule, for 2,000 steps unless it has a budget or a deadline. It gives no sizes; these are ours."""
        return cls(1, step_size=0.03, output="sigmoid", guided=False, restarts=False, draws=MOST_DRAWS, explores=False)

    def check(self, problem: Problem) -> None:
        for name, variable in problem.variables.items():
            if isinstance(variable, Integer) and (variable.low < variable.high).any():
                raise ValueError(
                    f"Policy needs continuous variables, but {name!r} is {type(variable).__name__}; "
                    "use the default solver, Annealing() or Cuckoo()"
                )

    def population(self, model: Model, budget: float) -> int:
        return max(self._networks(model, budget), survey_actions(model.space.size) if self.explores else 1)

    def _networks(self, model: Model, budget: float) -> int:
        work = model.space.size * model.facts.footprint
        most = 1 if model.calls.costly else NETWORKS
        return self.networks or int(max(1, min(most, budget / STEPS, STEP_WORK / work)))

    def search(self, search: Search) -> Steps[Tensor | None]:
        if not len(search.space.free):
            return None
        # 1. The first state.
        yield from _draw(search, self.draws, lambda: search.incumbent.feasible)
        first = search.first
        if self.restarts and len(lost := (~search.incumbent.defined).nonzero()[:, 0]):
            # Where the model is undefined there is no gradient to follow.
            with search.only(lost) as part:
                yield from _draw(part, MOST_DRAWS, lambda: part.incumbent.defined)
            first = first.index_copy(1, lost, search.incumbent.x[:, lost])
        if not (self.explores and can_explore(search)):
            effort = Effort(search, self.steps, STEPS if self.guided else PUBLISHED_STEPS)
            return (yield from self._backpropagate(search, first, self.step_size, effort))[0]
        size = len(search.space.free)
        share = min(1, max(size / (size + EVEN_SIZE), FEWEST_DESIGNS / max(1, search.remaining)))
        effort = Effort(search, self.steps, STEPS, share, fewest_steps=STEPS)
        promising, keys = yield from self._backpropagate(search, first, self.step_size, effort)
        if search.budget.timed or search.remaining < math.inf:
            yield from self._explore(search)
        elif len(rugged := (~_agree(search, keys)).nonzero()[:, 0]):
            with search.only(rugged) as part:
                yield from self._explore(part)
        return promising

    def _explore(self, search: Search) -> Steps[None]:
        effort = Effort(search, self.steps, SURVEY_STEPS, SURVEY_SHARE)
        spread = yield from survey(search, first_spread(search, shaped=self.hidden > 0), effort, effort.designs)
        yield from home_in(search, spread, Effort(search, self.steps, STEPS, HOMING_SHARE))
        effort = Effort(search, self.steps, STEPS)
        yield from self._backpropagate(search, search.incumbent.x.clone(), LAST_STEP_SIZE, effort, count=1)

    def _backpropagate(
        self, search: Search, first: Tensor, step_size: float, effort: Effort, count: int | None = None
    ) -> Steps[tuple[Tensor, Tensor]]:
        """The paper's loop, with the first network beginning at `first`. Gives each network's best design and key.

        Tensors have a column for each network of each instance, n in all, and F rows for the free variables.
        """
        space, limits, free = search.space, search.limits, search.space.free
        count = count or self._networks(search.model, effort.designs)
        state = _state(limits, limits.judge(search.incumbent.values)).tile(1, count)
        network = self._fresh_network(search, len(state), count)
        if self.output == "clamp":
            network = network.starting_at(state, space.to_unit(first)[free])
        pace = Pace.fresh(network.bias, step_size)
        best_x, best_key = first.tile(1, count), torch.full_like(pace.rate, UNDEFINED)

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
            asking = effort.is_open and count > 2 and step % ASK_EVERY == ASK_EVERY - 1
            if asking and _agree(search, best_key.view(count, -1)).all():
                break
        keys = best_key.view(count, -1)
        return search.to_unit(best_first(best_x.view(space.size, count, -1), keys)), keys

    def _fresh_network(self, search: Search, inputs: int, count: int) -> Network:
        """Whose first designs are spread over the box."""
        draw = search.random.normal if self.output == "sigmoid" else search.random.uniform
        bias = draw(len(search.space.free), count).flatten(1).double()
        return Network.fresh(inputs, self.hidden, bias, count, search.random)


def _agree(search: Search, keys: Tensor) -> Tensor:
    """Whether most of each instance's networks have reached one optimum, from their best keys (count, N)."""
    keys = keys.sort(0).values
    return search.alike(keys[0], keys[len(keys) // 2])


def _draw(search: Search, most: int, done: Callable[[], Tensor]) -> Steps[None]:
    """Random designs until every instance is `done`, with at most half of the budget."""
    draws = int(min(most, search.remaining / 2))
    for drawn in range(0, draws, DRAWN_AT_ONCE):
        if done().all():
            return
        search.evaluate(search.uniform(min(DRAWN_AT_ONCE, draws - drawn)))
        yield None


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
