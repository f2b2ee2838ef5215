"""What ties a predictor to its problem: the declaration, and the model's values at some designs."""

from typing import Any, NamedTuple

from torch import Tensor

from nnopt.prediction.labels import Labeler
from nnopt.problem.evaluator import Evaluator
from nnopt.problem.guard import Guard
from nnopt.problem.limits import Limits

DESIGNS = 16


class Fingerprint(NamedTuple):
    """A simulator is never called for one; its `version` vouches for its code."""

    declaration: dict[str, Any]
    x: Tensor
    parameters: Tensor
    values: Tensor

    @staticmethod
    def take(labeler: Labeler) -> "Fingerprint":
        """Its calls are not counted here: training sets them aside before it begins."""
        evaluator = labeler.evaluator
        count = 0 if evaluator.simulation else DESIGNS
        x, parameters = (
            evaluator.space.from_unit(labeler.uniform(evaluator.space.size, count)),
            labeler.draw(count),
        )
        return Fingerprint(evaluator.problem.describe(), x, parameters, evaluator.values(x, parameters) if count else x)

    def check_declaration(self, evaluator: Evaluator, what: str) -> None:
        if changed := [key for key, value in evaluator.problem.describe().items() if self.declaration[key] != value]:
            raise _refusal(what, f"this one differs in its {' and '.join(changed)}")

    def check_values(self, evaluator: Evaluator, limits: Limits, what: str) -> bool:
        """Also says whether the model needs its guard on this evaluator's device."""
        device, guard = evaluator.device, Guard(evaluator.device)
        if not self.x.shape[1]:
            return False
        inputs = evaluator.inputs(self.x.to(device), self.parameters.to(device))
        with guard:
            outputs = evaluator.call(inputs, None)
        if {name: tuple(value.shape[1:]) for name, value in outputs.items()} != limits.outputs:
            raise _refusal(what, f"its outputs were {limits.outputs}")
        # A float32 model rounds differently from one machine or batch to the next.
        tolerance = 1e-4 if guard.single_precision else 1e-9
        values = limits.stack(inputs | outputs).to(self.values.device)
        if mismatch := limits.first_mismatch(self.values, values, tolerance):
            raise _refusal(what, f"the model's formulas have changed (for one design, {mismatch})")
        return guard.needed


def _refusal(what: str, cause: str) -> ValueError:
    return ValueError(f"{what} was trained for another problem: {cause}. Train a new predictor")
