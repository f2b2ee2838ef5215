"""Neural design optimization: every problem is a family, and every computation is a batch."""

from nnopt.problem.definition import Problem
from nnopt.problem.simulation import SimulatorError
from nnopt.problem.simulator import Simulator
from nnopt.problem.variables import Choice, Integer, Permutation, Real
from nnopt.solvers.annealing import Annealing
from nnopt.solvers.cuckoo import Cuckoo
from nnopt.solvers.local import Local
from nnopt.solvers.loop import Progress
from nnopt.solvers.policy import Policy
from nnopt.solvers.result import Interrupted, Result, Status
from nnopt.solvers.solve import solve
from nnopt import catalog
