"""A sweep's runs are named by what varied, and end in one table."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf

from nnopt.app.tables import write_rows
from nnopt.engine.summary import printable

LONGEST_NAME = 120  # bytes; file systems allow 255
ROWS = ".rows"  # where each job leaves its row, since jobs may run on different machines


def _folder_name(settings: str) -> str:
    plain = re.sub(r"[^\w.,=+-]+", "_", re.sub(r"(^|,)\++", r"\1", settings))
    return plain.encode()[:LONGEST_NAME].decode(errors="ignore").rstrip(".")


OmegaConf.register_new_resolver("nnopt_folder_name", _folder_name, replace=True)


def leaving_out_constants(overrides: list[str]) -> str:
    """The override that keeps the settings which every job shares out of its name."""
    parsed = OverridesParser.create().parse_overrides(overrides)
    keys = [word.key_or_group for word in parsed if not word.is_sweep_override()]
    return f"hydra.job.config.override_dirname.exclude_keys={json.dumps(keys)}"


def given_settings(only_varied: bool = False) -> dict[str, Any]:
    """What the command line or a sweeper sets for this job."""
    hydra = HydraConfig.get()
    constant = hydra.job.config.override_dirname.exclude_keys if only_varied else []
    words = OverridesParser.create().parse_overrides(list(hydra.overrides.task))
    return {word.key_or_group: word.value() for word in words if word.key_or_group not in constant}


def is_sweep() -> bool:
    mode = HydraConfig.get().mode
    return mode is not None and mode.name == "MULTIRUN"


def leave_row(scores: dict[str, Any]) -> None:
    hydra = HydraConfig.get()
    folder = Path(hydra.runtime.cwd, hydra.sweep.dir, ROWS)
    folder.mkdir(parents=True, exist_ok=True)
    settings = {key: str(value) for key, value in given_settings(only_varied=True).items()}
    # A score may have a setting's name, as `seconds` does.
    scores = {f"{name}_result" if name in settings else name: value for name, value in scores.items()}
    row = {"run": hydra.job.num} | settings | scores | {"folder": Path(hydra.runtime.output_dir).name}
    (folder / f"{hydra.job.num}.json").write_text(json.dumps(row), encoding="utf-8")


class Table(Callback):
    """Hydra calls it before and after a sweep."""

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        shutil.rmtree(Path(config.hydra.sweep.dir, ROWS), ignore_errors=True)

    def on_multirun_end(self, config: DictConfig, **_: Any) -> None:
        folder = Path(config.hydra.sweep.dir)
        files = sorted((folder / ROWS).glob("*.json"), key=lambda file: int(file.stem))
        if not (rows := [json.loads(file.read_text(encoding="utf-8")) for file in files]):
            return
        titles = [title for title in dict.fromkeys(title for row in rows for title in row) if title != "folder"]
        write_rows(folder / "runs.csv", [*titles, "folder"], rows)
        shutil.rmtree(folder / ROWS)
        lines = [titles, *([_shown(row.get(title, "")) for title in titles] for row in rows)]
        widths = [max(map(len, column)) for column in zip(*lines)]
        print("", *("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines), sep="\n")
        print(printable(f"Table: {folder / 'runs.csv'}"))


def _shown(value: Any) -> str:
    return f"{value:.9g}" if isinstance(value, float) else printable(str(value))
