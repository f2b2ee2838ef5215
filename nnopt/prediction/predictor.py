"""`Predictor`: the optimum for new parameters, at once and verified."""

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nnopt.engine.assembly import assemble
from nnopt.engine.batch import read_batch
from nnopt.engine.driver import drive
from nnopt.engine.result import Result
from nnopt.model.budget import Allowance
from nnopt.model.connection import connect
from nnopt.prediction import storage
from nnopt.prediction.modules import Build, check_build
from nnopt.prediction.online import answering
from nnopt.prediction.report import Report
from nnopt.problem.definition import Problem, check_problem
from nnopt.problem.devices import PIECE, as_device
from nnopt.problem.table import by_name

PROPOSAL_ELEMENTS = 2**10  # that an instance is taken to need


@dataclass(frozen=True, repr=False, eq=False)
class Predictor:
    """Made by `nnopt.train` or `Predictor.load`."""

    problem: Problem
    saved: storage.Saved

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
        flagged as `extrapolated` and solved. `start` competes with the proposals.
        """
        began, allowance, proposer = time.perf_counter(), Allowance.read(budget, seconds), self.saved.proposer
        device, domain = self.device, proposer.domain
        with connect(self.problem, device) as connection:
            batch = read_batch(self.problem, device, parameters, start, seed)
            model = connection.knowing(self.saved.facts)
            answers = drive(model, batch, allowance, answering(proposer, refine, started=batch.start is not None))
            extrapolated = (batch.parameters.clamp(domain.low, domain.high) != batch.parameters).any(0)
            return assemble(model, batch, answers, self.saved.method, began, extrapolated)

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
    ) -> "Predictor":
        """Refuses a file that is damaged, is of a newer format, or was trained for another problem.

        A file holds no code, so a network of your own needs its build(inputs, outputs) -> nn.Module as `network`.
        """
        check_problem(problem)
        check_build(network)
        with torch.inference_mode(False), torch.no_grad():
            return Predictor(problem, storage.read(path, problem, as_device(device), network))

    def export_onnx(self, path: str | os.PathLike[str]) -> str:
        """Writes an ONNX file that runs without PyTorch, and returns a sentence on what it holds.

        Its input is `parameters` (N, P), and its outputs are `x` (N, D) and `feasible` (N). If the model
        cannot be exported, its only output is the unverified `candidates` (N, heads, D), with a warning.
        """
        from nnopt.prediction.export import export

        return export(self.problem, self.saved, path)

    def __repr__(self) -> str:
        return f"Predictor trained by {self.saved.method}, with {self.saved.proposer.heads} head(s)\n{self.report}"
