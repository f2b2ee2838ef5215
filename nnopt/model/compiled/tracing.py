"""Our own torch functions as tapes, so that compiled code need not say again what they do."""

from collections.abc import Callable

import torch
from torch import Tensor

from nnopt.model.compiled.copy import MOST_NODES
from nnopt.model.compiled.lowering import lower
from nnopt.model.compiled.scheduling import schedule
from nnopt.model.torch.guard import Uploads
from nnopt.model.torch.recording import Recorder
from nnopt.native.tape import Tape


def tape_of(function: Callable[[Tensor], Tensor], size: int) -> Tape:
    """Of a function from (size, n) to (outputs, n), in float64."""
    with torch.inference_mode(False), torch.enable_grad():
        inputs = {"inputs": torch.ones(2, size, dtype=torch.float64, device="cpu")}
        with Recorder(Uploads(torch.device("cpu")), inputs, None) as recorder:
            outputs = {"outputs": function(inputs["inputs"].T).T}
        recording = recorder.recording(outputs)
    assert recording is not None
    graph, named = lower(recording, inputs, MOST_NODES)
    return schedule(graph, named["inputs"], named["outputs"])
