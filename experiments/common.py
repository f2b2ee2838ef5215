"""What the experiments share: the Hydra entry point, timing, and writing tables."""

import csv
import platform
import statistics
import time
from pathlib import Path

import torch

from nnopt.app.launching import run_hydra


def experiment(name):
    """Runs the decorated function with `experiments/conf/NAME.yaml`, on one thread, in its `out` folder."""

    def decorate(function):
        def run(config):
            torch.set_num_threads(1)
            settings = config.sizes.quick if config.quick else config.sizes.full
            function(config, settings, Report(Path(config.out)))

        return lambda: run_hydra(run, str(Path(__file__).parent / "conf"), name)

    return decorate


class Report:
    def __init__(self, folder):
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)
        print(f"PyTorch {torch.__version__}, Python {platform.python_version()}, one thread")

    def table(self, name, rows):
        """Rows are dicts. Writes NAME.md and NAME.csv, and prints the first."""
        header = list(dict.fromkeys(key for row in rows for key in row))
        lines = [
            header,
            ["---"] * len(header),
            *([_cell(row.get(key, "")) for key in header] for row in rows),
        ]
        text = "".join(f"| {' | '.join(line)} |\n" for line in lines)
        (self.folder / f"{name}.md").write_text(text, encoding="utf-8")
        with (self.folder / f"{name}.csv").open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, header)
            writer.writeheader()
            writer.writerows(rows)
        print(f"\n{name}\n{text}", flush=True)

    def figure(self, name, figure):
        figure.savefig(self.folder / f"{name}.png", dpi=120)


def _cell(value):
    return f"{value:.3g}" if isinstance(value, float) else str(value)


def timed(work, repeats=1):
    """What `work` returns, and the median of its times."""
    seconds = []
    for _ in range(repeats):
        began = time.perf_counter()
        value = work()
        seconds.append(time.perf_counter() - began)
    return value, statistics.median(seconds)


def duration(seconds):
    for unit, size in (("s", 1), ("ms", 1e-3), ("µs", 1e-6)):
        if seconds >= size:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds / 1e-9:.3g} ns"


def times(ratio):
    return f"{ratio:,.0f}×" if ratio >= 10 else f"{ratio:.2g}×"
