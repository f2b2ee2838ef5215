"""What is known of a torch function from a recording of it. It is kept with the problem, for as long as it is true."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from nnopt.model.compiled.copy import VALUES_SHARE, Copy, copy_of, node_limit
from nnopt.model.compiled.graph import Untraceable
from nnopt.model.compiled.lowering import lower
from nnopt.model.torch.caller import Caller, shapes_of
from nnopt.model.torch.recording import Recorder, Recording
from nnopt.problem.limits import Limits

REMEMBERED = 4  # recordings of one problem
# Rounding can grow without bound at a design, as in an unstable trajectory. A wrong copy is wrong at nearly all.
AGREEING = 2 / 3


@dataclass
class Known:
    recording: Recording | None
    limits: Limits
    copy: Copy | None = None
    obstacle: str | None = None  # to a copy
    slopes: Tensor | None = None  # of the limits that are declared linear, once a probe has found them

    def __getstate__(self) -> dict[str, Any]:
        """A result may be sent to another process, which has no use for a recording."""
        return vars(self) | {"recording": None}

    def give_up(self, obstacle: str) -> None:
        self.copy, self.obstacle = None, obstacle

    def note_slopes(self, slopes: Tensor | None) -> None:
        self.slopes = slopes


def had_copy(caller: Caller) -> bool:
    """Whether the model last had one, which gave all the derivatives that a probe needs."""
    remembered = caller.problem.memory(caller.device)
    return bool(remembered and remembered[0].copy) and not caller.problem.linear and not caller.strained


def recall(caller: Caller, recorder: Recorder, outputs: dict[str, Tensor]) -> Known:
    """Or else a new entry, which `compile_copy` completes."""
    problem, recording = caller.problem, recorder.recording(outputs)
    remembered: list[Known] = problem.memory(caller.device)
    for known in remembered if recording else ():
        if known.recording == recording:
            return known
    return Known(recording, Limits(problem, shapes_of(outputs), caller.device), obstacle=recorder.obstacle)


def compile_copy(
    known: Known, caller: Caller, x: Tensor, parameters: Tensor, values: Tensor, typical: Tensor, posing: bool = True
) -> None:
    """From the designs at which it was recorded, and the model's `values` there. Nothing is done twice.

    A run that will search is `posing`, since its plan depends on whether the copy's derivatives turn out too large.
    """
    if not known.copy and not known.obstacle:
        _lower(known, caller, x, parameters, values, typical)
    if known.copy and posing:
        try:
            known.copy.pose(restating=True)
        except Untraceable as obstacle:
            known.give_up(str(obstacle))


def _lower(known: Known, caller: Caller, x: Tensor, parameters: Tensor, values: Tensor, typical: Tensor) -> None:
    assert known.recording is not None
    limit = node_limit(len(caller.space.free), len(known.recording.steps))
    unjudged = set(known.limits.unjudged.tolist())
    spare = [name for name, rows in known.limits.rows.items() if unjudged.issuperset(rows)]
    try:
        trace = lower(known.recording, caller.inputs(x, parameters), int(VALUES_SHARE * limit), spare)
        copy = copy_of(trace, known.limits, caller.space, caller.parameter_space, limit)
        if np.mean(copy.agrees(caller.elements(x, parameters), values.numpy(), typical.numpy())) < AGREEING:
            raise Untraceable("a compiled copy that gave other values")
        known.copy = copy
    except Untraceable as obstacle:
        known.obstacle = str(obstacle)
    remembered = caller.problem.memory(caller.device)
    remembered[:] = [known, *remembered[: REMEMBERED - 1]]
