"""`Predictor`: the optimum for new parameters, at once and verified."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nnopt.prediction import storage
from nnopt.prediction.online import answer_batch
from nnopt.prediction.report import Report
from nnopt.problem.checks import as_device
from nnopt.problem.definition import Problem
from nnopt.problem.table import by_name
from nnopt.solvers.result import Result
from nnopt.solvers.run import Allowance, assemble, evaluating, read_batch
from nnopt.solvers.solve import check_call

PROPOSAL_CHUNK = 2**14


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
        return self.saved.networks.domain.low.device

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
        allowance, device, saved = Allowance.read(budget, seconds), self.device, self.saved
        with evaluating(self.problem, device) as evaluator:
            evaluator.adopt(saved.traits)
            batch = read_batch(self.problem, device, parameters, start, seed)
            finished, extrapolated = answer_batch(evaluator, saved.networks, batch, refine, allowance)
            return assemble(evaluator, batch, finished, extrapolated, saved.method, allowance)

    def propose(self, parameters: Any) -> dict[str, Tensor]:
        """Each head's raw design, unverified: (heads, …) by name, or (N, heads, …) for a batch."""
        networks, (space, parameter_space) = self.saved.networks, self.problem.spaces(self.device)
        codes, batched = parameter_space.read(by_name(parameters, self.problem.parameters), "parameter")
        if not batched:
            return space.decode(networks.proposals(space, codes))
        parts = [
            networks.proposals(space, part).unflatten(1, (networks.heads, -1))
            for part in codes.split(PROPOSAL_CHUNK, 1)
        ]
        designs = space.decode(torch.cat(parts, 2).mT.flatten(1))
        return {name: value.unflatten(0, (-1, networks.heads)) for name, value in designs.items()}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one safetensors file. If writing fails, a file that was there stays whole."""
        storage.write(path, self.saved)

    @staticmethod
    def load(path: str | os.PathLike[str], problem: Problem, device: str | torch.device = "cpu") -> "Predictor":
        """Refuses a file that is damaged, is of a newer format, or was trained for another problem."""
        check_call(problem, None)
        with evaluating(problem, as_device(device)) as evaluator:
            return Predictor(problem, storage.read(path, evaluator))

    def export_onnx(self, path: str | os.PathLike[str]) -> str:
        """Writes an ONNX file that runs without PyTorch, and returns a sentence on what it holds.

        Its input is `parameters` (N, P), and its outputs are `x` (N, D) and `feasible` (N). If the model
        cannot be exported, its only output is the unverified `candidates` (N, heads, D), with a warning.
        """
        from nnopt.prediction.export import export

        return export(self.problem, self.saved, path)

    def __repr__(self) -> str:
        return f"Predictor trained by {self.saved.method}, with {self.saved.networks.heads} head(s)\n{self.report}"
