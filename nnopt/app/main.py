"""The `nnopt` command: one Hydra application."""

import io
import math
import os
import re
import sys
import tempfile
import textwrap
from importlib import resources
from pathlib import Path

from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from nnopt.app.commands import COMMANDS, PATHS, Run
from nnopt.app.errors import explain
from nnopt.app.launching import run_hydra
from nnopt.app.sweeps import is_sweep, leave_row, leaving_out_constants
from nnopt.engine.summary import printable
from nnopt.problem.checks import unknown

NOT_FEASIBLE, ERROR, INTERRUPTED = 3, 1, 130
# Settings under these keys need no `+`: their names and defaults live in the library, not in conf/.
OPEN_KEYS = ("problem", "solver", "method", "parameters", "start", "design", "columns")
# Words that only Hydra can make sense of: quoted text, no value, and its own ways to sweep.
HYDRAS = re.compile(r"""['"].*|null|(choice|glob|sort|shuffle)\(.*\)""", re.DOTALL)

HELP = """nnopt: neural design optimization

Usage: nnopt COMMAND problem=NAME [setting=value ...]      (-m sweeps over comma-separated values)

Commands
  solve      find the best design, for one case or for each row of input=cases.csv
  evaluate   check a design against the limits, or each row of input=designs.csv
  pareto     trade off two or three outputs, as in minimize=[weight,deflection]
  train      train a predictor and save it as predictor=FILE
  predict    answer each row of input=cases.csv with predictor=FILE
  export     write predictor=FILE as output=model.onnx

Examples
  nnopt solve problem=ibeam solver=policy
  nnopt solve problem=ibeam parameters.max_area=250
  nnopt solve problem=python problem.path=my_problem.py input=cases.csv output=designs.csv
  nnopt solve problem=truss problem.path=my_truss.yaml
  nnopt solve -m problem=ibeam,spring solver=policy,cuckoo seed=0,1,2
  nnopt solve problem=ibeam solver._target_=my_solver.MySolver budget=5000
  nnopt evaluate problem=ibeam design.h=80 design.b=50 design.tw=0.9 design.tf=2.3
  nnopt pareto problem=ibeam 'minimize=[area,deflection]' points=20
  nnopt train problem=tvp_quadratic predictor=model.safetensors
  nnopt predict problem=tvp_quadratic predictor=model.safetensors input=cases.csv output=designs.csv
  nnopt export problem=tvp_quadratic predictor=model.safetensors output=model.onnx
  tensorboard --logdir outputs

{groups}

Settings
{settings}
Exit status: 0 if every answer is feasible, 3 if some are not, 130 after Ctrl-C, 1 for an error."""


def main() -> None:
    _spell_out_what_cannot_be_shown()
    try:
        sys.exit(_launch(sys.argv[1:]))
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(INTERRUPTED)
    except (HydraException, OmegaConfBaseException, ValueError, OSError) as error:
        message = re.split(r"\n+(?:Config search path|See https|To append|\s+full_key)", str(error))[0]
        print("Error:", printable(re.sub(r"\n\t", " ", message)), file=sys.stderr)
        sys.exit(ERROR)


def _spell_out_what_cannot_be_shown() -> None:
    """A name that the terminal's encoding lacks must not end the run."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def _launch(words: list[str]) -> int:
    if not words or words[0] == "help" or {"-h", "--help"} & set(words):
        print(_help())
        return 0
    command = next((word for word in words if word in COMMANDS), None)
    if command is None:
        raise unknown("command", words[0], COMMANDS)
    words.remove(command)
    # Hydra's parser takes flags only on one side of the overrides.
    flags = [word for word in words if not _key(word)]
    for flag in flags:
        if flag.startswith("--") and (key := flag[2:].partition("=")[0]) in [*_defaults(), *OPEN_KEYS]:
            raise ValueError(f"settings are written without dashes, as in {key}=VALUE")
    sweep = bool({"-m", "--multirun", "hydra.mode=MULTIRUN"} & set(words))
    overrides = [_quoted(_opened(word), sweep) for word in _resumed([word for word in words if _key(word)])]
    overrides.insert(0, f"command={command}")
    sys.argv[1:] = [*overrides, *([leaving_out_constants(overrides)] if sweep else []), *flags]
    os.environ["HYDRA_FULL_ERROR"] = "1"  # so that errors come here rather than to Hydra's printer
    # Hydra drops what a job returns, and a launcher may run it in another process: jobs leave marks instead.
    with tempfile.TemporaryDirectory() as marks:

        def job(config: DictConfig) -> float:
            return _job(config, Path(marks))

        run_hydra(job, "pkg://nnopt.conf", "config")
        return min((int(mark.name) for mark in Path(marks).iterdir()), default=0)


def _job(config: DictConfig, marks: Path) -> float:
    """Returns the score that a Hydra sweeper would minimize. It is never NaN, which would end some sweepers."""
    _spell_out_what_cannot_be_shown()  # a launcher's process has streams of its own
    try:
        with Run(config, launch=marks.name) as run:
            score, feasible = COMMANDS[config.command](run)
        status, scores = 0 if feasible else NOT_FEASIBLE, run.scores
    except Exception as error:
        if not marks.exists():  # on another machine, where only Hydra can carry the failure back
            raise
        print(printable(explain(error)), file=sys.stderr)
        score, status, scores = math.nan, ERROR, {"status": "ERROR", "error": str(error).partition("\n")[0]}
    if is_sweep():
        leave_row(scores)
    if status and marks.exists():
        (marks / str(status)).touch()
    return math.inf if math.isnan(score) else score


def _key(word: str) -> str:
    match = re.match(r"[+~]*([\w./@]+)=|~([\w./@]+)$", word)
    return (match[1] or match[2]) if match else ""


def _opened(word: str) -> str:
    key = _key(word)
    if key == "problem" and (kind := {".py": "python", ".yaml": "truss"}.get(Path(word).suffix)):
        raise ValueError(f"to use a file, write: problem={kind} problem.path={word.partition('=')[2]}")
    if "." in key and key.split(".")[0] in OPEN_KEYS and word[0] != "~":
        return "++" + word.lstrip("+")
    if key.isidentifier() and key not in (known := [*_defaults(), *OPEN_KEYS[:3]]):
        raise unknown("setting", key, known)
    return word


def _quoted(word: str, sweep: bool) -> str:
    """A path or a label as it was typed. Unquoted, Hydra takes neither é nor brackets, and reads 007 as 7."""
    key, equals, value = word.partition("=")
    is_text = _key(word) in (*PATHS, "problem.path") or _key(word).startswith("columns.")
    is_text |= not (value.isascii() or value.startswith(("[", "{")))
    if not (is_text and value) or HYDRAS.fullmatch(value):
        return word
    parts = re.split(r",(?![^{]*})", value) if sweep else [value]
    return key + equals + ",".join(QuotedString(part, Quote.double).with_quotes() for part in parts)


def _resumed(overrides: list[str]) -> list[str]:
    """With `resume=FOLDER`, that run's settings stand unless they are given anew."""
    given = {_key(word): word for word in overrides}
    if "resume" not in given:
        return overrides
    file = Path(given["resume"].partition("=")[2].strip("'\""), ".hydra", "overrides.yaml")
    if not file.is_file():
        raise ValueError(f"resume must name an earlier run's folder, but there is no {file}")
    earlier = {_key(str(word)): str(word) for word in OmegaConf.to_container(OmegaConf.load(file)) or ()}
    earlier.pop("command", None)
    # If that run was itself resumed, the journal is in the first one's folder.
    return list((earlier | given | {"resume": earlier.get("resume", given["resume"])}).values())


def _defaults() -> list[str]:
    text = resources.files("nnopt.conf").joinpath("config.yaml").read_text()
    return [str(key) for key in OmegaConf.create(text) if key not in ("defaults", "hydra", "command")]


def _help() -> str:
    conf, groups = resources.files("nnopt.conf"), []
    for group in OPEN_KEYS[:3]:
        names = sorted(
            file.name.removesuffix(".yaml") for file in conf.joinpath(group).iterdir() if file.name.endswith(".yaml")
        )
        groups.append(textwrap.fill(f"{group}= {', '.join(names)}", 100, subsequent_indent="  "))
    lines = conf.joinpath("config.yaml").read_text().splitlines()
    settings = "".join(
        f"  {line.partition(':')[0]:12}{line.partition('# ')[2]}\n" for line in lines if re.match(r"\w+:.*#", line)
    )
    return HELP.format(groups="\n".join(groups), settings=settings)
