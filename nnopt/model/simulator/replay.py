"""Replaying a journal, and making sure that it still speaks for the function.

A `version` vouches for that. Without one, a replayed call is made for real before the journal is first trusted, and so
is the call behind any answer. Each of them has been counted once already, as a replay.
"""

import json
from collections.abc import Callable

import numpy as np

from nnopt.model.simulator.journal import Arguments, Journal, Outputs
from nnopt.model.simulator.outcomes import Outcome, SimulatorError, fault, shapes_of

TRIES = 3  # of a check, since a call may fail now and then
# A function that varies by itself may differ from its journal by this many times that, since one repeat may have varied
# little by chance; but by no more than this share.
JITTER_MARGIN, MOST_JITTER = 1000, 0.1


class Replay:
    def __init__(self, journal: Journal, vouched: bool, ask: Callable[[Arguments], Outcome]) -> None:
        """`ask` calls the function itself."""
        self.journal, self._vouched, self._ask = journal, vouched, ask
        self.count = 0  # calls that an earlier run has saved this one
        self._fresh: set[str] = set()  # keys that the function has answered in this run
        self._reference: Outputs | None = None  # the first call that was checked
        self._seen: set[str] = set()  # keys that this run has asked for
        self.has_left_its_course = False  # the function has answered a call that the journal lacked

    def find(self, calls: list[Arguments], keys: list[str]) -> list[Outputs | None]:
        stored = [None if found is None or fault(found, None) else found for found in self.journal.get(keys)]
        earlier = [call for call, key, found in zip(calls, keys, stored) if found and key not in self._fresh]
        self.count += len(earlier)
        self._seen.update(keys)
        if earlier and not self._vouched and self._reference is None:
            # The first design is often a round one, at which an edit is the least likely to show.
            self._check(earlier[::-1][:TRIES])
        return stored

    def store(self, answered: list[tuple[str, Outputs]]) -> None:
        self.journal.put(answered)
        self._fresh.update(key for key, _ in answered)
        self.has_left_its_course |= bool(answered)

    def unseen(self, most: int) -> list[tuple[Arguments, Outputs]]:
        stored = self.journal.every(most)
        return [(json.loads(key), found) for key, found in stored if key not in self._seen and not fault(found, None)]

    def check_answer(self, call: Arguments) -> None:
        if not self._vouched and self._reference is not None and self.journal.key(call) not in self._fresh:
            self._check([call] * TRIES)

    def _jitter(self) -> float:
        """The largest share by which the function's answer to one call has been seen to vary."""
        pairs = [(a[name], b[name]) for a, b in self.journal.repeated() if shapes_of(a) == shapes_of(b) for name in a]
        with np.errstate(invalid="ignore"):
            shares = [np.abs(np.subtract(a, b)) / np.maximum(np.abs(a), np.abs(b)) for a, b in pairs]
        return max((float(np.nan_to_num(share).max(initial=0)) for share in shares), default=0.0)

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
            if change := _difference(stored, fresh, self._reference or stored, self._jitter()):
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


def _difference(stored: Outputs, fresh: Outputs, reference: Outputs, jitter: float) -> str | None:
    """In words, where two answers to one call differ by more than rounding. `reference` has outputs of usual size."""
    if not shapes_of(stored) == shapes_of(fresh) == shapes_of(reference):
        return f"its outputs were {shapes_of(stored)}, and are now {shapes_of(fresh)}"
    for name in stored:
        before, now = np.ravel(stored[name]), np.ravel(fresh[name])
        usual, allowed = np.abs(np.ravel(reference[name])), min(JITTER_MARGIN * jitter, MOST_JITTER)
        rounding = 1e-13 * np.minimum(usual, 1) + allowed * np.nan_to_num(usual, posinf=0)
        for at in np.flatnonzero(~np.isclose(before, now, rtol=1e-9 + allowed, atol=rounding))[:1]:
            return f"{name!r} was {before[at]:.12g}, and is now {now[at]:.12g}"
    return None
