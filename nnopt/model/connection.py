"""From a problem to its `Model`. This is the one place that asks what kind of function the user gave."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import NamedTuple

import torch

from nnopt.model.interface import Calls, Facts, Model
from nnopt.model.probing import Probe, Survey
from nnopt.model.simulator.model import SimulatorModel
from nnopt.model.simulator.probe import probe_simulator
from nnopt.model.simulator.simulation import Simulation
from nnopt.model.torch.caller import Caller
from nnopt.model.torch.model import TorchModel
from nnopt.model.torch.probe import probe_torch
from nnopt.problem.definition import Problem
from nnopt.problem.simulator import Simulator


class Connection(NamedTuple):
    """Two ways to a model: finding its facts by a probe, or knowing them already, as a predictor does."""

    calls: Calls
    probe: Callable[[Survey], Probe]
    knowing: Callable[[Facts], Model]


@contextmanager
def connect(problem: Problem, device: torch.device) -> Iterator[Connection]:
    """Any workers end with the block. In it, gradients are on only where needed, whatever mode the caller is in."""
    with torch.inference_mode(False), torch.no_grad():
        if isinstance(problem.model, Simulator):
            with closing(Simulation(problem, problem.model, device)) as simulation:
                yield Connection(
                    simulation.calls, partial(probe_simulator, simulation), partial(SimulatorModel, simulation)
                )
        else:
            caller = Caller(problem, device)
            yield Connection(TorchModel.calls, partial(probe_torch, caller), partial(TorchModel, caller))
