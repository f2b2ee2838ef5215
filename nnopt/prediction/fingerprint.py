"""What ties a predictor to its problem: the declaration, and the model's values at some designs."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nnopt.model.budget import Budget
from nnopt.model.interface import Calls, Facts, Model, Request
from nnopt.model.torch.caller import Caller, shapes_of
from nnopt.prediction.sampling import Sampler
from nnopt.problem.definition import Problem

DESIGNS = 16
# A float32 model rounds differently from one machine or batch to the next.
TOLERANCE, SINGLE_TOLERANCE = 1e-9, 1e-4


def designs_for(calls: Calls) -> int:
    """A costly model is never called for a fingerprint; its `version` vouches for its code."""
    return 0 if calls.costly else DESIGNS


class Fingerprint(NamedTuple):
    declaration: dict[str, Any]
    x: Tensor
    parameters: Tensor
    values: Tensor

    @staticmethod
    def take(model: Model, sampler: Sampler, budget: Budget) -> Fingerprint:
        space, count = model.space, designs_for(model.calls)
        x, parameters = space.from_unit(sampler.uniform(space.size, count)), sampler.draw(count)
        request = Request(x, parameters, None, budget.evaluations.new_zeros(1), budget)
        return Fingerprint(model.problem.describe(), x, parameters, model.evaluate(request).values if count else x)

    def check_declaration(self, problem: Problem, what: str) -> None:
        if changed := [key for key, value in problem.describe().items() if self.declaration[key] != value]:
            raise _refusal(what, f"this one differs in its {' and '.join(changed)}")

    def check_values(self, problem: Problem, device: torch.device, facts: Facts, what: str) -> Facts:
        """Returns the facts with what is known only on this device: whether the model needs its guard."""
        if not self.x.shape[1]:
            return facts
        caller, limits = Caller(problem, device), facts.limits
        inputs = caller.inputs(self.x.to(device), self.parameters.to(device))
        with (guard := caller.guard()):
            outputs = caller(inputs, None)
        if shapes_of(outputs) != limits.outputs:
            raise _refusal(what, f"its outputs were {limits.outputs}")
        values = limits.stack(inputs | outputs).to(self.values.device)
        tolerance = SINGLE_TOLERANCE if guard.single_precision else TOLERANCE
        if mismatch := limits.first_mismatch(self.values, values, tolerance):
            raise _refusal(what, f"the model's formulas have changed (for one design, {mismatch})")
        return replace(facts, guarded=guard.needed)


def _refusal(what: str, cause: str) -> ValueError:
    return ValueError(f"{what} was trained for another problem: {cause}. Train a new predictor")
