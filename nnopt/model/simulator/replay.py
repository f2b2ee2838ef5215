"""Replaying a journal, and making sure that it still speaks for the function.

A `version` vouches for that. Without one, a replayed call is made for real before the journal is first trusted, and so
is the call behind any answer. Each of them has been counted once already, as a replay.
"""

from collections.abc import Callable

import numpy as np

from nnopt.model.simulator.journal import Arguments, Journal, Outputs
from nnopt.model.simulator.outcomes import Outcome, SimulatorError, fault, shapes_of

TRIES = 3  # of a check, since a call may fail now and then


class Replay:
    def __init__(self, journal: Journal, vouched: bool, ask: Callable[[Arguments], Outcome]) -> None:
        """`ask` calls the function itself."""
        self.journal, self._vouched, self._ask = journal, vouched, ask
        self.count = 0  # calls that an earlier run has saved this one
        self._fresh: set[str] = set()  # keys that the function has answered in this run
        self._reference: Outputs | None = None  # the first call that was checked

    def find(self, calls: list[Arguments], keys: list[str]) -> list[Outputs | None]:
        stored = [None if found is None or fault(found, None) else found for found in self.journal.get(keys)]
        earlier = [call for call, key, found in zip(calls, keys, stored) if found and key not in self._fresh]
        self.count += len(earlier)
        if earlier and not self._vouched and self._reference is None:
            # The first design is often a round one, at which an edit is the least likely to show.
            self._check(earlier[::-1][:TRIES])
        return stored

    def store(self, answered: list[tuple[str, Outputs]]) -> None:
        self.journal.put(answered)
        self._fresh.update(key for key, _ in answered)

    def check_answer(self, call: Arguments) -> None:
        if not self._vouched and self._reference is not None and self.journal.key(call) not in self._fresh:
            self._check([call] * TRIES)

    def _check(self, calls: list[Arguments]) -> None:
        """On the first of these calls that works."""
        for call in calls:
            key = self.journal.key(call)
            (stored,) = self.journal.get([key])
            if stored is None:
                return
            fresh = self._ask(call)
            if (failure := fault(fresh, None)) or isinstance(fresh, str):
                continue
            if change := _difference(stored, fresh, self._reference or stored):
                raise ValueError(
                    f"the function has changed since the journal {self.journal.path} was written: for one call, "
                    f"{change}. Name another journal, or restore the function"
                )
            self._fresh.add(key)
            self.count, self._reference = self.count - 1, self._reference or stored
            return
        raise SimulatorError(
            f"the journal {self.journal.path} cannot be checked, since the function now fails on a call that it once "
            f"answered: {failure}. Run again once it works; if it has changed, name another journal"
        )


def _difference(stored: Outputs, fresh: Outputs, reference: Outputs) -> str | None:
    """In words, where two answers to one call differ by more than rounding. `reference` has outputs of usual size."""
    if not shapes_of(stored) == shapes_of(fresh) == shapes_of(reference):
        return f"its outputs were {shapes_of(stored)}, and are now {shapes_of(fresh)}"
    for name in stored:
        before, now = np.ravel(stored[name]), np.ravel(fresh[name])
        rounding = 1e-13 * np.minimum(np.abs(np.ravel(reference[name])), 1)
        for at in np.flatnonzero(~np.isclose(before, now, rtol=1e-9, atol=rounding))[:1]:
            return f"{name!r} was {before[at]:.12g}, and is now {now[at]:.12g}"
    return None
