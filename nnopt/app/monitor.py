"""A callback that shows a progress bar and writes TensorBoard curves."""

import time
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.image import imsave
from rich.console import Console
from rich.progress import BarColumn, TextColumn, TimeElapsedColumn
from rich.progress import Progress as Bar
from torch.utils.tensorboard.summary import hparams
from torch.utils.tensorboard.writer import SummaryWriter

from nnopt.app.plots import Scatter
from nnopt.engine.progress import Progress
from nnopt.files import replacing

# Logging may take this share of the run's time, beyond the first steps.
OVERHEAD, ALWAYS = 0.15, 50


class Monitor:
    """Use it as a context manager, and pass it as `callback`. `settings` become TensorBoard's hyperparameters."""

    def __init__(self, folder: str | Path, settings: dict[str, Any] | None = None) -> None:
        self.folder, self.settings, self.scatter = Path(folder), settings or {}, Scatter()
        self.writer, console = SummaryWriter(str(folder)), Console(stderr=True)
        columns = BarColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
        self._bar = Bar(*columns, console=console, transient=True, disable=not console.is_terminal)
        self._task = self._bar.add_task("starting", total=None)
        self._next, self._skipped = 0.0, list[Progress]()
        self._earlier = self._latest = 0  # evaluations of the chunks before this one, and of this one

    def __enter__(self) -> Monitor:
        self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._bar.stop()
        self.writer.close()

    def __call__(self, progress: Progress) -> None:
        began, self._skipped = time.perf_counter(), [progress]
        if began >= self._next or progress.step <= ALWAYS or not progress.outputs:
            self._log(self._skipped.pop())
            self._next = began + max((time.perf_counter() - began) / OVERHEAD, 1e-5 * progress.step**0.8)

    def _log(self, progress: Progress) -> None:
        metrics, position = progress.metrics, self._position(progress)
        for name, value in (metrics | {"evaluations": progress.evaluations}).items():
            if np.isfinite(value):
                self.writer.add_scalar(name, value, position)
        self.scatter(progress)
        best = f", best {progress.best_objective:.8g}" if "objective/best" in metrics else ""
        self._bar.update(self._task, description=f"{progress.evaluations:,} evaluations{best}")
        if "done" in metrics:
            self._bar.update(self._task, total=1, completed=metrics["done"])

    def _position(self, progress: Progress) -> int:
        """Solvers are compared by evaluations, since a step is one design for some and hundreds for others."""
        if "objective/best" not in progress.metrics:  # a training, most of whose steps evaluate nothing
            return progress.step
        # Each chunk of a large batch counts from 0, and TensorBoard would drop what came before.
        self._earlier += self._latest * (progress.evaluations < self._latest)
        self._latest = progress.evaluations
        return self._earlier + self._latest

    def finish(self, scores: dict[str, float]) -> None:
        """Logs the last step, and the scores. The first is the one that runs are compared by."""
        for progress in self._skipped:
            self._log(progress)
        self._bar.stop()
        # The HParams tab shows the first five tags, and capitals sort first.
        first = {"Score": next(iter(scores.values()))} if scores else {}
        scores = first | {f"result/{name}": value for name, value in scores.items()}
        settings = {
            name: value if isinstance(value, int | float) else str(value) for name, value in self.settings.items()
        }
        # Without the first summary, which would fix the columns to one run's, they are those of all runs together.
        for summary in hparams(settings, scores)[1:]:
            self.writer._get_file_writer().add_summary(summary)
        for name, value in scores.items():
            self.writer.add_scalar(name, value, self._earlier + self._latest)

    def save_figures(self, figures: dict[str, Figure]) -> None:
        for name, figure in figures.items():
            canvas = FigureCanvasAgg(figure)
            canvas.draw()
            pixels = np.asarray(canvas.buffer_rgba())
            self.writer.add_image(name, pixels[..., :3], dataformats="HWC")
            with replacing(self.folder / f"{name}.png") as path:
                imsave(path, pixels)
