"""A `Simulator` at work: batches of tensors in, batches of tensors out, and faults as NaN."""

import math
import os
import time
from collections import Counter, deque
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nnopt.model.interface import Calls, Purpose, Request
from nnopt.model.simulator.earlier import read_runs
from nnopt.model.simulator.journal import Arguments, Journal, Outputs
from nnopt.model.simulator.outcomes import (
    Outcome,
    SimulatorError,
    WrongShape,
    described,
    fault,
    read_outcomes,
    shapes_of,
)
from nnopt.model.simulator.replay import Replay
from nnopt.model.simulator.workers import Workers, is_fatal
from nnopt.problem.definition import Problem
from nnopt.problem.limits import Shapes
from nnopt.problem.simulator import Simulator
from nnopt.problem.variables import Choice, Integer

# After this many failures in a row, calls that worked before are made again, to tell an outage from a bad region.
PATIENCE, RETRIES = 12, 3


class Sample(NamedTuple):
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]  # means over the replications
    errors: dict[str, Tensor]  # their standard errors, if there are several


class Simulation:
    def __init__(self, problem: Problem, simulator: Simulator, device: torch.device) -> None:
        self.problem, self.simulator, self.device, self.random = problem, simulator, device, simulator.random
        if simulator.runs is not None:
            read_runs(simulator.runs, problem, None)
        self.shapes: Shapes = {}
        self.undefined_shapes: Shapes = {}  # of a failed answer, so perhaps not the real ones
        self.failures = 0
        self.first_failure: str | None = None
        self.outage: str | None = None  # the failure of calls that worked before. No more are made.
        self._first_error: BaseException | None = None
        self._begun: set[Purpose] = set()
        self._streak, self._patience = 0, PATIENCE
        self._worked: deque[Arguments] = deque(maxlen=RETRIES)
        self._fatal: dict[str, str] = {}  # calls that hung or killed their workers, too costly to try twice in a run
        self.workers = Workers(simulator)
        width = max(1, (self.workers.width() or 1) // simulator.replications)
        self.calls = Calls(True, self.random, simulator.replications, interruptible=True, width=width)
        self.first_calls: list[tuple[Arguments, Outputs]] = []  # the probe's
        self._probing = True
        self.replay = None
        if simulator.journal is not None:
            names = [*problem.arguments, *(["seed"] if self.random else [])]
            journal = Journal(simulator.journal, str(simulator.version), names)
            self.replay = Replay(journal, simulator.version is not None, self._ask)

    def close(self) -> None:
        self.workers.close()
        if self.replay:
            self.replay.journal.close()

    def expect(self, shapes: Shapes) -> None:
        """From now on, a call that gives other outputs than these has failed."""
        self.shapes, self._probing = shapes, False

    def give_up(self) -> SimulatorError:
        """The error for a simulator that has only failed."""
        error = SimulatorError(f"all {self.failures} calls to the simulator failed. The first: {self.first_failure}")
        error.__cause__ = self._first_error
        return error

    def sample(self, request: Request) -> Sample:
        """Charges the calls that were made: fewer after the deadline or an outage, and more after a test for one."""
        budget, purpose = request.budget, request.purpose
        inputs, owner, replications = self._unpack(request)
        calls = self._calls(inputs, request.seeds[owner], replications, purpose)
        # An answer needs one design at least, so the clock does not cut the first.
        sure = 0 if purpose in self._begun else replications
        self._begun.add(purpose)
        committed = budget.evaluations + replications * owner.bincount(minlength=budget.accounts)
        spare = (budget.calls - committed[owner].double()).repeat_interleave(replications).tolist()
        outcomes, made = self._outcomes(calls, purpose, budget.deadline, sure, spare)
        budget.charge(owner, owner.new_tensor(made).view(len(owner), replications).sum(1))
        outputs, errors = {}, {}
        for name, shape in self.shapes.items():
            undefined = np.full(shape, np.nan)
            draws = np.array([o[name] if isinstance(o, dict) else undefined for o in outcomes])
            grouped = torch.tensor(draws, device=self.device).reshape(len(owner), replications, *shape)
            outputs[name] = grouped.mean(1)
            if replications > 1:
                errors[name] = grouped.std(1) / math.sqrt(replications)
        return Sample(inputs, outputs, errors)

    def check_answers(self, request: Request) -> None:
        """Lets the function have the last word on answers that came from a journal."""
        if self.replay and self.replay.count and not self.outage:
            inputs, owner, replications = self._unpack(request)
            for call in self._calls(inputs, request.seeds[owner], replications, request.purpose)[::replications]:
                self.replay.check_answer(call)

    def _unpack(self, request: Request) -> tuple[dict[str, Tensor], Tensor, int]:
        """The inputs by name, each design's instance, and the replications."""
        space, parameter_space = self.problem.spaces(self.device)
        budget, owner = request.budget, request.owner
        owner = budget.everyone(request.x.shape[1] // budget.accounts) if owner is None else owner
        inputs = space.decode(request.x) | parameter_space.decode(request.parameters)
        return inputs, owner, request.replications or self.calls.replications

    def _calls(self, inputs: dict[str, Tensor], seeds: Tensor, replications: int, purpose: Purpose) -> list[Arguments]:
        kinds, columns, calls = self.problem.variables | self.problem.parameters, {}, []
        for name in self.problem.arguments:
            whole = isinstance(kinds[name], Integer) and not isinstance(kinds[name], Choice)
            columns[name] = (inputs[name].long() if whole else inputs[name]).tolist()
        for row, seed in enumerate(seeds.tolist()):
            design = {name: column[row] for name, column in columns.items()}
            if self.random:
                calls += [design | {"seed": each} for each in _seeds(seed, replications, purpose)]
            else:
                calls.append(design)
        return calls

    def _outcomes(
        self, calls: list[Arguments], purpose: Purpose, deadline: float, sure: int, spare: list[float]
    ) -> tuple[list[Outcome | None], list[int]]:
        """Replays what the journal has, and runs the rest. Also gives the calls that each has cost.

        Outcomes are reviewed in the order of the calls, so that nothing depends on which worker was faster.
        """
        replay = self.replay
        keys = [replay.journal.key(call, again=purpose == "repeat") for call in calls] if replay else []
        outcomes: list[Outcome | None] = [*replay.find(calls, keys)] if replay else [None] * len(calls)
        if self._fatal:
            outcomes = [outcome or self._fatal.get(repr(call)) for call, outcome in zip(calls, outcomes)]
        missing = [at for at, outcome in enumerate(outcomes) if outcome is None]
        groups = self._batches(calls, missing) if self.simulator.vectorized else [[at] for at in missing]

        def finish(group: int, value: Any) -> None:
            found = dict(zip(groups[group], self._read(value, len(groups[group]))))
            if len(found) == 1 and is_fatal(value):
                self._fatal[repr(calls[groups[group][0]])] = described(value)
            if replay:
                replay.store([(keys[at], o) for at, o in found.items() if isinstance(o, dict) and self._fits(o)])
            for at, outcome in found.items():
                outcomes[at] = outcome

        def halted(group: int) -> bool:
            return bool(self.outage) or (groups[group][0] >= sure and time.perf_counter() >= deadline)

        arguments = [self._arguments([calls[at] for at in group]) for group in groups]
        made, retried, waiting = [0] * len(calls), 0, set(missing)
        with closing(self.workers.run(arguments, finish, halted, deadline < math.inf)) as ended:
            for at, call in enumerate(calls):
                # The outputs that all must have are learned from the whole of the first batch.
                while at in waiting or (waiting and not self.shapes):
                    waiting.difference_update(groups[next(ended)])
                if not at and not self.shapes:
                    self._learn_shapes(outcomes)
                if (outcome := outcomes[at]) is not None:
                    outcomes[at], made[at] = self._review(outcome, call), 1
                    if self._streak >= self._patience and not self.outage:
                        made[at] += self._test_for_outage(spare[at] - retried)
                        retried += made[at] - 1
        return outcomes, made

    def _read(self, value: Any, count: int) -> list[Outcome]:
        """From what one call of the function returned or raised, for `count` designs."""
        if isinstance(value, BaseException):
            self._first_error = self._first_error or value
            return [described(value)] * count
        try:
            rows = count if self.simulator.vectorized else None
            return read_outcomes(value, self.problem.objective or "objective", rows)
        except WrongShape as error:
            if not self.shapes:  # a mistake in the function, rather than a call that went wrong
                raise
            return [str(error)] * count

    def _ask(self, call: Arguments) -> Outcome:
        """One call that goes to the function, whatever the journal has."""
        values: list[Any] = []
        list(self.workers.run([self._arguments([call])], lambda _, value: values.append(value), lambda _: False, False))
        return self._read(values[0], 1)[0]

    def _batches(self, calls: list[Arguments], positions: list[int]) -> list[list[int]]:
        """One batch for each seed and worker."""
        by_seed: dict[int | None, list[int]] = {}
        for position in positions:
            by_seed.setdefault(calls[position]["seed"] if self.random else None, []).append(position)
        width = self.workers.width() or os.cpu_count() or 1
        return [part.tolist() for same in by_seed.values() for part in np.array_split(same, width) if len(part)]

    def _arguments(self, calls: list[Arguments]) -> Arguments:
        if self.simulator.vectorized:
            arguments = calls[0] | {name: np.array([call[name] for call in calls]) for name in self.problem.arguments}
        else:
            arguments = {
                name: np.array(value) if isinstance(value, list) else value for name, value in calls[0].items()
            }
        return self.problem.with_parts(arguments)

    def _learn_shapes(self, outcomes: list[Outcome | None]) -> None:
        """By the majority, since any one call may have gone wrong."""
        good = [shapes_of(outcome) for outcome in outcomes if isinstance(outcome, dict) and self._fits(outcome)]
        votes = Counter(frozenset(shapes.items()) for shapes in good)
        self.shapes = max(good, key=lambda shapes: (votes[frozenset(shapes.items())], len(shapes)), default={})

    def _fits(self, outputs: dict[str, Any]) -> bool:
        return not fault(outputs, self.problem.objective) and (not self.shapes or shapes_of(outputs) == self.shapes)

    def _review(self, outcome: Outcome, call: Arguments) -> Outcome:
        """Counts a failure, and gives it as text."""
        if isinstance(outcome, dict) and self._fits(outcome):
            self._streak = 0
            self._worked.append(call)
            self.first_calls += [(call, outcome)] * (self._probing and not self.random)
            return outcome
        failure = fault(outcome, self.problem.objective)
        if isinstance(outcome, dict):
            self.undefined_shapes = max(self.undefined_shapes, shapes_of(outcome), key=len)
            failure = failure or f"its outputs must stay {self.shapes}, got {shapes_of(outcome)}"
        self.failures, self.first_failure = self.failures + 1, self.first_failure or failure
        self._streak += bool(self._worked)
        return str(failure)

    def _test_for_outage(self, spare: float) -> int:
        """Makes calls that worked before, if the budget has room, until one works again. Returns how many it made."""
        made, failure = 0, None
        while made < RETRIES <= spare and (failure or not made):
            outcome = self._ask(self._worked[made % len(self._worked)])
            made, failure = made + 1, fault(outcome, self.problem.objective)
            self.failures += bool(failure)
        # Where failures are the designs' own, each test waits twice as long as the last.
        self.outage, self._patience = failure, 2 * self._patience
        return made


def _seeds(seed: int, count: int, purpose: Purpose) -> list[int]:
    """Even seeds for the search and odd ones for verifying, so that the two never share a draw."""
    fresh = purpose == "verify"
    states = np.random.SeedSequence([seed, fresh]).generate_state(count)
    return [int(state) // 4 * 2 + fresh for state in states]
