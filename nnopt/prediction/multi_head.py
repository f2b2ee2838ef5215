"""`MultiHead`: one network with several heads and a winner-takes-all loss.

Where the optimum jumps as the parameters move, a single regression must pass through the gap. Here each
label trains only the head nearest to it, so that a head can own a branch (as in MISO, arXiv 2411.02158).
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from nnopt.prediction.calibration import calibrate, find_plane, with_heads
from nnopt.prediction.direct import DirectLoss
from nnopt.prediction.labels import Labeler, Labels, solvable
from nnopt.prediction.networks import Layers, Networks, axis_waves, fresh_layers, hidden
from nnopt.prediction.soap import Soap
from nnopt.problem.batches import columns, take
from nnopt.problem.checks import check_count, check_option
from nnopt.solvers.local import Local

HEADS = 12
BATCH = 512
RATE = 5e-3
FREQUENCIES = (5, 15, 40)  # in radians over half of a parameter's range
# The shares of the steps after which more labels are made, and from which the objective is learned directly.
MINING = (0.1, 0.25, 0.5)
DIRECT_FROM = 0.25
# Work, in estimated seconds on one core. Estimates stand in for the clock, so that a seed gives one result.
LABEL_WORK, FIT_WORK = 20.0, 36.0
# The share of a budget or deadline that is kept for calibration and the report.
RESERVE = 0.12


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

    def fit(self, labeler: Labeler, given: Labels | None, init: Networks | None) -> tuple[Networks, bool]:
        """The networks, and whether Ctrl-C cut the training short. `given` are the user's own labels."""
        evaluator, space = labeler.evaluator, labeler.evaluator.space
        if self.learn_from not in (None, "labels") and (evaluator.simulation or not len(space.free)):
            raise ValueError(
                f"learn_from={self.learn_from!r} needs a differentiable model with real variables"
            )
        pilot = given if given is not None else self._pilot(labeler)
        labels = solvable(pilot)
        probed = columns(
            labels, torch.arange(min(labels.size, 24 if evaluator.simulation else 256), device=space.device)
        )
        several = labeler.has_several_optima(probed, labeler.spent() + 0.04)
        plan = self._plan(labeler, several, pilot, given is not None)
        networks = self._networks(labeler, labels, plan, several, init)
        trainer = Fitting(labeler, networks, plan, labels)
        try:
            trainer.run(warm=init is not None)
            trainer.unsolvable |= not pilot.feasible.all()
            return calibrate(
                labeler, networks, trainer.validation, trainer.unsolvable, prune=self.heads is None
            ), False
        except KeyboardInterrupt:
            return networks, True

    def _pilot(self, labeler: Labeler) -> Labels:
        """A few instances solved thoroughly, which show what kind of family this is."""
        evaluator = labeler.evaluator
        count = (
            48
            if evaluator.simulation or evaluator.space.orders
            else max(32, min(512, 2000 // evaluator.space.size))
        )
        parameters = labeler.draw(count) if labeler.samples is None else labeler.samples[:, :count]
        return labeler.in_portions(parameters, 0.15, lambda part: labeler.solve(part, 0.3), 40)

    def _plan(self, labeler: Labeler, several: bool, pilot: Labels, given: bool) -> "Plan":
        evaluator, traits = labeler.evaluator, labeler.evaluator.traits
        size, free, costly = evaluator.space.size, len(evaluator.space.free), evaluator.simulation is not None
        roomy = several or size + evaluator.parameter_space.size > 16
        layers = self.layers if self.layers is not None else (128,) * 3 if roomy and not costly else (96,) * 3
        step_work = 4e-4 + 3.5e-8 * sum(width**2 for width in layers) + 6e-6 * size
        direct_work = 6e-4 + 3e-6 * traits.footprint
        useful = not costly and free > 0 and traits.limits.count > 0
        affordable = labeler.allowance.budget > 2e6 and direct_work < 0.02
        learn_from = self.learn_from or ("both" if useful and affordable else "labels")
        steps = int(FIT_WORK / (step_work + direct_work * (1 - DIRECT_FROM) * (learn_from != "labels")))
        # An interior-point iteration on one design, times the iterations that a label takes.
        iteration = (
            1e-6
            + 2.5e-9 * traits.footprint * (1 if traits.separable or evaluator.compiled else free)
            + 2e-11 * free**3
        )
        label_work = iteration * (60 if several else 8) * (30 if len(evaluator.space.stepped) else 1)
        count = (
            10**5 if costly else int(max(200, min(100_000 if several else 30_000, LABEL_WORK / label_work)))
        )
        # With many parameters labels are soon overfitted, while unlabeled instances never repeat. But they
        # lead astray unless each has one optimum, and any equalities are met by construction.
        limits = traits.limits
        exact = not limits.equalities and (
            not limits.linear_equalities or evaluator.space.inside(pilot.x).all()
        )
        safe = bool(exact and pilot.feasible.all()) and not several and evaluator.parameter_space.size > 12
        unlabeled = learn_from == "objective" or (learn_from == "both" and safe)
        count = 0 if given else self.labels or (min(count, 4000) if unlabeled else count)
        steps = self.steps or min(steps, 6000 if costly else 24_000)
        return Plan(self.heads or (HEADS if several else 1), layers, steps, count, learn_from, unlabeled)

    def _networks(
        self, labeler: Labeler, labels: Labels, plan: "Plan", several: bool, init: Networks | None
    ) -> Networks:
        evaluator, limits, domain = labeler.evaluator, labeler.evaluator.traits.limits, labeler.domain
        if init is not None:
            grown = with_heads(init.on(domain), torch.arange(max(plan.heads, init.heads)) % init.heads)
            grown.stacks[0][-1][1].view(-1, grown.heads)[:, init.heads :] += (
                0.2 * labeler.uniform(grown.heads - init.heads).float() - 0.1
            )
            return replace(
                grown, several_optima=several, repair_suffices=False, plane=find_plane(labeler, labels)
            )
        size = evaluator.space.size
        retreats = plan.learn_from != "labels" and not limits.equalities and not bool(limits.equality.all())
        waves = (
            axis_waves(len(domain.low), FREQUENCIES, evaluator.device)
            if several and len(domain.low) <= 12
            else None
        )
        inputs = len(domain.low) + (0 if waves is None else len(waves))
        layers = fresh_layers(
            [inputs, *plan.layers, (size * (1 + retreats) + 1) * plan.heads], labeler.generator
        )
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


@dataclass(frozen=True)
class Plan:
    heads: int
    layers: tuple[int, ...]
    steps: int
    labels: int
    learn_from: str
    unlabeled: bool


class Fitting:
    """Gradient steps, with pauses in which more labels are made where the network misses."""

    def __init__(self, labeler: Labeler, networks: Networks, plan: Plan, labels: Labels) -> None:
        self.labeler, self.networks, self.plan = labeler, networks, plan
        self.space = labeler.evaluator.space
        self.layers: Layers = networks.stacks[0]
        self.optimizer = Soap(self.layers)
        self.direct: DirectLoss | None = None
        self.unsolvable, self.taken = False, 0
        self.labels, self.validation = labels, labels.where(labels.rank.isnan())
        self._add(self.labels, fresh=True, replacing=True)

    def _add(self, new: Labels, fresh: bool, replacing: bool = False) -> None:
        """Every tenth label of a fresh sample is held out, to watch for overfitting and to calibrate on."""
        self.unsolvable |= not new.feasible.all()
        new = new.where(new.feasible)
        held = (torch.arange(new.size, device=new.rank.device) % 10 == 9) & fresh
        held &= held.cumsum(0) <= 8000 - self.validation.size
        self.validation = self.validation.joined(new.where(held))
        self.labels = new.where(~held) if replacing else self.labels.joined(new.where(~held))
        self.inputs, self.targets = (
            self.networks.inputs(self.labels.parameters),
            self.space.to_unit(self.labels.x).float(),
        )

    def run(self, warm: bool) -> None:
        labeler, plan = self.labeler, self.plan
        began, end = labeler.spent(), 1 - RESERVE
        # Labels may take a simulator's whole budget, but only half of anything else.
        labeling = (end - began) * (
            1 if labeler.evaluator.simulation and labeler.allowance.deadline == math.inf else 0.5
        )
        pending = list(zip((0, *MINING), (0.04, 0.16, 0.35, 0.45)))
        fitting, step, done = 0.0, 0, 0.0
        while done < 1 and not labeler.stopped:
            if pending and done >= pending[0][0]:
                _, share = pending.pop(0)
                self._mine(
                    int(share * plan.labels), min(end, labeler.spent() + share * labeling), warm or step > 0
                )
            if (
                self.direct is None
                and plan.learn_from != "labels"
                and done >= DIRECT_FROM * (plan.learn_from == "both")
            ):
                self.direct = DirectLoss(labeler, self.networks, self.labels)
            before = labeler.spent()
            for _ in range(10):
                step += 1
                rate = RATE * min(1, step / 50, 1.4 * (1 - done)) * (1 - 0.5 * done)
                metrics = self._step(rate, max(0.0, 0.05 - 0.25 * done), end)
            fitting += labeler.spent() - before
            left = end - labeler.spent() - labeling * sum(share for _, share in pending)
            done = max(done, step / plan.steps, fitting / (fitting + max(left, 0)) if fitting else 0)
            if step % 100 == 0 and labeler.callback:
                held = self.validation if self.validation.size else self.labels
                outputs = self.space.to_unit(self.networks.proposals(self.space, held.parameters[:, :2000]))
                outputs = outputs.unflatten(1, (self.networks.heads, -1))
                metrics["loss/validation"] = (
                    self._distances(outputs, self.space.to_unit(held.x[:, :2000])).amin(0).mean()
                )
                labeler.tell({**metrics, "learning_rate": rate, "done": done})

    def _mine(self, count: int, until: float, warm: bool) -> None:
        """Labels the user's samples or fresh ones, and once the network has learned a little, some near its misses."""
        labeler, networks = self.labeler, self.networks
        if not count or labeler.spent() >= until:
            return

        def label(part: Tensor) -> Labels:
            if warm:
                return labeler.warm(part, 1 - RESERVE, networks, self.labels)
            return labeler.solve(part, 1 - RESERVE, None if networks.several_optima else Local())

        targeted = int(0.3 * count) if warm and not self.plan.unlabeled else 0
        parameters = labeler.draw(count - targeted)
        if labeler.samples is not None:
            own = labeler.samples[:, self.taken : self.taken + count - targeted]
            parameters[:, : own.shape[1]] = own
        halfway = until - 0.3 * (until - labeler.spent()) * bool(targeted)
        new = labeler.in_portions(parameters, halfway, label, 30)
        self.taken += new.size
        if targeted and new.feasible.any():
            misses = self._misses(new.where(new.feasible))
            self._add(labeler.in_portions(labeler.near(misses, targeted), until, label, 30), fresh=False)
        self._add(new, fresh=True)

    def _misses(self, labels: Labels) -> Tensor:
        """The parameters of the twentieth of `labels` that the nearest head is farthest from."""
        outputs = self.networks.by_head(labels.parameters)[: self.space.size]
        distances = self._distances(outputs, self.space.to_unit(labels.x)).amin(0)
        return take(labels.parameters, distances.topk(max(1, labels.size // 20)).indices)

    def _distances(self, unit: Tensor, targets: Tensor) -> Tensor:
        """(H, n). Overshooting a bound that the target is on is no error, since outputs are clamped."""
        targets = targets[:, None]
        error = unit - targets
        error = error * (((targets < 1) | (error < 0)) & ((targets > 0) | (error > 0)))
        return (error.square().sum(0) + 1e-9).sqrt()

    def _step(self, rate: float, sharing: float, end: float) -> dict[str, Tensor]:
        """One step. Early on the losing heads get a `sharing` of the pull, so that none is stranded."""
        labeler, networks, size, heads = self.labeler, self.networks, self.space.size, self.networks.heads
        direct = self.direct if labeler.used + 2 * BATCH <= end * labeler.allowance.budget else None
        unlabeled = direct is not None and self.plan.unlabeled
        rows = labeler.pick(self.labels.size, BATCH)
        parameters = labeler.draw(BATCH) if unlabeled else take(self.labels.parameters, rows)
        inputs = networks.inputs(parameters) if unlabeled else take(self.inputs, rows)
        with torch.enable_grad():
            layers = [
                (weight.detach().requires_grad_(), bias.detach().requires_grad_())
                for weight, bias in self.layers
            ]
            features, (weight, bias) = hidden(layers, networks.activations, inputs), layers[-1]
            bold = size * heads
            unit = torch.addmm(bias[:bold], weight[:bold], features).view(size, heads, -1)
            loss, metrics, winner = unit.new_zeros(()), {}, torch.zeros_like(rows)
            if not unlabeled:
                distances = self._distances(unit, take(self.targets, rows))
                nearest, winner = distances.min(0)
                metrics["loss/training"] = nearest.mean().detach()
                loss = nearest.mean() * (1 if direct is None else 0.1) + sharing * distances.mean()
            elif heads > 1:
                winner = self._best_heads(unit.detach(), parameters)
            if heads > 1:
                scores = torch.addmm(bias[-heads:], weight[-heads:], features)
                loss = loss + 0.002 * torch.nn.functional.cross_entropy(scores.T, winner)
            if direct is not None:
                chosen = winner.expand(size, 1, -1)
                designs = unit.gather(1, chosen)[:, 0]
                if networks.retreats:
                    # A retreat is read off the features without shaping them: its loss is too spiky for that.
                    few = slice(BATCH // 4)
                    steps = torch.addmm(
                        bias[bold : 2 * bold], weight[bold : 2 * bold], features.detach()[:, few]
                    )
                    designs = torch.cat(
                        [
                            designs,
                            designs.detach()[:, few]
                            + steps.view(size, heads, -1).gather(1, chosen[..., few])[:, 0],
                        ],
                        1,
                    )
                gradient, metrics["loss/violation"] = direct.gradient(designs.detach(), parameters)
                loss = loss + (designs * gradient).sum() / BATCH
            gradients = torch.autograd.grad(loss, [tensor for layer in layers for tensor in layer])
        self.optimizer.step(gradients, rate)
        return metrics

    def _best_heads(self, unit: Tensor, parameters: Tensor) -> Tensor:
        """Without a label, the model itself says which head wins."""
        evaluator, tiled = self.labeler.evaluator, parameters.tile(1, unit.shape[1])
        self.labeler.used += tiled.shape[1]
        values = evaluator.values(self.networks.designs(self.space, unit.flatten(1), tiled), tiled)
        return (
            evaluator.traits.limits.merit(evaluator.traits.limits.judge(values))
            .view(unit.shape[1:])
            .argmin(0)
        )
