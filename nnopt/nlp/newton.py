"""The linear algebra of an interior-point step, on a batch.

Constraint rows are ordered: equalities, inequalities, linear inequalities, lower bounds, upper bounds.
Linear equalities are not among them: they are eliminated once for the whole batch.
"""

import torch
from torch import Tensor

from nnopt.nlp.program import Structure
from nnopt.problem.devices import BLOCK


class Newton:
    """Solves (H + shift + Jᵀ W J) dx = rhs, for the Jacobian J of all the constraint rows."""

    block: int
    factors: tuple[Tensor, ...]  # of `block` matrices each

    def __init__(self, structure: Structure, jacobian: Tensor, metric: Tensor) -> None:
        self.structure, self.jacobian, self.metric = structure, jacobian, metric
        linear = structure.linear
        self.sizes = [len(jacobian), 0 if linear is None else len(linear), len(metric), len(metric)]

    def times(self, dx: Tensor) -> Tensor:
        linear = self.structure.linear
        return torch.cat([(self.jacobian * dx).sum(1), *([] if linear is None else [linear @ dx]), -dx, dx])

    def transposed(self, y: Tensor) -> Tensor:
        own, of_linear, lower, upper = y.split_with_sizes(self.sizes)
        total = (self.jacobian * own[:, None]).sum(0).add_(upper).sub_(lower)
        return total if self.structure.linear is None else total.addmm_(self.structure.linear.T, of_linear)

    def row_norms(self) -> Tensor:
        """How much each row changes over a long step."""
        metric, linear = self.metric.expand(self.jacobian.shape[1:]), self.structure.linear
        squares = [(self.jacobian * metric).square().sum(1)]
        squares += [] if linear is None else [linear.square() @ metric.square()]
        return torch.cat([torch.cat(squares).sqrt().clamp(min=1e-100), metric, metric])

    def factorize(self, hessian: Tensor, weights: Tensor, first_shift: Tensor, wanted: Tensor, least: Tensor) -> Tensor:
        """Shifts each matrix by `least`; a `wanted` one that is still indefinite, by `first_shift` or more besides.

        Returns the shifts.
        """
        elimination = self.structure.elimination
        pattern = (
            torch.ones_like(least[None]) if elimination else self.metric.square().reciprocal().expand(-1, len(least))
        )
        batch = [hessian, self.jacobian, weights, pattern, first_shift, wanted, least]
        size = max(1, elimination[0].shape[1] if elimination else len(pattern))
        self.block = max(1, BLOCK[least.device.type] // size**2)
        blocks = [batch] if len(least) <= self.block else zip(*(part.split(self.block, -1) for part in batch))
        self.factors, shifts = zip(*(self._factorize_block(*block) for block in blocks))
        return shifts[0] if len(shifts) == 1 else torch.cat(shifts)

    def _factorize_block(self, *block: Tensor) -> tuple[Tensor, Tensor]:
        hessian, jacobian, weights, pattern, first_shift, wanted, least = block
        matrix = self._assemble(hessian, jacobian, weights)
        matrix.diagonal(0, 1, 2).add_((least * pattern).T)
        factor, info = torch.linalg.cholesky_ex(matrix, upper=True)
        failed = (info * wanted).nonzero()[:, 0]
        if not len(failed):
            return factor, least
        shift, tried = torch.zeros_like(least), first_shift[failed]
        for attempt in range(12):
            shifted = matrix[failed]
            shifted.diagonal(0, 1, 2).mul_(1 + 1e-14).add_((tried * pattern[:, failed]).T)
            factor[failed], info = torch.linalg.cholesky_ex(shifted, upper=True)
            shift[failed] = tried
            if not len(again := info.nonzero()[:, 0]):
                break
            failed, tried = failed[again], tried[again] * 3 * 2**attempt
        return factor, shift + least

    def _assemble(self, hessian: Tensor, jacobian: Tensor, weights: Tensor) -> Tensor:
        """(n, R, R), from a Hessian that is (F, F, n) or only its diagonal (F, n)."""
        structure = self.structure
        own, constant, lower, upper = weights.split_with_sizes(self.sizes)
        diagonal = lower + upper if hessian.ndim == 3 else lower + upper + hessian
        matrix = None
        if hessian.ndim == 3 or len(jacobian):
            matrix = gram(jacobian, own)
            if hessian.ndim == 3:
                matrix += hessian.permute(2, 0, 1)
        if structure.elimination:
            basis, constant = structure.elimination[0], torch.cat([constant, diagonal])
            matrix = None if matrix is None else (matrix @ basis).mT @ basis
        if structure.constant_rows is not None:
            product = structure.constant_gram(constant)
            matrix = product if matrix is None else product.add_(matrix)
        if matrix is None:
            return torch.diag_embed(diagonal.T)
        if not structure.elimination:
            matrix.diagonal(0, 1, 2).add_(diagonal.T)
        return matrix

    def solve(self, rhs: Tensor) -> Tensor:
        elimination = self.structure.elimination
        rhs = elimination[0].T @ rhs if elimination else rhs
        if len(self.factors) == 1:
            solution = solve_factored(self.factors[0], rhs)
        else:
            solution = torch.cat(list(map(solve_factored, self.factors, rhs.split(self.block, 1))), 1)
        return elimination[0] @ solution if elimination else solution


def gram(rows: Tensor, weights: Tensor) -> Tensor:
    """Σ w · row rowᵀ, (n, F, F), for rows (M, F, n)."""
    weighted = rows * weights[:, None]
    if rows.shape[0] * rows.shape[1] ** 2 <= 256:  # a batched matrix product is slow on tiny matrices
        return (weighted[:, :, None] * rows[:, None]).sum(0).permute(2, 0, 1)
    return weighted.permute(2, 1, 0).contiguous() @ rows.permute(2, 0, 1).contiguous()


def solve_factored(factor: Tensor, rhs: Tensor) -> Tensor:
    if len(rhs) <= 16:  # it copies the factor, which only a small one can afford
        return torch.cholesky_solve(rhs.T[..., None], factor, upper=True)[..., 0].T.contiguous()
    half = torch.linalg.solve_triangular(factor.mT, rhs.T[..., None], upper=False)
    return torch.linalg.solve_triangular(factor, half, upper=True)[..., 0].T.contiguous()  # type: ignore[no-any-return]


def curve(hessian: Tensor, dx: Tensor) -> Tensor:
    """H dx."""
    return (hessian * dx).sum(1) if hessian.ndim == 3 else hessian * dx
