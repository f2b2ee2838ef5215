"""A simulator as a `Model`."""

import torch
from torch import Tensor

from nnopt.model.interface import Facts, Health, Reading, Request, Route
from nnopt.model.simulator.simulation import Simulation


class SimulatorModel:
    needs_autograd, may_need_autograd, route = False, False, Route()

    def __init__(self, simulation: Simulation, facts: Facts) -> None:
        self.problem, self.device, self.calls = simulation.problem, simulation.device, simulation.calls
        self.space, self.facts, self._simulation = self.problem.spaces(self.device)[0], facts, simulation
        simulation.expect(facts.limits.outputs)

    @property
    def health(self) -> Health:
        simulation = self._simulation
        replays = simulation.replay.count if simulation.replay else 0
        return Health(simulation.failures, simulation.first_failure, simulation.outage, replays)

    @property
    def program_limits(self) -> int:
        return self.facts.limits.count

    def evaluate(self, request: Request, terms: bool = False) -> Reading:
        sample, limits = self._simulation.sample(request), self.facts.limits
        values = limits.stack(sample.inputs | sample.outputs)
        if not sample.errors:
            return Reading(values)
        exact = {name: torch.zeros_like(value) for name, value in sample.inputs.items()}
        return Reading(values, limits.stack(exact | sample.errors))

    def expand(self, request: Request, weights: Tensor | None) -> list[Tensor]:
        raise TypeError("a simulator has no exact derivatives")

    def terms(self, x: Tensor, parameters: Tensor, residuals: Tensor) -> None:
        return None

    def prepare(self, request: Request) -> None:
        pass

    def compiled(self, x: Tensor, parameters: Tensor, held: bool = False) -> None:
        return None

    def snapshot(self, if_faster: bool = False) -> None:
        return None

    def distrust(self) -> None:
        pass

    def vouch(self, request: Request) -> None:
        self._simulation.check_answers(request)
