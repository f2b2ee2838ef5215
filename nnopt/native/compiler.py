"""Compiles kernels with Numba when they first run, keeps them on disk, and spreads them over PyTorch's threads."""

import hashlib
import inspect
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

# Division by zero gives infinity, as on tensors. Nothing is allocated, so nothing needs counting.
OPTIONS = {"error_model": "numpy", "_nrt": False}
# Starting a thread costs about as much as this many vector operations.
THREAD_WORK = 2**19
RUNS_PER_THREAD = 16

_routines: list[tuple[Callable[..., Any], bool]] = []
_lock = threading.Lock()


def routine[F: Callable[..., Any]](function: F) -> F:
    """A function that compiled code may call."""
    _routines.append((function, False))
    return function


def inlined[F: Callable[..., Any]](function: F) -> F:
    """A routine that is too small to be worth a call."""
    _routines.append((function, True))
    return function


class Kernel:
    """A routine of (task, first group, last group, thread) that Python may call. It releases the interpreter's lock."""

    def __init__(self, function: Callable[[Any, int, int, int], None]) -> None:
        self._function, self._compiled = routine(function), None

    def __call__(self, task: Any, groups: int, threads: int = 1) -> None:
        """Threads take runs of the groups as they come free, since some groups need far more iterations than others."""
        kernel = self._compiled or self._compile(task)
        if threads == 1:
            return kernel(task, 0, groups, 0)  # type: ignore[no-any-return]
        length = max(1, groups // (RUNS_PER_THREAD * threads))
        firsts = iter(range(0, groups, length))

        def work(thread: int) -> None:
            for first in firsts:
                kernel(task, first, min(groups, first + length), thread)

        with ThreadPoolExecutor(threads - 1) as pool:
            others = pool.map(work, range(1, threads))
            work(0)
        list(others)  # which raises what any has raised

    def bound(self, task: Any) -> Callable[[], None]:
        """A call on the first group, at the least overhead."""
        return partial(self._compiled or self._compile(task), task, 0, 1, 0)

    def _compile(self, task: Any) -> Any:
        with _lock:
            numba, function, sources = _numba(), self._function, _sources()

            # Numba's cache looks only at the file that defines a function, and at what that function encloses.
            def kernel(task: Any, first: int, last: int, thread: int) -> None:
                if sources:
                    function(task, first, last, thread)

            kernel.__qualname__ = f"{function.__module__}.{function.__name__}"
            compiled = numba.njit(kernel, cache=True, nogil=True, **OPTIONS)
            with numba.core.event.install_listener("numba:compile", _notice()):
                compiled(task, 0, 0, 0)
            self._compiled = compiled.get_overload(compiled.signatures[0])  # which spares each call a look at types
            return self._compiled


def threads_for(groups: int, work: float) -> int:
    """For groups that each take this many vector operations."""
    return int(max(1, min(torch.get_num_threads(), groups, groups * work // THREAD_WORK)))


@cache
def _numba() -> Any:
    import numba.extending

    import nnopt.native.extension  # noqa: F401

    for function, inline in _routines:
        numba.extending.register_jitable(forceinline=inline, no_cfunc_wrapper=True, **OPTIONS)(function)
    return numba


@cache
def _sources() -> int:
    """A digest of all the code that kernels are made of, and of the records beside it."""
    folders = {Path(inspect.getfile(function)).parent for function, _ in _routines}
    text = b"".join(path.read_bytes() for folder in sorted(folders) for path in sorted(folder.glob("*.py")))
    return 1 + int.from_bytes(hashlib.sha256(text).digest()[:7])


@cache
def _notice() -> Any:
    from numba.core.event import Listener

    class Notice(Listener):
        given = False

        def on_start(self, event: Any) -> None:
            if not self.given:
                print("nnopt is compiling its solver. That takes under a minute, once.", file=sys.stderr, flush=True)
            self.given = True

        def on_end(self, event: Any) -> None:
            pass

    return Notice()
