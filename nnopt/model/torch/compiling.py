"""What is known of a torch function from a recording of it. It is kept with the problem, for as long as it is true."""

from dataclasses import dataclass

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

    def give_up(self, obstacle: str) -> None:
        self.copy, self.obstacle = None, obstacle

    def note_slopes(self, slopes: Tensor | None) -> None:
        self.slopes = slopes


def recall(caller: Caller, recorder: Recorder, outputs: dict[str, Tensor]) -> Known:
    """Or else a new entry, which `compile_copy` completes."""
    problem, recording = caller.problem, recorder.recording(outputs)
    remembered: list[Known] = problem.memory(caller.device)
    for known in remembered if recording else ():
        if known.recording == recording:
            return known
    return Known(recording, Limits(problem, shapes_of(outputs), caller.device), obstacle=recorder.obstacle)


def compile_copy(known: Known, caller: Caller, x: Tensor, parameters: Tensor, values: Tensor, typical: Tensor) -> None:
    """From the designs at which it was recorded, and the model's `values` there. Nothing is done twice."""
    if known.copy or known.obstacle:
        return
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
