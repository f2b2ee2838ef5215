"""`Simulator`: a black box in a model's place."""

import inspect
import os
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from nnopt.problem.checks import check_count, check_positive


@dataclass(frozen=True)
class Simulator:
    """A function of plain numbers that is never differentiated.

    Attributes:
        function: takes one design (floats, ints, NumPy arrays) and returns a float or a dict. A random
            one names a `seed` argument.
        vectorized: the function takes and returns NumPy batches instead.
        replications: how many seeds a random function is averaged over, the same ones for every design.
        workers: processes on this machine; or with `executor`, how many calls that runs at once.
        executor: any `concurrent.futures.Executor`, in place of those processes. It is left running.
        timeout: seconds after which a call counts as failed.
        journal: a SQLite file that keeps every answered call, so that a later run need not repeat it.
        version: ties journals and predictors to the function's code; change it when that changes. Without it, a
            journal is checked against the function.
        runs: earlier inputs and outputs, as a DataFrame, a dict of columns or the path of a CSV file. They guide
            `Surrogate` and training, as a journal's calls do, but an answer never rests on them.
    """

    function: Callable[..., Any]
    _: KW_ONLY
    vectorized: bool = False
    replications: int = 1
    workers: int = 1
    executor: Executor | None = None
    timeout: float | None = None
    journal: str | os.PathLike[str] | None = None
    version: str | int | None = None
    runs: Any = field(default=None, repr=False, compare=False)

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise TypeError(f"a Simulator needs a function, got {self.function!r:.80}")
        check_count(self.replications, "replications")
        check_count(self.workers, "workers")
        if self.timeout is not None:
            check_positive(self.timeout, "timeout")
        if self.executor is not None and not hasattr(self.executor, "submit"):
            raise TypeError(f"executor must be a concurrent.futures.Executor, got {self.executor!r:.80}")
        if self.replications > 1 and not self.random:
            raise ValueError(f"replications={self.replications} needs a function with a `seed` argument")

    @property
    def random(self) -> bool:
        return "seed" in inspect.signature(self.function).parameters
