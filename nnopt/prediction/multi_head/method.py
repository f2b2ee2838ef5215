"""`MultiHead`: one network with several heads and a winner-takes-all loss (as in MISO, arXiv 2411.02158).

Where the optimum x*(p) jumps as the parameters move, a single regression must pass through the gap. Here each label
trains only the head nearest to it, so that a head can own a branch:

    loss = min over h of |x_h(p) − x*(p)|  +  a cross-entropy that teaches the scores which h that was

    1. A pilot solves some instances thoroughly, and sees whether they have several optima. That sets the `plan`.
    2. `fitting` takes the steps, and pauses for `mining` to label more instances, some where the network misses.
    3. With derivatives, inequalities and one optimum, it also learns from the objective and violation: see `direct`.
    4. `calibration` on held-out labels decides which heads to keep, and how many a query evaluates.
    5. With second derivatives, `pricing` adds the multipliers to the network's outputs.

Where calls are too few for that, `prediction.stand_in` gives the labels.
"""

from dataclasses import dataclass, replace
from functools import partial

import torch

from nnopt.prediction import stand_in
from nnopt.prediction.continuing import carried_over
from nnopt.prediction.labels import Labels
from nnopt.prediction.modules import Body, Build, check_build
from nnopt.prediction.multi_head import plan as planning
from nnopt.prediction.multi_head.calibration import calibrate, find_plane
from nnopt.prediction.multi_head.fitting import Fitting
from nnopt.prediction.multi_head.heads import Heads
from nnopt.prediction.multi_head.mining import has_several_optima, solve_pilot
from nnopt.prediction.multi_head.plan import Plan
from nnopt.prediction.networks import Network, fourier_features, fresh_layers
from nnopt.prediction.proposer import Proposer
from nnopt.prediction.training import Training
from nnopt.problem.batches import take
from nnopt.problem.checks import check_count, check_option

# Fourier features (Tancik and others, 2020) let a network learn narrow branches. In radians over half of a range.
FREQUENCIES = (5, 15, 40)
# They also help it to overfit where there are many parameters. So the parameters share this many, lowest first.
FREQUENCIES_IN_ALL = 18
# The first weights on those features, and of the last layer, as shares of the usual: a new network is smooth, and
# each of its heads stays near the label that it begins at.
FOURIER_WEIGHT, HEAD_WEIGHT = 0.2, 0.05
SCATTER = 0.1  # of the box, between a head that is added to a trained network and the one that it copies


@dataclass(frozen=True)
class MultiHead:
    """The default method. A setting that is None is chosen for the problem.

    Attributes:
        heads: how many designs the network proposes; those that never win are dropped afterwards.
        layers: the widths of the hidden layers.
        steps: of the optimizer.
        labels: how many instances to solve.
        learn_from: "labels", "objective" (with the violation), or "both".
        network: build(inputs, outputs) -> nn.Module, in place of the hidden layers. Each head is a linear map of its
            outputs.
    """

    heads: int | None = None
    layers: tuple[int, ...] | None = None
    steps: int | None = None
    labels: int | None = None
    learn_from: str | None = None
    network: Build | None = None

    def __post_init__(self) -> None:
        for name in ("heads", "steps", "labels"):
            if getattr(self, name) is not None:
                check_count(getattr(self, name), name)
        if self.layers is not None:
            object.__setattr__(self, "layers", tuple(self.layers))
        for width in self.layers or ():
            check_count(width, "a layer's width")
        check_option(self.learn_from or "both", "learn_from", ["labels", "objective", "both"])
        check_build(self.network)
        if self.network is not None and self.layers is not None:
            raise ValueError("give layers or network, not both: your network takes the place of the hidden layers")

    def prepared(self, init: Proposer | None, samples: int | None) -> MultiHead:
        if init is not None:
            if not isinstance(init, Heads):
                raise ValueError("init was trained by another method, so MultiHead cannot continue it")
            if self.layers not in (None, init.network.widths):
                raise ValueError(f"layers={self.layers} cannot continue init, whose layers are {init.network.widths}")
            if self.network is not None and init.network.body is None:
                raise ValueError("network= cannot continue init, which has the built-in network")
            if self.heads and self.heads < init.heads:
                raise ValueError(f"heads={self.heads} cannot continue init, which has {init.heads}")
        if samples and self.labels not in (None, samples):
            raise ValueError(f"samples={samples} contradicts the method's labels={self.labels}; give one of them")
        return replace(self, labels=samples or self.labels)

    @torch.no_grad()
    def fit(self, training: Training) -> Heads:
        if self.learn_from not in (None, "labels") and not (
            training.model.facts.derivatives and len(training.space.free)
        ):
            raise ValueError(f"learn_from={self.learn_from!r} needs a differentiable model with real variables")
        if self.labels and training.given is not None:
            raise ValueError(f"labels={self.labels} has no use with optima, which are the labels")
        if self.network is not None:  # a mistake in it should not wait for the labels
            Body.built(self.network, training.inputs, planning.WIDTH, training.labeler.seed, training.device)
        if stand_in.suits(training):
            fit = stand_in.StandIn(training)
            heads = fit.train(partial(self._on_labels, training))
            training.note_stand_in(fit.calls, fit.error)
            return heads
        pilot = solve_pilot(training, self.labels) if training.given is None else training.given
        labels = training.labeler.solvable(pilot)
        plan = self._plan(training, pilot, has_several_optima(training, labels))
        init = training.init
        heads = _grown(training, plan, init) if isinstance(init, Heads) else self._fresh(training, plan, labels)
        heads = replace(heads, plane=find_plane(training, labels))
        fitting = Fitting(training, heads, plan, labels)
        with training.interruptible():
            fitting.run(warm=init is not None)
            heads = calibrate(training.space, heads, fitting.validation, prune=self.heads is None)
            heads = fitting.priced(heads)
        return heads

    def _on_labels(self, training: Training, labels: Labels, several_optima: bool, before: Heads | None) -> Heads:
        """Half of the steps, on labels that cost no calls."""
        layers = planning.default_layers(training, several_optima) if self.layers is None else self.layers
        count, steps = self.heads or (planning.HEADS if several_optima else 1), self.steps or planning.STEPS_FOR_FEW
        plan = Plan(several_optima, count, layers, max(1, steps // 2), 0, "labels", 0)
        if before is None and isinstance(training.init, Heads):
            before = _grown(training, plan, training.init)
        fitting = Fitting(training, heads := before or self._fresh(training, plan, labels), plan, labels)
        with training.interruptible():
            fitting.run(warm=False)
        return calibrate(training.space, heads, fitting.validation, prune=False)

    def _plan(self, training: Training, pilot: Labels, several_optima: bool) -> Plan:
        layers = planning.default_layers(training, several_optima) if self.layers is None else self.layers
        learn_from = self.learn_from or planning.default_source(training, pilot, several_optima)
        unlabeled = planning.unlabeled_share(training, pilot, several_optima, learn_from)
        if training.given is not None:
            labels = 0
        elif self.labels:
            labels = self.labels - pilot.size
        else:
            labels = planning.default_labels(training, several_optima, unlabeled)
        return Plan(
            several_optima,
            heads=self.heads or (planning.HEADS if several_optima else 1),
            layers=layers,
            steps=self.steps or planning.default_steps(training, layers, learn_from, several_optima),
            labels=labels,
            learn_from=learn_from,
            unlabeled=unlabeled,
        )

    def _fresh(self, training: Training, plan: Plan, labels: Labels) -> Heads:
        limits, size, sampler = training.model.facts.limits, training.size, training.sampler
        retreats = plan.learn_from != "labels" and not limits.equalities and not bool(limits.equality.all())
        outputs = plan.heads * ((2 * size if retreats else size) + 1)
        frequencies = FREQUENCIES[: FREQUENCIES_IN_ALL // training.inputs] if plan.several_optima else ()
        fourier = fourier_features(training.inputs, frequencies, training.device) if frequencies else None
        inputs = training.inputs + (0 if fourier is None else len(fourier))
        if self.network is None:
            layers = fresh_layers([inputs, *plan.layers, outputs], sampler.generator)
            layers[0][0][:, training.inputs :] *= FOURIER_WEIGHT
            network = Network(training.domain, layers, ("silu",) * len(plan.layers), fourier)
        else:
            body = Body.built(self.network, inputs, plan.layers[-1], training.labeler.seed, training.device)
            gain = torch.nn.functional.pad(
                body.gain[: training.inputs], (0, 0, 0, inputs - training.inputs), value=FOURIER_WEIGHT
            )
            body = replace(body, gain=gain)
            layers = fresh_layers([body.outputs, outputs], sampler.generator)
            network = Network(training.domain, layers, (), fourier, body)
        weight, bias = layers[-1]
        weight *= HEAD_WEIGHT
        beginnings = training.space.to_unit(take(labels.x, sampler.pick(labels.size, plan.heads)))
        bias.zero_()[: size * plan.heads, 0] = beginnings.flatten()
        return Heads(network, plan.heads, plan.heads, retreats)


def _grown(training: Training, plan: Plan, init: Heads) -> Heads:
    """On the training's range, with copies of its heads if the plan has more."""
    count = max(plan.heads, init.heads)
    init = init.with_prices(None)
    heads = replace(init, network=carried_over(training, init.network))
    heads = heads.only(torch.arange(count, device=training.device) % init.heads)
    _, bias = heads.network.layers[-1]
    bias.view(-1, count)[:, init.heads :] += (
        2 * SCATTER * training.sampler.uniform(count - init.heads).float() - SCATTER
    )
    return heads
