"""Where simulator calls run: in this process, on our own worker processes, or on the user's executor."""

import os
import queue
import signal
import threading
import time
from collections.abc import Callable, Generator, Sequence
from concurrent import futures
from contextlib import suppress
from functools import partial
from typing import Any

from nnopt.model.simulator.journal import Arguments
from nnopt.problem.simulator import Simulator

# Told each call's position and what it returned or raised, as soon as it ends.
Finish = Callable[[int, Any], None]
# Calls that wait for each of an executor's workers, so that none idles while results travel.
BACKLOG = 3


class Workers:
    def __init__(self, simulator: Simulator) -> None:
        self.simulator = simulator
        self._threads: futures.ThreadPoolExecutor | None = None
        # Each thread owns a pool of one process, so that a crash or a timeout takes no other call with it.
        self._pools: dict[int, Any] = {}
        self._lock = threading.Lock()
        self._closed = False

    def width(self) -> int | None:
        """How many calls can run at once, if that is known. Executors have no public way to tell."""
        executor, workers = self.simulator.executor, self.simulator.workers
        if executor is None or workers > 1:
            return workers
        if client := getattr(executor, "_client", None):  # Dask's
            return max(1, sum(client.nthreads().values()))
        return getattr(executor, "_max_workers", None)

    def run(
        self, calls: Sequence[Arguments], finish: Finish, halted: Callable[[int], bool], timed: bool
    ) -> Generator[int]:
        """Makes the calls, and yields each position in turn once it has ended or been dropped.

        A call is dropped if it is `halted` before it begins. One that has begun is always waited for.
        """
        simulator = self.simulator
        if simulator.executor is not None or simulator.workers > 1 or simulator.timeout is not None:
            yield from self._spread(calls, finish, halted, timed)
            return
        for position, arguments in enumerate(calls):
            if not halted(position):
                try:
                    value = simulator.function(**arguments)
                except (Exception, SystemExit) as error:
                    value = error
                finish(position, value)
            yield position

    def _spread(
        self, calls: Sequence[Arguments], finish: Finish, halted: Callable[[int], bool], timed: bool
    ) -> Generator[int]:
        # Dask cancels even a call that is running, which would lose it. So calls are held back here where they can be.
        width = self.width()
        room = len(calls) if width is None else width * (1 if timed or not self.simulator.executor else 1 + BACKLOG)
        pending: dict[futures.Future[Any], int] = {}
        # Unlike futures.wait, a callback also hears of a future that someone else cancels.
        done: queue.SimpleQueue[futures.Future[Any]] = queue.SimpleQueue()
        ended, submitted = set(), 0
        try:
            for position in range(len(calls)):
                while position not in ended:
                    if submitted < len(calls) and len(pending) < room:
                        if halted(submitted):
                            ended.add(submitted)
                        else:
                            pending[future := self._submit(calls[submitted])] = submitted
                            future.add_done_callback(done.put)
                        submitted += 1
                    elif (future := done.get()) in pending:
                        ended.add(at := pending.pop(future))
                        finish(at, self._value(future))
                        if width is None and halted(len(calls) - 1):
                            ended.update(pending.pop(waiting) for waiting in list(pending) if waiting.cancel())
                yield position
        finally:
            for future in pending:
                future.cancel()

    def _submit(self, arguments: Arguments) -> futures.Future[Any]:
        # Bound beforehand, since an executor would take an argument such as `priority` or `fn` for its own.
        simulator, call = self.simulator, partial(self.simulator.function, **arguments)
        if simulator.executor is None:
            self._threads = self._threads or futures.ThreadPoolExecutor(simulator.workers)
            return self._threads.submit(self._isolate, call)
        return simulator.executor.submit(
            call if simulator.timeout is None else partial(_abandon_late, call, simulator.timeout)
        )

    def _value(self, future: futures.Future[Any]) -> Any:
        if future.cancelled():
            return futures.CancelledError("the executor cancelled the call")
        error = future.exception()
        if self.simulator.executor is not None and isinstance(error, futures.BrokenExecutor):
            raise RuntimeError("the executor broke for good; workers=n survives crashes") from error
        return future.result() if error is None else error

    def _isolate(self, call: Callable[[], Any]) -> Any:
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
        future = self._pools[thread].submit(call)
        late = not futures.wait([future], simulator.timeout).done
        if late or isinstance(future.exception(), futures.BrokenExecutor):
            self._pools.pop(thread).shutdown(kill_workers=True)
        if late:
            raise TimeoutError(f"the call ran past timeout={simulator.timeout} s")
        return future.result()

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for pool in list(self._pools.values()):
            pool.shutdown(kill_workers=True)
        if self._threads:
            self._threads.shutdown(cancel_futures=True)


def is_fatal(value: Any) -> bool:
    """Whether a call ran past its timeout or killed its worker, ours or Dask's."""
    return isinstance(value, TimeoutError | futures.BrokenExecutor) or type(value).__name__ == "KilledWorker"


def _watchdog(parent: int) -> Callable[[], None]:
    """Ends a worker whose parent was killed, and the programs that it started. Ctrl-C is the parent's to handle.

    A closure travels by value, so that a worker starts without importing nnopt and PyTorch.
    """

    def start() -> None:
        import loky.process_executor
        import psutil

        def watch() -> None:
            while os.getppid() == parent:
                time.sleep(0.2)
            for program in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    program.kill()
            os._exit(1)

        # loky would take a model that is loaded on first use for a leak, and start the worker anew within a timed call.
        loky.process_executor._MAX_MEMORY_LEAK_SIZE = float("inf")
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        threading.Thread(target=watch, daemon=True).start()

    return start


def _abandon_late(call: Callable[[], Any], timeout: float) -> Any:
    """Times a call where it runs, so that waiting in the executor's queue does not count."""
    outcome: futures.Future[Any] = futures.Future()

    def run() -> None:
        try:
            outcome.set_result(call())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    if not futures.wait([outcome], timeout).done:
        raise TimeoutError(f"the call ran past timeout={timeout} s")
    return outcome.result()
