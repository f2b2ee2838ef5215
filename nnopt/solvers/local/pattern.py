"""Pattern search, for kinks and rough models: it only compares designs (Torczon, 1997).

Each step polls x ± mesh · B u for random unit vectors u. The mesh grows after a success and shrinks after a failure.
The basis B is stretched along recent progress p, as in the (1+1)-CMA-ES (Igel, Suttorp and Hansen, 2006),

    B Bᵀ ← (1 − c) B Bᵀ + c F p pᵀ,

which lets the search follow a ridge that no fixed pattern can.
"""

import torch
from torch import Tensor

from nnopt.engine.loop import Steps
from nnopt.engine.search import Search
from nnopt.problem.batches import take

DIRECTIONS = 32  # in a poll; where calls are costly, no more than there are variables
FIRST_MESH, WIDEST_MESH, GROWTH, SHRINKAGE = 0.1, 0.5, 1.5, 0.5
FINEST_MESH, FINEST_COSTLY_MESH = 1e-13, 1e-7
LEARNING = 0.2  # c
PATH_MEMORY = 0.7  # about √½, which keeps a path of unrelated steps as long as one step
AXES_EVERY = 3  # polls, since kinks and bounds often lie along the axes
POLLS_PER_VARIABLE, MOST_VARIABLES = 100, 20
JITTER = 1e-12  # which keeps the covariance definite


def pattern_search(search: Search, owner: Tensor) -> Steps[None]:
    """From the best design of each instance in `owner`."""
    space, free, size = search.space, search.space.free, len(search.space.free)
    count = min(size, DIRECTIONS) if search.costly else DIRECTIONS
    finest = FINEST_COSTLY_MESH if search.costly else FINEST_MESH
    axes = torch.eye(size, dtype=torch.float64, device=owner.device)
    basis, mesh = axes[..., None].repeat(1, 1, len(owner)), axes.new_full((len(owner),), FIRST_MESH)
    path = torch.zeros_like(basis[0])
    for turn in range(POLLS_PER_VARIABLE * (1 + min(size, MOST_VARIABLES))):
        x, before = take(search.incumbent.x, owner), search.incumbent.key[owner]
        mix = search.random.among(owner).normal(size, count).double()
        directions = torch.einsum("ijn,jkn->ikn", basis, mix / mix.square().sum(0).sqrt())  # (F, count, n)
        if turn % AXES_EVERY == 0:
            chosen = (torch.arange(min(size, count), device=owner.device) + turn // AXES_EVERY * count) % size
            directions[:, : len(chosen)] = axes[:, chosen, None] * basis.square().sum(1).sqrt()[:, None]
        directions = torch.cat([directions, -directions], 1)
        steps = directions * (mesh * space.extent(x)[free])[:, None]
        polls = x[:, None].repeat(1, 2 * count, 1).index_add_(0, free, steps).flatten(1).clamp(space.low, space.high)
        key, best = search.evaluate_codes(polls, owner.repeat(2 * count)).key.view(2 * count, -1).min(0)

        better, direction = key < before, directions.gather(1, best.expand(size, 1, -1))[:, 0]
        longer_path = PATH_MEMORY * path + PATH_MEMORY * direction
        learned, length = _stretched(basis, longer_path, axes)
        basis, path = torch.where(better, learned, basis), torch.where(better, longer_path / length, path)
        mesh = torch.where(better, GROWTH * mesh * length, SHRINKAGE * mesh).clamp(max=WIDEST_MESH)
        yield {"mesh": mesh}
        if not len(at := ((mesh >= finest) & search.budget.ask(owner)).nonzero()[:, 0]):
            return
        owner, basis, mesh, path = (take(field, at) for field in (owner, basis, mesh, path))


def _stretched(basis: Tensor, path: Tensor, axes: Tensor) -> tuple[Tensor, Tensor]:
    """The new basis (F, F, n), scaled to a mean square of 1, and the length (n,) that was divided out."""
    outer = (path[:, None] * path).permute(2, 0, 1)
    covariance = (1 - LEARNING) * torch.einsum("ijn,kjn->nik", basis, basis) + LEARNING * len(axes) * outer
    mean = covariance.diagonal(0, 1, 2).mean(1)
    return torch.linalg.cholesky_ex(covariance / mean[:, None, None] + JITTER * axes).L.permute(1, 2, 0), mean.sqrt()
