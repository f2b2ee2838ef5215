"""Picking and patching columns of batches, whose last axis counts the designs."""

from typing import TypeVar

import torch
from torch import Tensor

Fields = TypeVar("Fields", bound=tuple[Tensor, ...])


def take(batch: Tensor, at: Tensor) -> Tensor:
    """batch[..., at], several times faster."""
    return batch.gather(-1, at.expand(*batch.shape[:-1], -1))


def columns(fields: Fields, at: Tensor) -> Fields:
    """`take` on every field of a named tuple."""
    return type(fields)(*(take(field, at) for field in fields))


def patched(fields: Fields, at: Tensor, part: Fields) -> Fields:
    return type(fields)(*(field.index_copy(-1, at, new) for field, new in zip(fields, part)))


def either(condition: Tensor, yes: Fields, no: Fields) -> Fields:
    return type(yes)(*(torch.where(condition, a, b) for a, b in zip(yes, no)))


def place_in_group(groups: Tensor) -> Tensor:
    """For each element, how many before it have the same value."""
    ordered, order = groups.sort(stable=True)
    places = torch.arange(len(groups), device=groups.device) - torch.searchsorted(ordered, ordered)
    return torch.empty_like(places).scatter_(0, order, places)
