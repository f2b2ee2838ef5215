"""Where simulator calls run: in this process, on our own worker processes, or on the user's executor."""

import os
import signal
import threading
import time
from collections.abc import Callable, Sequence
from concurrent import futures
from functools import partial
from typing import Any

from nnopt.problem.simulator import Simulator

Arguments = dict[str, Any]
# Told each call's position and what it returned or raised, as soon as it ends.
Finish = Callable[[int, Any], None]


class Workers:
    def __init__(self, simulator: Simulator) -> None:
        self.simulator = simulator
        self._threads: futures.ThreadPoolExecutor | None = None
        # Each thread owns a pool of one process, so that a crash or a timeout takes no other call with it.
        self._pools: dict[int, Any] = {}
        self._lock = threading.Lock()
        self._closed = False

    def run(self, calls: Sequence[Arguments], finish: Finish, deadline: float) -> None:
        """Makes the calls. Those that have not begun by `deadline` are dropped."""
        simulator = self.simulator
        isolated = simulator.workers > 1 or simulator.timeout is not None

        def attempt(position: int) -> None:
            if time.perf_counter() < deadline:
                try:
                    value = self._isolate(calls[position]) if isolated else simulator.function(**calls[position])
                except (Exception, SystemExit) as error:
                    value = error
                if not self._closed:
                    finish(position, value)

        if simulator.executor is not None:
            self._delegate(simulator.executor, calls, finish, deadline)
        elif isolated:
            self._threads = self._threads or futures.ThreadPoolExecutor(simulator.workers)
            list(self._threads.map(attempt, range(len(calls))))
        else:
            list(map(attempt, range(len(calls))))

    def _isolate(self, arguments: Arguments) -> Any:
        import loky

        simulator, thread = self.simulator, threading.get_ident()
        if thread not in self._pools:
            with self._lock:
                if self._closed:
                    raise futures.CancelledError
                self._pools[thread] = loky.ProcessPoolExecutor(1, initializer=_watchdog(os.getpid()))
                # Starting up and importing the function's modules must not count against the timeout.
                started = self._pools[thread].submit(callable, simulator.function)
            started.exception()
        future = self._pools[thread].submit(simulator.function, **arguments)
        late = not futures.wait([future], simulator.timeout).done
        if late or isinstance(future.exception(), futures.BrokenExecutor):
            self._pools.pop(thread).shutdown(kill_workers=True)
        if late:
            raise TimeoutError(f"the call ran past timeout={simulator.timeout} s")
        return future.result()

    def _delegate(
        self, executor: futures.Executor, calls: Sequence[Arguments], finish: Finish, deadline: float
    ) -> None:
        function, timeout = self.simulator.function, self.simulator.timeout
        if timeout is not None:
            function = partial(_abandon_late, function, timeout)
        pending = {executor.submit(function, **arguments): position for position, arguments in enumerate(calls)}
        retried: set[int] = set()
        try:
            while pending and time.perf_counter() < deadline:
                patience = min(deadline - time.perf_counter(), 3600)
                for future in futures.wait(pending, patience, futures.FIRST_COMPLETED).done:
                    position, error = pending.pop(future), future.exception()
                    if isinstance(error, futures.BrokenExecutor):
                        raise RuntimeError("the executor broke for good; workers=n survives crashes") from error
                    # Dask blames every call that was on a dying worker.
                    if type(error).__name__ == "KilledWorker" and position not in retried:
                        retried.add(position)
                        pending[executor.submit(function, **calls[position])] = position
                    else:
                        finish(position, future.result() if error is None else error)
        finally:
            for future in pending:
                future.cancel()

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for pool in list(self._pools.values()):
            pool.shutdown(kill_workers=True)
        if self._threads:
            self._threads.shutdown(cancel_futures=True)


def _watchdog(parent: int) -> Callable[[], None]:
    """Ends a worker whose parent was killed. Ctrl-C is the parent's to handle.

    A closure travels by value, so that a worker starts without importing nnopt and PyTorch.
    """

    def start() -> None:
        def watch() -> None:
            while os.getppid() == parent:
                time.sleep(0.2)
            os._exit(1)

        signal.signal(signal.SIGINT, signal.SIG_IGN)
        threading.Thread(target=watch, daemon=True).start()

    return start


def _abandon_late(function: Callable[..., Any], timeout: float, /, **arguments: Any) -> Any:
    """Times a call where it runs, so that waiting in the executor's queue does not count."""
    outcome: futures.Future[Any] = futures.Future()

    def run() -> None:
        try:
            outcome.set_result(function(**arguments))
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    if not futures.wait([outcome], timeout).done:
        raise TimeoutError(f"the call ran past timeout={timeout} s")
    return outcome.result()
