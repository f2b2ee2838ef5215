"""Training a `MultiHead` network: winner-takes-all steps, with pauses to label where it misses."""

import torch
from torch import Tensor

from nnopt.prediction.labels import Labels
from nnopt.prediction.multi_head.direct import DirectLoss
from nnopt.prediction.multi_head.heads import Heads
from nnopt.prediction.multi_head.mining import solve_warm
from nnopt.prediction.multi_head.plan import DIRECT_FROM, Plan
from nnopt.prediction.multi_head.pricing import priced
from nnopt.prediction.soap import Soap
from nnopt.prediction.training import Training
from nnopt.problem.batches import take
from nnopt.solvers.local.method import Local

BATCH = 512
CAUTIOUS_BATCH = 128  # of those, whose retreats are trained too
# The rate rises over the first steps. It then falls by half over the run, and besides to 0 over its last 70%.
RATE, WARM_UP, DECAY = 5e-3, 50, 1.4
# Early on the losing heads get this share of the pull, so that none is stranded. It fades by a fifth of the run.
SHARING, SHARING_FADE = 0.05, 0.25
# Weights in the loss: of the scores, which must not disturb the designs; and of the labels beside the direct loss.
SCORE_WEIGHT, ANCHOR_WEIGHT = 0.002, 0.1
SMOOTHING = 1e-9  # under the root of a distance, which has no gradient at 0

# (The share of the steps after which labels are made, the share of the labels.) Later ones cost less.
MINING = ((0.0, 0.04), (0.1, 0.16), (0.25, 0.35), (0.5, 0.45))
LABELING_SHARE = 0.5  # of the budget or time; but labels may take all the calls of a costly model
# This share of new labels is drawn near that share of worst misses, which places the jumps of an optimum more exactly.
TARGETED, MISSED = 0.3, 1 / 20
LABEL_CALLS = 30  # a first guess at what one takes
HELD_EVERY, MOST_HELD = 10, 8000
CLOCK_EVERY, LOG_EVERY, LOGGED = 10, 100, 2000  # steps, steps, and held-out labels


class Fitting:
    def __init__(self, training: Training, heads: Heads, plan: Plan, labels: Labels) -> None:
        self.training, self.labeler, self.space = training, training.labeler, training.space
        self.heads, self.plan, self.optimizer = heads, plan, Soap(heads.network.blocks)
        self.direct: DirectLoss | None = None
        self.taken = 0  # of the user's samples
        self.labels = self.validation = labels.part(slice(0))
        self._add(labels, fresh=True)

    def run(self, warm: bool) -> None:
        """With `warm`, the network is good enough from the first to start labels from."""
        labeler, plan, timed = self.labeler, self.plan, self.labeler.budget.timed
        labeling = (1 - labeler.spent()) * (1 if labeler.model.calls.costly and not timed else LABELING_SHARE)
        direct_from = {"objective": 0.0, "both": DIRECT_FROM}.get(plan.learn_from)
        pending, fitting, step, done = list(MINING), 0.0, 0, 0.0
        while done < 1 and not labeler.stopped:
            if pending and done >= pending[0][0]:
                _, share = pending.pop(0)
                self._mine(int(share * plan.labels), min(1, labeler.spent() + share * labeling), warm or step > 0)
            if self.direct is None and direct_from is not None and done >= direct_from:
                self.direct = DirectLoss(labeler, self.heads, self.labels)
            before = labeler.spent()
            for _ in range(min(CLOCK_EVERY, plan.steps - step)):
                step += 1
                rate = RATE * min(1, step / WARM_UP, DECAY * (1 - done)) * (1 - done / 2)
                metrics = self._step(rate, sharing=max(0.0, SHARING - SHARING_FADE * done))
                if timed and labeler.spent() >= 1:
                    break
            # The run is as far on as its steps, or as the share of the budget or time for steps that they have used.
            fitting += labeler.spent() - before
            left = 1 - labeler.spent() - labeling * sum(share for _, share in pending)
            done = max(done, step / plan.steps, fitting / (fitting + max(left, 0)) if fitting else 0)
            labeler.reporter.show(done)
            if step % LOG_EVERY == 0 and labeler.reporter.listening:
                self.training.log(
                    {**metrics, "loss/validation": self._held_loss(), "learning_rate": rate, "done": done}
                )

    def priced(self, heads: Heads) -> Heads:
        """With the multipliers of the labels so far, where refinement can use them."""
        facts = self.labeler.model.facts
        usable = facts.derivatives == 2 and len(self.space.free)
        return priced(heads, self.space, facts.limits, self.labels) if usable else heads

    def _step(self, rate: float, sharing: float) -> dict[str, Tensor]:
        heads, size, sampler, budget = self.heads.heads, self.space.size, self.training.sampler, self.labeler.budget
        direct = self.direct if budget.remaining >= (2 + heads) * BATCH else None
        # The first so many instances have labels, and the rest are fresh.
        labeled = BATCH if direct is None else round(BATCH * (1 - self.plan.unlabeled))
        rows = sampler.pick(self.labels.size, labeled)
        parameters, inputs = take(self.labels.parameters, rows), take(self.inputs, rows)
        if labeled < BATCH:
            parameters = torch.cat([parameters, sampler.draw(BATCH - labeled)], 1)
            inputs = self.heads.network.inputs(parameters)
        with torch.enable_grad():
            network = self.heads.network.learning()
            features, (weight, bias), bold = network.features(inputs), network.layers[-1], size * heads
            unit = torch.addmm(bias[:bold], weight[:bold], features).view(size, heads, -1)
            loss, metrics, winner = unit.new_zeros(()), {}, rows.new_zeros(BATCH)
            if labeled:
                distances = _distances(unit[..., :labeled], take(self.targets, rows))
                nearest, winner[:labeled] = distances.min(0)  # the winner takes all
                metrics["loss/training"] = nearest.mean().detach()
                loss = nearest.mean() * (1 if direct is None else ANCHOR_WEIGHT) + sharing * distances.mean()
                loss = loss * (labeled / BATCH)
            if labeled < BATCH and heads > 1:
                winner[labeled:] = self._best_heads(unit.detach()[..., labeled:], parameters[:, labeled:])
            if heads > 1:
                scores = torch.addmm(bias[-heads:], weight[-heads:], features)
                loss = loss + SCORE_WEIGHT * torch.nn.functional.cross_entropy(scores.T, winner)
            if direct is not None:
                chosen = winner.expand(size, 1, -1)
                designs = unit.gather(1, chosen)[:, 0]
                if self.heads.retreats:
                    # A retreat is read off the features without shaping them: its loss is too spiky for that.
                    few, back = slice(CAUTIOUS_BATCH), slice(bold, 2 * bold)
                    steps = torch.addmm(bias[back], weight[back], features.detach()[:, few]).view(size, heads, -1)
                    cautious = designs.detach()[:, few] + steps.gather(1, chosen[..., few])[:, 0]
                    designs = torch.cat([designs, cautious], 1)
                gradient, metrics["loss/violation"] = direct.gradient(designs.detach(), parameters)
                loss = loss + (designs * gradient).sum() / BATCH
            gradients = network.gradients(loss)
        self.optimizer.step(gradients, rate)
        return metrics

    def _best_heads(self, unit: Tensor, parameters: Tensor) -> Tensor:
        """Without a label, the model itself says which head wins."""
        tiled = parameters.tile(1, unit.shape[1])
        found = self.labeler.judge(self.heads.designs(self.space, unit.flatten(1), tiled), tiled)
        return self.labeler.model.facts.limits.repaired_objective(found).view(unit.shape[1:]).argmin(0)

    def _held_loss(self) -> Tensor:
        held = (self.validation if self.validation.size else self.labels).part(slice(LOGGED))
        unit = self.space.to_unit(self.heads.proposals(self.space, held.parameters))
        return _distances(unit.unflatten(1, (self.heads.heads, -1)), self.space.to_unit(held.x)).amin(0).mean()

    def _add(self, new: Labels, fresh: bool) -> None:
        """Some labels of a `fresh` sample are held out, to watch for overfitting and to calibrate on."""
        new = new.where(new.feasible)
        held = (torch.arange(1, new.size + 1, device=self.space.device) % HELD_EVERY == 0) & fresh
        held &= held.cumsum(0) <= MOST_HELD - self.validation.size
        self.validation, self.labels = self.validation.joined(new.where(held)), self.labels.joined(new.where(~held))
        self.inputs = self.heads.network.inputs(self.labels.parameters)
        self.targets = self.space.to_unit(self.labels.x).float()

    def _mine(self, count: int, until: float, warm: bool) -> None:
        """Labels the user's samples or fresh ones, and once the network has learned a little, some near its misses."""
        labeler, sampler, several = self.labeler, self.training.sampler, self.plan.several_optima
        if not count or labeler.spent() >= until:
            return

        heads = self.priced(self.heads) if warm else self.heads

        def label(part: Tensor) -> Labels:
            if warm:
                return solve_warm(self.training, part, heads, self.labels if several else None)
            return labeler.solve(part, 1, None if several else Local())

        targeted = int(TARGETED * (1 - self.plan.unlabeled) * count) if warm else 0
        parameters = sampler.draw(count - targeted)
        if sampler.samples is not None:
            own = sampler.samples[:, self.taken : self.taken + count - targeted]
            parameters[:, : own.shape[1]] = own
        fresh_until = until - TARGETED * (until - labeler.spent()) if targeted else until
        new = labeler.in_portions(parameters, fresh_until, label, LABEL_CALLS)
        self.taken += new.size
        if targeted and new.feasible.any():
            near = sampler.near(self._misses(new.where(new.feasible)), targeted)
            self._add(labeler.in_portions(near, until, label, LABEL_CALLS), fresh=False)
        self._add(new, fresh=True)

    def _misses(self, labels: Labels) -> Tensor:
        """The parameters of the `labels` that the nearest head is farthest from."""
        unit = self.heads.outputs(labels.parameters)[: self.space.size]
        distances = _distances(unit, self.space.to_unit(labels.x)).amin(0)
        return take(labels.parameters, distances.topk(max(1, int(MISSED * labels.size))).indices)


def _distances(unit: Tensor, targets: Tensor) -> Tensor:
    """(H, n), from `unit` (D, H, n) to `targets` (D, n). Overshooting a bound that the target is on is no error."""
    targets = targets[:, None]
    error = unit - targets
    error = error * (((targets < 1) | (error < 0)) & ((targets > 0) | (error > 0)))
    return (error.square().sum(0) + SMOOTHING).sqrt()
