"""IPOPT and Fatrop on any model that compiles, through CasADi, with no Python between the cases of a batch."""

import contextlib
import shutil
import tempfile

import casadi
import numpy as np
import torch

from experiments.common import timed
from experiments.symbolic import expressions

FEASIBLE = 1e-6  # the most that a peer's answer may exceed a limit by, as a share of it or of 1


class Peer:
    """Built once, with exact derivatives and with fixed variables left out. The objective is divided by its `size`.

    Fatrop's functions are compiled, if there is a C compiler. `stages` restates a program in the order that it needs.
    """

    def __init__(self, problem, method, tolerance, size=1.0, stages=None, **settings):
        space = problem.spaces(torch.device("cpu"))[0]
        x, p, objective, limits, low, high = expressions(problem)
        least, most, self.start = (bound[:, 0].numpy() for bound in (space.low, space.high, space.nominal))
        self.free, fixed = np.flatnonzero(least < most).tolist(), np.flatnonzero(least == most).tolist()
        if fixed:
            objective, limits = casadi.substitute([objective, limits], [x[fixed]], [casadi.SX(least[fixed])])
        x, least, most, self.start = x[self.free], least[self.free], most[self.free], self.start[self.free]
        if stages:
            x, p, objective, limits, low, high, least, most, self.start = stages
        self.factor, self.low, self.high = problem.sign * size, low, high
        self.bounds = {"lbx": least, "ubx": most, "lbg": low, "ubg": high}
        settings |= {"print_level": 0, "tol": tolerance, "max_iter": 300}
        options = {"print_time": False, "show_eval_warnings": False, "calc_lam_p": False}
        if method == "ipopt":
            options["ipopt"] = {"sb": "yes", "bound_relax_factor": 0, "mu_strategy": "adaptive"} | settings
        else:
            options |= {"fatrop": settings, "equality": (low == high).tolist()}
            options |= {"structure_detection": "auto" if stages else "none"}
        program = {"x": x, "p": p, "f": objective / size, "g": limits}
        self._build = lambda **more: casadi.nlpsol("peer", method, program, options | more)
        self.solver = self._build()

    def compile(self):
        if shutil.which("cc"):
            with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
                flags = {"compiler": "cc", "linker": "cc", "flags": ["-O1", "-march=native"], "cleanup": False}
                self.solver = self._build(jit=True, compiler="shell", jit_cleanup=False, jit_options=flags)

    def solve(self, table, starts=None):
        """Each row's optimum, or NaN where the solver says that it failed; and the mean seconds for a row."""

        def optimum(row, start):
            found = self.solver(x0=start, p=row, **self.bounds)
            return self._objectives(found)[0] if self.solver.stats()["success"] else np.nan

        starts = [self.start] * len(table) if starts is None else starts[:, self.free]
        optima, seconds = timed(lambda: [optimum(*case) for case in zip(table, starts)])
        return np.array(optima), seconds / len(table)

    def solve_all(self, table):
        """The same in one call, which is faster. Any feasible answer counts."""
        mapped, given = self.solver.map(len(table)), {"x0": self.start, "p": table.T} | self.bounds
        given = {name: casadi.DM(value) for name, value in given.items()}
        found, seconds = timed(lambda: mapped(**given))
        return self._objectives(found), seconds / len(table)

    def track(self, table, shift=None):
        """Each row from the last one's solution and multipliers, through CasADi's buffers, which is its fastest call.

        `shift` reorders those, as (variables, limits). Gives the optima, and each row's seconds.
        """
        solver, (buffer, run) = self.solver, self.solver.buffer()
        given = {name: np.zeros(solver.nnz_in(name)) for name in solver.name_in()}
        found = {name: np.zeros(solver.nnz_out(name)) for name in solver.name_out()}
        for place, (name, array) in enumerate(given.items()):
            array[:] = (self.bounds | {"x0": self.start}).get(name, 0)
            buffer.set_arg(place, memoryview(array))
        for place, array in enumerate(found.values()):
            buffer.set_res(place, memoryview(array))
        optima, seconds, (variables, limits) = [], [], shift or (slice(None), slice(None))
        for row in table:
            given["p"][:] = row
            seconds.append(timed(run)[1])
            optima.append(self._objectives({"f": found["f"][None], "g": found["g"][:, None]})[0])
            for name, order in (("x", variables), ("lam_x", variables), ("lam_g", limits)):
                given[f"{name}0"][:] = (
                    found[name][order] if np.isfinite(optima[-1]) else 0 if name != "x" else self.start
                )
        return np.array(optima), np.array(seconds)

    def _objectives(self, found):
        limits = np.array(found["g"]).T
        excess = abs(limits - limits.clip(self.low, self.high)) / np.maximum(1, abs(limits))
        return np.where((excess <= FEASIBLE).all(1), self.factor * np.array(found["f"])[0], np.nan)


def reactor_stages(steps=20):
    """`reactor` as Fatrop wants it: each state, with the last input as part of it, and then that step's input."""

    def rates(state, u):
        reaction = 7.2e10 * state[0] * casadi.exp(-8750 / state[1])
        return casadi.vertcat(1 - state[0] - reaction, 350 - state[1] + 209.205 * reaction + 2.092 * (u - state[1]))

    p, states, inputs = casadi.SX.sym("p", 4), casadi.SX.sym("s", 3, steps + 1), casadi.SX.sym("u", steps)
    x, limits, cost = [], [], 0
    for k in range(steps):
        state, u = states[:2, k], inputs[k]
        first = rates(state, u)
        second = rates(state + 0.025 * first, u)
        third = rates(state + 0.025 * second, u)
        after = state + 0.05 / 6 * (first + 2 * second + 2 * third + rates(state + 0.05 * third, u))
        x += [states[:, k], u]
        limits += [states[:, k + 1] - casadi.vertcat(after, u), *[states[:, 0] - p[[0, 1, 3]]] * (k == 0)]
        cost += (states[1, k + 1] - p[2]) ** 2 + 0.05 * (u - states[2, k]) ** 2
    least, most, start = (
        np.tile(stage, steps + 1)[:-1]
        for stage in ([0, 300, -np.inf, 270], [1, 355, np.inf, 330], [0.5, 327.5, 300, 300])
    )
    zeros = np.zeros(3 * steps + 3)
    return casadi.vertcat(*x, states[:, -1]), p, cost, casadi.vertcat(*limits), zeros, zeros, least, most, start
