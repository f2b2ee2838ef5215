"""A simulator as a `Model`."""

from dataclasses import replace

import torch
from torch import Tensor

from nnopt.model.interface import Facts, Health, Reading, Request, Route
from nnopt.model.simulator.earlier import MOST_RUNS, Runs, journaled, read_runs
from nnopt.model.simulator.simulation import Simulation


class SimulatorModel:
    needs_autograd, may_need_autograd, route = False, False, Route()

    def __init__(self, simulation: Simulation, facts: Facts) -> None:
        self.problem, self.device, self.calls = simulation.problem, simulation.device, simulation.calls
        self.space, self.facts, self._simulation = self.problem.spaces(self.device)[0], facts, simulation
        simulation.expect(facts.limits.outputs)
        table, self._journal_is_read = simulation.simulator.runs, False
        self._runs = [] if table is None or facts.hopeless else [read_runs(table, self.problem, facts.limits)]
        self._runs += [journaled(simulation.first_calls, self.problem, facts.limits)]

    def note_roughness(self, rounded: bool, varies: bool) -> None:
        self.facts = replace(self.facts, rough=rounded or varies, varies=varies)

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

    @property
    def earlier_count(self) -> int:
        """A journal's calls join only once the function has had to answer one. Until then this may be the very run that
        wrote them, which must take the same course again.
        """
        replay = self._simulation.replay
        if replay and replay.has_left_its_course and not self._journal_is_read:
            self._runs += [journaled(replay.unseen(MOST_RUNS), self.problem, self.facts.limits)]
            self._journal_is_read = True
        return sum(runs.size for runs in self._runs)

    def earlier(self, others: Tensor) -> tuple[Tensor, Tensor, Tensor] | None:
        return Runs.joined(self._runs).stacked(self.facts.limits, others) if self.earlier_count else None

    def snapshot(self, if_faster: bool = False) -> None:
        return None

    def distrust(self) -> None:
        pass

    def vouch(self, request: Request) -> None:
        self._simulation.check_answers(request)
