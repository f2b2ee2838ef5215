"""`Status`: why work on an instance ended."""

import enum


class Status(enum.IntEnum):
    """Whether the instance's design is feasible is a separate matter."""

    CONVERGED = 0  # tested to be a local optimum; nothing claims a global one
    FINISHED = 1  # the method's own rule
    BUDGET = 2
    DEADLINE = 3
    STOPPED = 4  # by the callback, Ctrl-C or a simulator's outage
    UNDEFINED = 5  # no design could be evaluated

    def __str__(self) -> str:
        return self.name
