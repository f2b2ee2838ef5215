"""Pattern search, for kinks and rough simulators: it only compares designs.

Each step polls both ways along the columns of a basis. The basis is turned at random and stretched along
recent progress, which lets the search follow a ridge that no fixed pattern can.
"""

import torch
from torch import Tensor

from nnopt.problem.batches import take
from nnopt.problem.gate import Gate
from nnopt.solvers.loop import Step, Steps
from nnopt.solvers.streams import Streams

DIRECTIONS = 32


def pattern_search(gate: Gate, owner: Tensor, random: Streams) -> Steps[None]:
    """From the best design of each instance in `owner`."""
    space, free, costly = gate.space, gate.space.free, gate.evaluator.simulation is not None
    size = len(free)
    count = min(size, DIRECTIONS) if costly else DIRECTIONS
    axes = torch.eye(size, dtype=torch.float64, device=owner.device)
    basis, mesh = axes[..., None].repeat(1, 1, len(owner)), axes.new_full((len(owner),), 0.1)
    path = torch.zeros_like(basis[0])
    for turn in range(100 + 100 * min(size, 20)):
        x, before = take(gate.best_x, owner), gate.best_rank[owner]
        mix = random.among(owner).normal(size, count).double()
        mix /= mix.square().sum(0).sqrt()
        directions = torch.einsum("ijn,jkn->ikn", basis, mix)
        if turn % 3 == 0:  # kinks and bounds often lie along the axes
            chosen = (torch.arange(min(size, count), device=owner.device) + turn // 3 * count) % size
            directions[:, : len(chosen)] = axes[:, chosen, None] * basis.square().sum(1).sqrt()[:, None]
        directions = torch.cat([directions, -directions], 1)
        polls = (
            x[:, None]
            .repeat(1, 2 * count, 1)
            .index_add_(0, free, directions * (mesh * space.stretch(x)[free])[:, None])
        )
        found = gate.evaluate(polls.flatten(1).clamp(space.low, space.high), owner.repeat(2 * count))
        rank, best = found.rank.view(2 * count, -1).min(0)
        better = rank < before
        path = torch.where(better, 0.7 * path + 0.7 * directions.gather(1, best.expand(size, 1, -1))[:, 0], path)
        covariance = 0.8 * torch.einsum("ijn,kjn->nik", basis, basis) + 0.2 * size * (path[:, None] * path).permute(
            2, 0, 1
        )
        total = covariance.diagonal(0, 1, 2).mean(1)
        learned = torch.linalg.cholesky_ex(covariance / total[:, None, None] + 1e-12 * axes).L.permute(1, 2, 0)
        basis = torch.where(better, learned, basis)
        path = torch.where(better, path / total.sqrt(), path)
        mesh = torch.where(better, 1.5 * mesh * total.sqrt(), 0.5 * mesh).clamp(max=0.5)
        yield Step(found, {"mesh": mesh})
        collapsed = mesh < (1e-7 if costly else 1e-13)
        if not len(at := (~collapsed & gate.can_afford(owner)).nonzero()[:, 0]):
            return
        owner, basis, mesh, path = (take(field, at) for field in (owner, basis, mesh, path))
