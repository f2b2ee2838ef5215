"""How large a `MultiHead` training is, where the user has not said.

Work is counted in operations rather than timed, so that a seed gives one result on any machine.
"""

from dataclasses import dataclass

from nnopt.prediction.labels import Labels
from nnopt.prediction.training import Training

HEADS = 12  # where optima compete; those that never win are dropped
# Layers gain a unit for each variable and parameter, in whole vector registers. Many heads get the widest at once, but
# a costly model has too few labels for more than the narrowest.
DEPTH, WIDTH, WIDEST, REGISTER = 3, 96, 128, 16
DIRECT_FROM = 0.25  # the share of the steps after which the objective is learned directly, beside the labels

# Steps. Work is in updates of one weight. A step has an overhead, its weights, and some more for each variable; and
# if it calls the model, another overhead and some more for each element that the model produces.
FIT_WORK, STEP_OVERHEAD, PER_VARIABLE, CALL_OVERHEAD, PER_ELEMENT = 1e9, 11_000, 170, 17_000, 85
# Learning from labels alone gains little beyond a step for each label, or where they are few, beyond this many.
MOST_STEPS, STEPS_FOR_FEW = 24_000, 6000
# The objective is learned directly if the budget has this many calls, and the work allows this many such steps.
DIRECT_CALLS, DIRECT_STEPS = 2e6, 1800

# Labels. Work is in tensor elements. An iteration has an overhead, the model's derivatives, and a Cholesky factor.
LABEL_WORK, ITERATION_OVERHEAD, PER_CUBE = 8e9, 400, 1 / 125
ITERATIONS, COMPETING_ITERATIONS, NEIGHBORS = 8, 60, 30  # of a label; with discrete variables, for each neighbor
FEWEST_LABELS, MOST_LABELS, MOST_COMPETING_LABELS = 200, 30_000, 100_000
LABEL_ELEMENTS = 2**23  # parameter values in all the labels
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
    affordable = training.budget.calls > DIRECT_CALLS and DIRECT_STEPS * _call_work(training) < FIT_WORK
    return "both" if useful and affordable else "labels"


def unlabeled_share(training: Training, pilot: Labels, several_optima: bool, learn_from: str) -> float:
    if learn_from == "objective":
        return 1.0
    # Without its label, an instance misleads unless it has exactly one optimum.
    if learn_from == "labels" or several_optima or not pilot.feasible.all():
        return 0.0
    return MOST_UNLABELED * min(1, max(0, training.inputs - FEW_PARAMETERS) / (MANY_PARAMETERS - FEW_PARAMETERS))


def default_steps(training: Training, layers: tuple[int, ...], learn_from: str, several_optima: bool) -> int:
    work: float = STEP_OVERHEAD + sum(width**2 for width in layers) + PER_VARIABLE * training.size
    if learn_from != "labels":
        return min(int(FIT_WORK / (work + (1 - DIRECT_FROM) * _call_work(training))), MOST_STEPS)
    labels = 0 if training.model.calls.costly else default_labels(training, several_optima, unlabeled=0)
    return min(int(FIT_WORK / work), MOST_STEPS, max(STEPS_FOR_FEW, labels))


def default_labels(training: Training, several_optima: bool, unlabeled: float) -> int:
    model, space, free = training.model, training.space, len(training.space.free)
    passes = free if model.needs_autograd and not model.facts.separable else 1
    work = ITERATION_OVERHEAD + model.facts.footprint * passes + PER_CUBE * free**3
    work *= (COMPETING_ITERATIONS if several_optima else ITERATIONS) * (NEIGHBORS if len(space.stepped) else 1)
    if model.calls.costly:  # its budget is what ends the labeling
        count = MOST_COMPETING_LABELS
    else:
        count = max(
            FEWEST_LABELS, min(MOST_COMPETING_LABELS if several_optima else MOST_LABELS, int(LABEL_WORK / work))
        )
    return min(int(count * (1 - min(unlabeled, MOST_UNLABELED))), LABEL_ELEMENTS // training.inputs)


def _call_work(training: Training) -> int:
    return CALL_OVERHEAD + PER_ELEMENT * training.model.facts.footprint
