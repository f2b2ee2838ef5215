"""Errors as a user should see them: one message, with their own line if their own code raised it."""

import sysconfig
import traceback
from pathlib import Path

from omegaconf.errors import OmegaConfBaseException

import nnopt

NOT_THE_USERS = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    str(Path(nnopt.__file__).parent),
    "<",
)
MISTAKES = (
    ValueError,
    TypeError,
    OSError,
    ImportError,
    SyntaxError,
    nnopt.SimulatorError,
    OmegaConfBaseException,
)


def explain(error: BaseException) -> str:
    source = error.__cause__ if isinstance(error, nnopt.SimulatorError) and error.__cause__ else error
    frames = [
        frame for frame in traceback.extract_tb(source.__traceback__) if not frame.filename.startswith(NOT_THE_USERS)
    ]
    if frames or isinstance(error, SyntaxError):
        return "".join(
            ["Error in your code:\n", *traceback.format_list(frames), *traceback.format_exception_only(error)]
        ).rstrip()
    if isinstance(error, MISTAKES):
        return f"Error: {error}"
    return "".join(["This is a fault in nnopt:\n", *traceback.format_exception(error)])
