"""Small operations on batches, whose last axis counts the designs."""

import torch
from torch import Tensor

from nnopt.problem.checks import Array


def take(batch: Tensor, at: Tensor) -> Tensor:
    """batch[..., at], several times faster."""
    return batch.gather(-1, at.expand(*batch.shape[:-1], -1))


def columns[Fields: tuple[Tensor, ...]](fields: Fields, at: Tensor) -> Fields:
    """`take` on every field of a named tuple."""
    return type(fields)(*(take(field, at) for field in fields))


def patched[Fields: tuple[Tensor, ...]](fields: Fields, at: Tensor, part: Fields) -> Fields:
    return type(fields)(*(field.index_copy(-1, at, new) for field, new in zip(fields, part)))


def either[Fields: tuple[Tensor, ...]](condition: Tensor, yes: Fields, no: Fields) -> Fields:
    return type(yes)(*(torch.where(condition, a, b) for a, b in zip(yes, no)))


def with_rows(batch: Tensor, count: int) -> Tensor:
    """Cut to this many rows, or filled up with rows of 0."""
    return batch if len(batch) == count else torch.nn.functional.pad(batch, (0, 0, 0, count - len(batch)))


def place_in_group(groups: Tensor) -> Tensor:
    """For each element, how many before it have the same value."""
    ordered, order = groups.sort(stable=True)
    places = torch.arange(len(groups), device=groups.device) - torch.searchsorted(ordered, ordered)
    return torch.empty_like(places).scatter_(0, order, places)


def finite(values: Tensor) -> Tensor:
    """With 0 for NaN and infinity: a derivative that does not exist, as of √x at 0, then pulls nowhere."""
    return values.nan_to_num(nan=0.0, posinf=0.0, neginf=0.0)


def median(values: Tensor, dim: int) -> Tensor:
    """The lower median of those that are not NaN.

    PyTorch's own is refused on a GPU in deterministic mode, and along an expanded axis gives uninitialized memory.
    """
    count = values.shape[dim] - values.isnan().sum(dim, keepdim=True)
    return values.sort(dim).values.gather(dim, (count - 1).clamp(min=0) // 2).squeeze(dim)


def normalized(vectors: Tensor) -> Tensor:
    """Columns of length 1, or 0."""
    return vectors / vectors.square().sum(0).sqrt().clamp(min=1e-300)


def best_first(x: Tensor, key: Tensor) -> Tensor:
    """A population (D, K, N) with keys (K, N), as designs (D, K·N) in that order."""
    return x.gather(1, key.argsort(0).expand_as(x)).flatten(1)


def on_host(values: Tensor) -> Array:
    return values.detach().cpu().numpy()
