"""`MultiHead`: one network with several heads and a winner-takes-all loss.

Where the optimum jumps as the parameters move, a single regression must pass through the gap. Here each
label trains only the head nearest to it, so that a head can own a branch (as in MISO, arXiv 2411.02158).
"""

from dataclasses import dataclass, replace

import torch

from nnopt.prediction.calibration import calibrate, find_plane, with_heads
from nnopt.prediction.continuing import carried_over
from nnopt.prediction.fitting import DIRECT_FROM, Fitting, Plan
from nnopt.prediction.labels import Labeler, Labels, solvable
from nnopt.prediction.networks import Networks, axis_waves, fresh_layers
from nnopt.problem.batches import columns, take
from nnopt.problem.checks import check_count, check_option

HEADS = 12
FREQUENCIES = (5, 15, 40)  # in radians over half of a parameter's range
# Work, in estimated seconds on one core. Estimates stand in for the clock, so that a seed gives one result.
LABEL_WORK, FIT_WORK = 20.0, 36.0
LABEL_ELEMENTS = 2**23  # parameter values in all the labels


@dataclass(frozen=True)
class MultiHead:
    """The default method. A setting that is None is chosen for the problem.

    Attributes:
        heads: how many designs the network proposes; those that never win are dropped afterwards.
        layers: the widths of the hidden layers.
        steps: of the optimizer.
        labels: how many instances to solve.
        learn_from: "labels", "objective" (with the violation), or "both".
    """

    heads: int | None = None
    layers: tuple[int, ...] | None = None
    steps: int | None = None
    labels: int | None = None
    learn_from: str | None = None

    def __post_init__(self) -> None:
        for name in ("heads", "steps", "labels"):
            if getattr(self, name) is not None:
                check_count(getattr(self, name), name)
        if self.layers is not None:
            object.__setattr__(self, "layers", tuple(self.layers))
        for width in self.layers or ():
            check_count(width, "a layer's width")
        check_option(self.learn_from or "both", "learn_from", ["labels", "objective", "both"])

    def check_continues(self, init: Networks) -> None:
        if self.layers not in (None, init.widths):
            raise ValueError(f"layers={self.layers} cannot continue init, whose layers are {init.widths}")
        if self.heads and self.heads < init.heads:
            raise ValueError(f"heads={self.heads} cannot continue init, which has {init.heads}")

    def fit(self, labeler: Labeler, given: Labels | None, init: Networks | None) -> tuple[Networks, bool]:
        """The networks, and whether Ctrl-C cut the training short. `given` are the user's own labels."""
        evaluator, space = labeler.evaluator, labeler.evaluator.space
        if self.learn_from not in (None, "labels") and (evaluator.simulation or not len(space.free)):
            raise ValueError(f"learn_from={self.learn_from!r} needs a differentiable model with real variables")
        if self.labels and given is not None:
            raise ValueError(f"labels={self.labels} has no use with optima, which are the labels")
        pilot = given if given is not None else self._pilot(labeler)
        labels = solvable(labeler, pilot)
        probed = columns(
            labels, torch.arange(min(labels.size, 24 if evaluator.simulation else 256), device=space.device)
        )
        several = labeler.has_several_optima(probed, labeler.spent() + 0.04)
        plan = self._plan(labeler, several, pilot, given is not None)
        networks = self._networks(labeler, labels, plan, several, init)
        trainer = Fitting(labeler, networks, plan, labels)
        try:
            trainer.run(warm=init is not None)
            return calibrate(labeler, networks, trainer.validation, prune=self.heads is None), False
        except KeyboardInterrupt:
            return networks, True

    def _pilot(self, labeler: Labeler) -> Labels:
        """A few instances solved thoroughly, which show what kind of family this is."""
        evaluator = labeler.evaluator
        count = (
            48 if evaluator.simulation or evaluator.space.orders else max(32, min(512, 2000 // evaluator.space.size))
        )
        count = min(count, max(8, self.labels // 4), self.labels) if self.labels else count
        parameters = labeler.draw(count) if labeler.samples is None else labeler.samples[:, :count]
        return labeler.in_portions(parameters, 0.15, lambda part: labeler.solve(part, 0.3), 40)

    def _plan(self, labeler: Labeler, several: bool, pilot: Labels, given: bool) -> Plan:
        evaluator, traits = labeler.evaluator, labeler.evaluator.traits
        size, free, costly = evaluator.space.size, len(evaluator.space.free), evaluator.simulation is not None
        roomy = several or size + evaluator.parameter_space.size > 16
        layers = self.layers if self.layers is not None else (128,) * 3 if roomy and not costly else (96,) * 3
        step_work = 4e-4 + 3.5e-8 * sum(width**2 for width in layers) + 6e-6 * size
        direct_work = 6e-4 + 3e-6 * traits.footprint
        # A penalty on an equality only adds noise, so any must be met by a projection that no bound spoils.
        limits = traits.limits
        exact = not limits.equalities and (not limits.linear_equalities or bool(evaluator.space.inside(pilot.x).all()))
        useful = not costly and free > 0 and limits.count > 0 and exact
        affordable = labeler.total.budget > 2e6 and direct_work < 0.02
        learn_from = self.learn_from or ("both" if useful and affordable else "labels")
        steps = int(FIT_WORK / (step_work + direct_work * (1 - DIRECT_FROM) * (learn_from != "labels")))
        # An interior-point iteration on one design, times the iterations that a label takes.
        iteration = (
            1e-6 + 2.5e-9 * traits.footprint * (1 if traits.separable or evaluator.compiled else free) + 2e-11 * free**3
        )
        label_work = iteration * (60 if several else 8) * (30 if len(evaluator.space.stepped) else 1)
        count = 10**5 if costly else int(max(200, min(100_000 if several else 30_000, LABEL_WORK / label_work)))
        # With many parameters labels are soon overfitted, while unlabeled instances never repeat. But they
        # lead astray unless each has exactly one optimum.
        safe = bool(pilot.feasible.all()) and not several and evaluator.parameter_space.size > 12
        unlabeled = learn_from == "objective" or (learn_from == "both" and safe)
        count = min(count, 4000 if unlabeled else count, LABEL_ELEMENTS // evaluator.parameter_space.size)
        count = 0 if given else self.labels - pilot.size if self.labels else count
        steps = self.steps or min(steps, 6000 if costly else 24_000)
        return Plan(self.heads or (HEADS if several else 1), layers, steps, count, learn_from, unlabeled)

    def _networks(self, labeler: Labeler, labels: Labels, plan: Plan, several: bool, init: Networks | None) -> Networks:
        evaluator, limits, domain = labeler.evaluator, labeler.evaluator.traits.limits, labeler.domain
        if init is not None:
            heads = torch.arange(max(plan.heads, init.heads), device=evaluator.device) % init.heads
            grown = with_heads(carried_over(labeler, init), heads)
            grown.stacks[0][-1][1].view(-1, grown.heads)[:, init.heads :] += (
                0.2 * labeler.uniform(grown.heads - init.heads).float() - 0.1
            )
            return replace(grown, several_optima=several, plane=find_plane(labeler, labels))
        size = evaluator.space.size
        retreats = plan.learn_from != "labels" and not limits.equalities and not bool(limits.equality.all())
        waves = (
            axis_waves(len(domain.low), FREQUENCIES, evaluator.device) if several and len(domain.low) <= 12 else None
        )
        inputs = len(domain.low) + (0 if waves is None else len(waves))
        layers = fresh_layers([inputs, *plan.layers, (size * (1 + retreats) + 1) * plan.heads], labeler.generator)
        layers[0][0][:, len(domain.low) :] *= 0.2
        weight, bias = layers[-1]
        weight *= 0.05
        # Each head begins at one of the labels.
        bias.zero_()[: size * plan.heads, 0] = evaluator.space.to_unit(
            take(labels.x, labeler.pick(labels.size, plan.heads))
        ).flatten()
        activations = ("silu",) * len(plan.layers)
        return Networks(
            domain,
            [layers],
            activations,
            plan.heads,
            plan.heads,
            retreats,
            several,
            waves=waves,
            plane=find_plane(labeler, labels),
        )
