"""Neural design optimization: every problem is a family, and every computation is a batch."""

from nnopt import catalog
from nnopt.catalog import Truss
from nnopt.prediction.center_boundary import CenterBoundary
from nnopt.prediction.multi_head import MultiHead
from nnopt.prediction.predictor import Predictor
from nnopt.prediction.report import Report
from nnopt.prediction.training import train
from nnopt.problem.definition import Problem
from nnopt.problem.outcomes import SimulatorError
from nnopt.problem.simulator import Simulator
from nnopt.problem.variables import Choice, Integer, Permutation, Real
from nnopt.solvers.annealing import Annealing
from nnopt.solvers.cuckoo import Cuckoo
from nnopt.solvers.local import Local
from nnopt.solvers.loop import Progress
from nnopt.solvers.policy import Policy
from nnopt.solvers.result import Interrupted, Result, Status
from nnopt.solvers.solve import solve

__all__ = [
    "Annealing",
    "CenterBoundary",
    "Choice",
    "Cuckoo",
    "Integer",
    "Interrupted",
    "Local",
    "MultiHead",
    "Permutation",
    "Policy",
    "Predictor",
    "Problem",
    "Progress",
    "Real",
    "Report",
    "Result",
    "Simulator",
    "SimulatorError",
    "Status",
    "Truss",
    "catalog",
    "solve",
    "train",
]
