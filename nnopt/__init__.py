"""Neural design optimization: every problem is a family, and every computation is a batch."""

from nnopt import catalog
from nnopt.catalog import Truss
from nnopt.contract import check_method, check_solver
from nnopt.engine.checking import evaluate
from nnopt.engine.found import Found
from nnopt.engine.progress import Progress
from nnopt.engine.result import Interrupted, Result
from nnopt.engine.search import Search
from nnopt.engine.status import Status
from nnopt.model.simulator.outcomes import SimulatorError
from nnopt.prediction.center_boundary.method import CenterBoundary
from nnopt.prediction.multi_head.method import MultiHead
from nnopt.prediction.predictor import Predictor
from nnopt.prediction.report import Report
from nnopt.prediction.train import train
from nnopt.prediction.training import Training
from nnopt.problem.definition import Problem
from nnopt.problem.simulator import Simulator
from nnopt.problem.variables import Choice, Integer, Permutation, Real
from nnopt.solvers.annealing.method import Annealing
from nnopt.solvers.cuckoo import Cuckoo
from nnopt.solvers.local.method import Local
from nnopt.solvers.pareto.method import pareto
from nnopt.solvers.policy.method import Policy
from nnopt.solvers.solve import solve
from nnopt.solvers.surrogate.method import Surrogate

__all__ = [
    "Annealing",
    "CenterBoundary",
    "Choice",
    "Cuckoo",
    "Found",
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
    "Search",
    "Simulator",
    "SimulatorError",
    "Status",
    "Surrogate",
    "Training",
    "Truss",
    "catalog",
    "check_method",
    "check_solver",
    "evaluate",
    "pareto",
    "solve",
    "train",
]
