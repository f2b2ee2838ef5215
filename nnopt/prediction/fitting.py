"""Training a `MultiHead` network: winner-takes-all steps, with pauses to label where it misses."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from nnopt.prediction.direct import DirectLoss
from nnopt.prediction.labels import Labeler, Labels
from nnopt.prediction.networks import Layers, Networks, hidden
from nnopt.prediction.soap import Soap
from nnopt.problem.batches import take
from nnopt.solvers.local import Local

BATCH = 512
RATE = 5e-3
# The shares of the steps after which more labels are made, and from which the objective is learned directly.
MINING = (0.1, 0.25, 0.5)
DIRECT_FROM = 0.25


@dataclass(frozen=True)
class Plan:
    heads: int
    layers: tuple[int, ...]
    steps: int
    labels: int
    learn_from: str
    unlabeled: bool


class Fitting:
    def __init__(self, labeler: Labeler, networks: Networks, plan: Plan, labels: Labels) -> None:
        self.labeler, self.networks, self.plan = labeler, networks, plan
        self.space = labeler.evaluator.space
        self.layers: Layers = networks.stacks[0]
        self.optimizer = Soap(self.layers)
        self.direct: DirectLoss | None = None
        self.taken = 0
        self.labels, self.validation = labels, labels.where(labels.rank.isnan())
        self._add(self.labels, fresh=True, replacing=True)

    def _add(self, new: Labels, fresh: bool, replacing: bool = False) -> None:
        """Every tenth label of a fresh sample is held out, to watch for overfitting and to calibrate on."""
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
        timed = labeler.allowance.deadline < math.inf
        # Labels may take a simulator's whole budget, but only half of anything else.
        labeling = (1 - labeler.spent()) * (1 if labeler.evaluator.simulation and not timed else 0.5)
        pending = list(zip((0, *MINING), (0.04, 0.16, 0.35, 0.45)))
        fitting, step, done = 0.0, 0, 0.0
        while done < 1 and not labeler.stopped:
            if pending and done >= pending[0][0]:
                _, share = pending.pop(0)
                self._mine(int(share * plan.labels), min(1, labeler.spent() + share * labeling), warm or step > 0)
            if (
                self.direct is None
                and plan.learn_from != "labels"
                and done >= DIRECT_FROM * (plan.learn_from == "both")
            ):
                self.direct = DirectLoss(labeler, self.networks, self.labels)
            before = labeler.spent()
            for _ in range(min(10, plan.steps - step)):
                step += 1
                rate = RATE * min(1, step / 50, 1.4 * (1 - done)) * (1 - 0.5 * done)
                metrics = self._step(rate, max(0.0, 0.05 - 0.25 * done))
                if timed and labeler.spent() >= 1:
                    break
            fitting += labeler.spent() - before
            left = 1 - labeler.spent() - labeling * sum(share for _, share in pending)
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
                return labeler.warm(part, 1, networks, self.labels)
            return labeler.solve(part, 1, None if networks.several_optima else Local())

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

    def _step(self, rate: float, sharing: float) -> dict[str, Tensor]:
        """One step. Early on the losing heads get a `sharing` of the pull, so that none is stranded."""
        labeler, networks, size, heads = self.labeler, self.networks, self.space.size, self.networks.heads
        direct = self.direct if labeler.used + (2 + heads) * BATCH <= labeler.allowance.budget else None
        unlabeled = direct is not None and self.plan.unlabeled
        rows = labeler.pick(self.labels.size, BATCH)
        parameters = labeler.draw(BATCH) if unlabeled else take(self.labels.parameters, rows)
        inputs = networks.inputs(parameters) if unlabeled else take(self.inputs, rows)
        with torch.enable_grad():
            layers = [
                (weight.detach().requires_grad_(), bias.detach().requires_grad_()) for weight, bias in self.layers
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
                    steps = torch.addmm(bias[bold : 2 * bold], weight[bold : 2 * bold], features.detach()[:, few])
                    designs = torch.cat(
                        [
                            designs,
                            designs.detach()[:, few] + steps.view(size, heads, -1).gather(1, chosen[..., few])[:, 0],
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
        return evaluator.traits.limits.merit(evaluator.traits.limits.judge(values)).view(unit.shape[1:]).argmin(0)
