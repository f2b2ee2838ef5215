"""What each command does in its run folder."""

import hashlib
import json
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import Any, cast

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

import nnopt
from nnopt.app import plots
from nnopt.app.loading import build, equipped, imported
from nnopt.app.monitor import Monitor
from nnopt.app.sweeps import given_settings, is_sweep
from nnopt.app.tables import write_designs
from nnopt.engine.result import plain
from nnopt.files import replacing
from nnopt.problem.checks import unknown
from nnopt.problem.csv_table import Table, read_table
from nnopt.problem.variables import Real

# What a sweeper should minimize, and whether every answer is feasible.
Verdict = tuple[float, bool]

# The settings that name a file or a folder.
PATHS = ("input", "output", "predictor", "optima", "init", "resume", "runs")
# The settings that each command reads, beyond those of the problem and its simulator.
READS = {
    "solve": "solver parameters start refine input columns output budget seconds seed",
    "pareto": "minimize maximize points parameters output budget seconds seed",
    "evaluate": "design parameters input columns output seed",
    "train": "method network predictor input columns optima init budget seconds seed",
    "predict": "predictor network parameters start refine input columns output budget seconds seed",
    "export": "predictor network output",
}


class Run(ExitStack):
    def __init__(self, config: DictConfig, launch: str) -> None:
        """`launch` is a name that the jobs of one sweep share."""
        super().__init__()
        self.config = cast("dict[str, Any]", OmegaConf.to_container(config, resolve=True))
        self.folder = Path(HydraConfig.get().runtime.output_dir)
        self.typed_in = Path(HydraConfig.get().runtime.cwd)
        self.scores: dict[str, Any] = {}
        self._anchor_paths()
        self._check(launch)
        with replacing(self.folder / "config.yaml") as file:
            file.write_text(OmegaConf.to_yaml(self.config), encoding="utf-8")
        journal = Path(self["resume"] or self.folder, "journal.sqlite")
        self.problem = equipped(self.build("problem"), self.config, journal, self)

    def __getitem__(self, key: str) -> Any:
        return self.config[key]

    def _anchor_paths(self) -> None:
        """They are meant from where the command was typed, even if Hydra has moved to the run folder."""
        if self.typed_in != Path.cwd():
            for settings, key in [*((self.config, key) for key in PATHS), (self["problem"], "path")]:
                if settings.get(key) is not None:
                    settings[key] = str(self.typed_in / str(settings[key]))

    def _check(self, launch: str) -> None:
        """Refuses, before any work, a setting that would be ignored and a file that would be lost."""
        command, hydra = self["command"], HydraConfig.get()
        given = {key.split(".")[0] for key in given_settings()}
        for key in given & {key for keys in READS.values() for key in keys.split()} - set(READS[command].split()):
            raise ValueError(f"`nnopt {command}` has no use for {key}=")
        if not isinstance(self["refine"], bool):
            raise TypeError(f"refine must be true or false, got {self['refine']!r}")
        written = "predictor" if command == "train" else "output"
        if self[written] is None:
            return
        target = Path(str(self[written]))
        if target.is_dir():
            raise ValueError(f"{written}={target} is a folder; name a file")
        sources = {key: self[key] for key in ("input", "optima", "predictor") if key != written}
        for key, source in (sources | {"problem.path": self["problem"].get("path")}).items():
            if source is not None and target.exists() and Path(str(source)).exists() and target.samefile(str(source)):
                raise ValueError(f"{written}={target} would replace {key}; name another file")
        if is_sweep():
            # Jobs may run on different machines, so each stakes its claim to the file in the sweep's folder.
            claims = Path(hydra.runtime.cwd, hydra.sweep.dir, ".claims")
            claims.mkdir(parents=True, exist_ok=True)
            try:
                (claims / hashlib.sha256(os.fsencode(f"{launch} {target.resolve()}")).hexdigest()).touch(exist_ok=False)
            except FileExistsError:
                raise ValueError(
                    f"another job of this sweep writes {written}={target}; leave it out, and each keeps its own"
                ) from None

    def build(self, group: str) -> Any:
        return build(self[group], group, self.typed_in)

    def predictor(self, key: str, device: str) -> nnopt.Predictor:
        """From the file that this setting names. When training goes on from it, its network may be the method's."""
        name = self["network"] or (self["method"].get("network") if key == "init" else None)
        network = name and imported(name, "network", self.typed_in)
        return nnopt.Predictor.load(self.path(key), self.problem, device, network=network)

    def path(self, key: str, default: str | None = None) -> Path:
        if self[key] is None and default is None:
            raise ValueError(f"`nnopt {self['command']}` needs {key}=FILE")
        return Path(str(self[key])) if self[key] is not None else self.folder / str(default)

    def monitor(self) -> Monitor:
        choices = HydraConfig.get().runtime.choices
        given = given_settings()
        # Few, since TensorBoard shows five unless asked for more. Those that differ between runs come first.
        settings = {
            group: given.pop(f"{group}._target_", choices[group])
            for group in ("problem", "method" if self["command"] == "train" else "solver")
        }
        settings = given | {"seed": self["seed"]} | settings
        return self.enter_context(Monitor(self.folder, settings))

    def finish(self, monitor: Monitor, scores: dict[str, float], **notes: str) -> None:
        """The first score is the one that runs are compared by."""
        monitor.finish(scores)
        self.scores = scores | notes

    def cases(self, variables: Mapping[str, Real] = MappingProxyType({})) -> tuple[dict[str, Any], Table | None]:
        """The parameters and any `variables` by name, from the command line and from any table."""
        for group, what, known in (
            ("parameters", "parameter", self.problem.parameters),
            ("design", "variable", variables),
        ):
            for name in self[group].keys() - known.keys():
                raise unknown(what, name, known)
        typed = self["parameters"] | self["design"]
        if self["input"] is None:
            if self["columns"]:
                raise ValueError("columns= names the columns of a table, so it needs input=FILE")
            return typed, None
        table = self.table("input", {**variables, **self.problem.parameters})
        for name in table.values.keys() & typed.keys():
            group = "design" if name in variables else "parameters"
            raise ValueError(f"{name!r} is given twice: as {group}.{name} and as a column of {self['input']}")
        given = table.values | typed
        if absent := [
            name for name, kind in self.problem.parameters.items() if name not in given and kind.nominal is not None
        ]:
            print(f"Not in {self['input']}, so nominal: {', '.join(absent)}")
        return given, table

    def table(self, key: str, kinds: Mapping[str, Real]) -> Table:
        known = self.problem.parameters | self.problem.variables
        for name in self["columns"].keys() - known.keys():
            raise unknown("name in columns:", name, known)
        titles = {name: str(title) for name, title in self["columns"].items() if name in kinds}
        return read_table(self.path(key), kinds, titles)

    def query(self) -> dict[str, Any]:
        return {key: self[key] for key in ("refine", "budget", "seconds", "seed")} | {"start": self["start"] or None}

    def write_json(self, fields: dict[str, Any]) -> None:
        # Field by field, since a million rows as Python lists would not fit at once.
        with replacing(self.folder / "result.json") as path, path.open("w", encoding="utf-8") as file:
            for position, (name, value) in enumerate(fields.items()):
                file.write(f"{',' if position else '{'}\n {json.dumps(name)}: {json.dumps(plain(value))}")
            file.write("\n}\n")


def _to_the_end(work: Callable[[], Any]) -> tuple[Any, bool]:
    """What the work gives, or after Ctrl-C the best so far; and whether that came."""
    try:
        return work(), False
    except nnopt.Interrupted as interruption:
        return interruption.best, True


def _raise_if_cut_short(interrupted: bool, outage: str | None) -> None:
    if interrupted:
        raise KeyboardInterrupt
    if outage:
        raise nnopt.SimulatorError(f"the simulator stopped working ({outage}); once it works, go on with resume=")


def _answer(
    run: Run, monitor: Monitor, work: Callable[[], nnopt.Result], table: Table | None, objectives: Sequence[str] = ()
) -> Verdict:
    """With `objectives`, the result is their front."""
    result, interrupted = _to_the_end(work)
    score = float(result.objective[result.feasible].mean())  # NaN if none is
    scores = {"objective": score} | (
        {} if result.unrefined is None else {"unrefined": float(result.unrefined.nanmean())}
    )
    scores |= {name: float(getattr(result, name).double().mean()) for name in ("feasible", "evaluations")}
    scores |= {"rows": len(result)} if result.batched else {}
    statuses = sorted(set(result.status)) if result.batched else [result.status]
    run.finish(monitor, scores | {"seconds": round(result.seconds, 4)}, status=" ".join(s.name for s in statuses))
    run.write_json(result.fields())
    lines = [str(result)]
    if run["output"] is not None or result.batched:
        # A table cut short by Ctrl-C or an outage must not take the place of a finished one.
        output = run.path("output", "designs.csv")
        output = run.folder / "designs.csv" if (interrupted or result.outage) and output.exists() else output
        write_designs(output, result, table, extrapolated=run["command"] == "predict")
        lines.append(f"Designs: {output}")
    print(*lines, sep="\n")
    if not interrupted:
        front = {"front": plots.front(result, objectives)} if objectives else {}
        monitor.save_figures(front or plots.of_result(result, monitor.scatter))
    print(f"Run folder: {run.folder}")
    _raise_if_cut_short(interrupted, result.outage)
    return result.problem.sign * score, bool(result.feasible.all())


def solve(run: Run) -> Verdict:
    solver, (parameters, table) = run.build("solver"), run.cases()
    monitor = run.monitor()
    settings: dict[str, Any] = run.query() | {"parameters": parameters, "device": run["device"], "callback": monitor}
    return _answer(run, monitor, lambda: nnopt.solve(run.problem, solver, **settings), table)


def pareto(run: Run) -> Verdict:
    goals: dict[str, Any] = {
        key: [run[key]] if isinstance(run[key], str) else run[key] for key in ("minimize", "maximize")
    }
    settings = {key: run[key] for key in ("points", "budget", "seconds", "seed", "device")}
    work = partial(nnopt.pareto, run.problem, parameters=run.cases()[0], **goals, **settings)
    return _answer(run, run.monitor(), work, None, [*goals["minimize"], *goals["maximize"]])


def evaluate(run: Run) -> Verdict:
    problem = run.problem
    given, table = run.cases(problem.variables)
    design = {name: value for name, value in given.items() if name in problem.variables}
    parameters = {name: value for name, value in given.items() if name not in problem.variables}
    if not design:
        raise ValueError("`nnopt evaluate` needs a design, as design.NAME=VALUE, or a table of them, as input=FILE")
    settings = {"parameters": parameters, "seed": run["seed"], "device": run["device"]}
    return _answer(run, run.monitor(), lambda: nnopt.evaluate(problem, design, **settings), table)


def predict(run: Run) -> Verdict:
    predictor = run.predictor("predictor", run["device"])
    parameters, table = run.cases()
    return _answer(run, run.monitor(), lambda: predictor.predict(parameters, **run.query()), table)


def train(run: Run) -> Verdict:
    problem, method = run.problem, run.build("method")
    settings = {key: run[key] for key in ("budget", "seconds", "seed", "device")}
    if run["input"] is not None:
        settings["samples"] = run.cases()[0]
    if run["optima"] is not None:
        settings["optima"] = run.table("optima", problem.variables).values
    if run["init"] is not None:
        settings["init"] = run.predictor("init", run["device"])
    elif run["network"] is not None:
        raise ValueError(f"network= is for loading a predictor; to train one, write method.network={run['network']}")
    monitor, path = run.monitor(), run.path("predictor", "predictor.safetensors")
    predictor, interrupted = _to_the_end(lambda: nnopt.train(problem, method, callback=monitor, **settings))
    # The run folder's copy comes first, so that a path that cannot be written loses no training.
    predictor.save(spare := run.folder / "predictor.safetensors")
    report = predictor.report
    predictor.save(path := spare if (interrupted or report.outage) and path.exists() else path)
    run.finish(
        monitor,
        {
            "raw_mean_gap": report.raw.mean_gap,
            "raw_feasible": report.raw.feasible_share,
            "seconds": report.training_seconds,
        },
    )
    run.write_json(report.to_dict())
    if report.details:
        monitor.save_figures({"parity": plots.parity(predictor), "errors": plots.errors(predictor)})
    print(f"{predictor}\nPredictor: {path}\nRun folder: {run.folder}")
    _raise_if_cut_short(interrupted, report.outage)
    return report.raw.mean_gap, True


def export(run: Run) -> Verdict:
    predictor, path = run.predictor("predictor", "cpu"), run.path("output", "model.onnx")
    with warnings.catch_warnings(action="ignore"):  # the note says the same
        note = predictor.export_onnx(path)
    run.write_json({"output": str(path), "note": note})
    print(f"Wrote {path}. {note}")
    return 0.0, True


COMMANDS: dict[str, Callable[[Run], Verdict]] = {
    "solve": solve,
    "evaluate": evaluate,
    "pareto": pareto,
    "train": train,
    "predict": predict,
    "export": export,
}
