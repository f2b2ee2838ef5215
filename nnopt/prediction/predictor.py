"""`Predictor`: the optimum for new parameters, at once and verified."""

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nnopt.engine.batch import read_batch
from nnopt.engine.result import Result, carrying_gradients
from nnopt.model.budget import Allowance
from nnopt.model.connection import connect
from nnopt.prediction import storage
from nnopt.prediction.measuring import on_cases
from nnopt.prediction.modules import Build, check_build
from nnopt.prediction.online import predicted
from nnopt.prediction.real_time.compiled import Compiled
from nnopt.prediction.report import Report
from nnopt.problem.checks import check_count
from nnopt.problem.definition import Problem, check_problem
from nnopt.problem.devices import PIECE, as_device
from nnopt.problem.table import by_name

PROPOSAL_ELEMENTS = 2**10  # that an instance is taken to need


@dataclass(frozen=True, repr=False, eq=False)
class Predictor:
    """Made by `nnopt.train` or `Predictor.load`."""

    problem: Problem
    saved: storage.Saved
    _compiled: Compiled | None = None

    @property
    def report(self) -> Report:
        """Its measured quality on parameter sets that it was not trained on."""
        return self.saved.report

    @property
    def device(self) -> torch.device:
        return self.saved.proposer.domain.low.device

    def predict(
        self,
        parameters: Any,
        *,
        refine: bool = True,
        start: Any = None,
        budget: int | None = None,
        seconds: float | None = None,
        seed: int | Sequence[int] = 0,
    ) -> Result:
        """The best of the proposed designs, repaired if need be, and verified by the model.

        With `refine`, it is also taken to a local optimum. Parameters outside the trained range are
        flagged as `extrapolated` and solved. `start`, a design or an earlier Result, competes with the proposals.
        If `seconds` end before any design is feasible, the answer is the network's own.
        """
        began, allowance, saved = time.perf_counter(), Allowance.read(budget, seconds), self.saved
        if self._compiled:
            return self._compiled.predict(parameters, refine, start, allowance, seed, began)
        with connect(self.problem, self.device) as connection:
            batch, model = (
                read_batch(self.problem, self.device, parameters, start, seed),
                connection.knowing(saved.facts),
            )
            result = predicted(model, saved.proposer, saved.method, batch, refine, allowance, began)
        return carrying_gradients(result, parameters)

    def compile(self) -> Predictor:
        """A predictor that answers one query at a time in native code, on the CPU, and never calls the model again.

        It runs on a snapshot of the model, which is checked against the model now. Compile again if that changes.
        Raises ValueError, with the cause, if the model cannot be compiled.
        """
        saved = self.saved.on_host(self.problem)
        return Predictor(self.problem, saved, Compiled(self.problem, saved))

    def measure(self, cases: Any, *, seed: int = 0) -> Report:
        """Its quality on your own parameter sets, a dict or a DataFrame. The default solver solves each of them too."""
        check_count(seed, "seed", 0)
        with connect(self.problem, self.device) as connection:
            parameters = read_batch(self.problem, self.device, cases, None, seed).parameters
            return on_cases(connection.knowing(self.saved.facts), self.saved.proposer, parameters, seed, self.report)

    def propose(self, parameters: Any) -> dict[str, Tensor]:
        """Each head's raw design, unverified: (heads, …) by name, or (N, heads, …) for a batch."""
        proposer, (space, parameter_space) = self.saved.proposer, self.problem.spaces(self.device)
        codes, batched = parameter_space.read(by_name(parameters, self.problem.parameters), "parameter")
        if not batched:
            return space.decode(proposer.proposals(space, codes))
        parts = [
            proposer.proposals(space, part).unflatten(1, (proposer.heads, -1))
            for part in codes.split(PIECE[codes.device.type] // PROPOSAL_ELEMENTS, 1)
        ]
        designs = space.decode(torch.cat(parts, 2).mT.flatten(1))
        return {name: value.unflatten(0, (-1, proposer.heads)) for name, value in designs.items()}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one safetensors file. If writing fails, a file that was there stays whole."""
        storage.write(path, self.saved)

    @staticmethod
    def load(
        path: str | os.PathLike[str],
        problem: Problem,
        device: str | torch.device = "cpu",
        *,
        network: Build | None = None,
    ) -> Predictor:
        """Refuses a file that is damaged, is of a newer format, or was trained for another problem.

        A file holds no code, so a network of your own needs its build(inputs, outputs) -> nn.Module as `network`.
        """
        check_problem(problem)
        check_build(network)
        with torch.inference_mode(False), torch.no_grad():
            return Predictor(problem, storage.read(path, problem, as_device(device), network))

    def export_onnx(self, path: str | os.PathLike[str]) -> str:
        """Writes an ONNX file that runs without PyTorch, and returns a sentence on what it holds.

        Its input is `parameters` (N, P), and its outputs are `x` (N, D), and `feasible`, `violation` and `extrapolated`
        (N). If the model cannot be exported, it gives the unverified `candidates` (N, heads, D) and `extrapolated`,
        with a warning.
        """
        from nnopt.prediction.export import export

        return export(self.problem, self.saved, path)

    def __repr__(self) -> str:
        kind = "Compiled predictor" if self._compiled else "Predictor"
        return f"{kind} trained by {self.saved.method}, with {self.saved.proposer.heads} head(s)\n{self.report}"
