"""How large a `MultiHead` training is, where the user has not said.

It goes by the sizes of the problem and never by a clock, so that a seed gives one result on any machine.
"""

import itertools
from dataclasses import dataclass

from nnopt.prediction.labels import Labels
from nnopt.prediction.training import Training

HEADS = 12  # where optima compete; those that never win are dropped
# Layers gain a unit for each variable and parameter, in whole vector registers. Many heads get the widest at once, but
# a costly model has too few labels for more than the narrowest.
DEPTH, WIDTH, WIDEST, REGISTER = 3, 96, 128, 16
DIRECT_FROM = 0.25  # the share of the steps after which the objective is learned directly, beside the labels

# Steps. Learning from labels alone gains little beyond a step for each label, or where they are few, beyond the second.
STEPS, STEPS_FOR_FEW = 10_000, 6000
NETWORK_WEIGHTS = 2**16  # a larger network takes fewer steps
# So does one that learns the objective: half as many if the model produces this many elements for a design.
# The loss itself produces this many for each variable and limit.
MODEL_ELEMENTS, LOSS_ELEMENTS = 1500, 6
# The objective is learned directly if the budget has this many calls, and the model leaves this many steps.
DIRECT_CALLS, DIRECT_STEPS = 2e6, 1800
AROUND, RUNAWAYS = 0.1, 0.01  # and within this share of the box from an optimum, at most this share may be undefined

# Labels are counted in the model's elements. A compiled iteration takes this many passes over them. Any other takes
# some for each variable, and a factorization, of whose multiplications this many go to an element.
LABEL_ELEMENTS, COMPILED_PASSES, AUTOGRAD_PASSES, MULTIPLICATIONS = 8e9, 10, 3, 20
ITERATIONS, COMPETING_ITERATIONS, NEIGHBORS = 4, 60, 30  # of a label; with discrete variables, for each neighbor
FEWEST_LABELS, MOST_LABELS, MOST_COMPETING_LABELS = 200, 30_000, 100_000
STORED = 2**23  # parameter values in all the labels
# With many parameters labels are soon overfitted, while fresh instances never repeat. So their share of a step rises
# from none to the most between these numbers of parameters. The rest have labels, which keep the training steady.
FEW_PARAMETERS, MANY_PARAMETERS, MOST_UNLABELED = 8, 48, 7 / 8


@dataclass(frozen=True)
class Plan:
    several_optima: bool  # the pilot saw instances with more than one
    heads: int
    layers: tuple[int, ...]
    steps: int
    labels: int  # still to be made
    learn_from: str
    unlabeled: float  # the share of fresh instances in a step that learns the objective


def default_layers(training: Training, several_optima: bool) -> tuple[int, ...]:
    if training.model.calls.costly:
        return (WIDTH,) * DEPTH
    grown = WIDTH + (training.size + training.inputs) // REGISTER * REGISTER
    return (WIDEST if several_optima else min(grown, WIDEST),) * DEPTH


def default_source(training: Training, pilot: Labels, several_optima: bool) -> str:
    """What to learn from."""
    facts, space, limits = training.model.facts, training.space, training.model.facts.limits
    # A penalty on an equality only adds noise, so any must be met by a projection that no bound spoils.
    exact = not limits.equalities and (not limits.linear_equalities or bool(space.off_bounds(pilot.x).all()))
    # Where optima compete, the objective draws one head across branches that lie close, and the others die out.
    useful = facts.derivatives and len(space.free) and limits.count and exact and not several_optima
    affordable = training.budget.calls > DIRECT_CALLS and STEPS / _model_load(training) >= DIRECT_STEPS
    return "both" if useful and affordable and _is_tame(training, pilot) else "labels"


def _is_tame(training: Training, pilot: Labels) -> bool:
    """Whether the model is defined around its optima. Near a runaway, its gradients swamp all that labels teach."""
    space = training.space
    unit = space.to_unit(pilot.x) + AROUND * (2 * training.sampler.uniform(*pilot.x.shape) - 1)
    defined = training.labeler.judge(space.from_unit(unit), pilot.parameters).defined
    return bool((pilot.feasible & ~defined).sum() <= RUNAWAYS * pilot.feasible.sum())


def unlabeled_share(training: Training, pilot: Labels, several_optima: bool, learn_from: str) -> float:
    if learn_from == "objective":
        return 1.0
    # Without its label, an instance misleads unless it has exactly one optimum.
    if learn_from == "labels" or several_optima or not pilot.feasible.all():
        return 0.0
    return MOST_UNLABELED * min(1, max(0, training.inputs - FEW_PARAMETERS) / (MANY_PARAMETERS - FEW_PARAMETERS))


def default_steps(training: Training, layers: tuple[int, ...], learn_from: str, several_optima: bool) -> int:
    weights = sum(a * b for a, b in itertools.pairwise([training.inputs, *layers, training.size]))
    steps = STEPS / max(1, weights / NETWORK_WEIGHTS)
    if learn_from != "labels":
        return max(1, int(steps / _model_load(training)))
    labels = 0 if training.model.calls.costly else default_labels(training, several_optima, unlabeled=0)
    return max(1, int(min(steps, max(STEPS_FOR_FEW, labels))))


def default_labels(training: Training, several_optima: bool, unlabeled: float) -> int:
    model, space, free = training.model, training.space, len(training.space.free)
    work: float = COMPILED_PASSES * model.facts.footprint
    if model.needs_autograd:
        work = AUTOGRAD_PASSES * model.facts.footprint * (1 if model.facts.separable else max(1, free))
        work += free**3 / 6 / MULTIPLICATIONS
    work *= (COMPETING_ITERATIONS if several_optima else ITERATIONS) * (NEIGHBORS if len(space.stepped) else 1)
    most = MOST_COMPETING_LABELS if several_optima else MOST_LABELS
    # A costly model's budget is what ends the labeling.
    count = MOST_COMPETING_LABELS if model.calls.costly else max(FEWEST_LABELS, min(most, LABEL_ELEMENTS // work))
    return min(int(count * (1 - min(unlabeled, MOST_UNLABELED))), STORED // training.inputs)


def _model_load(training: Training) -> float:
    facts = training.model.facts
    return 1 + (facts.footprint + LOSS_ELEMENTS * (training.size + facts.limits.count)) / MODEL_ELEMENTS
