"""The one budget. Every call to a model names the `Budget` that pays for it."""

import copy
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from nnopt.problem.batches import place_in_group
from nnopt.problem.checks import check_count, check_positive


class Allowance(NamedTuple):
    """The terms of a budget: rows that the model may receive for each account, and a time on `perf_counter`."""

    calls: float = math.inf
    deadline: float = math.inf

    @staticmethod
    def read(budget: int | None, seconds: float | None) -> Allowance:
        """From a user's arguments. The clock starts here."""
        if budget is not None:
            check_count(budget, "budget")
        if seconds is not None:
            check_positive(seconds, "seconds")
        return Allowance(budget or math.inf, time.perf_counter() + seconds if seconds else math.inf)


@dataclass
class _Ledger:
    evaluations: Tensor  # (N,)
    derivatives: Tensor  # (N,)
    # The ends of `evaluations`, kept on the host so that a step need not wait for the device to know what is left.
    least: int = 0
    most: int = 0


class Budget:
    """Calls and time for N accounts: the instances of a batch, or a training as a whole.

    `owner` (n,) gives the account of each design. A design costs `replications` calls.
    """

    def __init__(self, allowance: Allowance, accounts: int, device: torch.device, replications: int = 1) -> None:
        self.calls, self.deadline = allowance
        self.accounts, self.replications = accounts, replications
        self.began = time.perf_counter()
        self.refused: Tensor | None = None  # (N,), whether an account has asked for more than it had
        evaluations = torch.zeros(accounts, dtype=torch.int64, device=device)
        self._ledger = _Ledger(evaluations, torch.zeros_like(evaluations))
        self._used_before = 0

    def stage(self, calls: float, deadline: float) -> Budget:
        """A budget that begins now, spends from the same ledger, and ends when that shows `calls`."""
        if math.isinf(self.calls) and calls < math.inf:
            self._read_ends()
        stage = copy.copy(self)
        stage.calls, stage.deadline, stage.refused = min(calls, self.calls), deadline, None
        stage.began, stage._used_before = time.perf_counter(), self.used
        return stage

    def reschedule(self, deadline: float) -> None:
        """Moves the deadline, once it is known how much time the work after this stage needs."""
        self.deadline = deadline

    @contextmanager
    def among(self, accounts: Tensor) -> Iterator[Budget]:
        """The budget of only these accounts. What they spend and are refused comes back to this one."""
        part = Budget(Allowance(self.calls, self.deadline), len(accounts), accounts.device, self.replications)
        part.charge(part.everyone(), self.evaluations[accounts])
        try:
            yield part
        finally:
            self.charge(accounts, part.evaluations - self.evaluations[accounts])
            self.derivatives.index_add_(0, accounts, part.derivatives)
            if part.refused is not None:
                self.refuse(accounts[part.refused])

    @property
    def evaluations(self) -> Tensor:
        return self._ledger.evaluations

    @property
    def derivatives(self) -> Tensor:
        """Derivative passes: one for a Jacobian, and two with a Hessian."""
        return self._ledger.derivatives

    @property
    def used(self) -> int:
        """The most calls that any account has made. Without a limit, only calls charged to all alike are in it."""
        return self._ledger.most

    @property
    def size(self) -> float:
        """The calls that it had when it began."""
        return self.calls - self._used_before

    @property
    def remaining(self) -> float:
        """How many more designs every account can afford."""
        left = (self.calls - self._ledger.most) / self.replications
        return left if math.isinf(left) else math.floor(left)

    @property
    def exhausted(self) -> bool:
        """Whether no account can afford another design."""
        return self._ledger.least + self.replications > self.calls

    @property
    def timed(self) -> bool:
        return self.deadline < math.inf

    @property
    def late(self) -> bool:
        return time.perf_counter() >= self.deadline

    def spent(self) -> float:
        """The larger of the shares of its calls and of its time that are gone."""
        elapsed = (time.perf_counter() - self.began) / max(self.deadline - self.began, 1e-6)
        return max(elapsed, (self.used - self._used_before) / max(1, self.size))

    def until(self, share: float) -> Allowance:
        """The calls that are left, and the deadline, for work that is to end once this share is spent."""
        calls = share * self.size - (self.used - self._used_before)
        return Allowance(calls, self.began + share * (self.deadline - self.began))

    def everyone(self, copies: int = 1) -> Tensor:
        """The `owner` of this many copies of the batch, end to end."""
        accounts = torch.arange(self.accounts, device=self.evaluations.device)
        return accounts if copies == 1 else accounts.repeat(copies)

    def ask(self, owner: Tensor, designs: int = 1) -> Tensor:
        """Asks for this many designs in each of these accounts, and tells which have them. A refusal is on record."""
        if math.isinf(self.calls):
            return torch.ones_like(owner, dtype=torch.bool)
        granted = self.evaluations[owner] <= self.calls - designs * self.replications
        self.refuse(owner[~granted])
        return granted

    def admit(self, owner: Tensor) -> Tensor | None:
        """Asks for these designs in turn. Gives the positions of those granted, or None if that is all of them."""
        if math.isinf(self.calls):
            return None if len(owner) else owner
        granted = self.evaluations[owner] + (place_in_group(owner) + 1) * self.replications <= self.calls
        self.refuse(owner[~granted])
        return None if len(owner) and granted.all() else granted.nonzero()[:, 0]

    def share(self, owner: Tensor, most: int) -> Tensor:
        """Asks for up to `most` designs for each of these owners, who divide what their account has left."""
        left = ((self.calls - self.evaluations[owner]) // self.replications).clamp(min=0).long()
        sharers = owner.bincount(minlength=self.accounts)[owner]
        granted = (left // sharers + (place_in_group(owner) < left % sharers)).clamp(max=most)
        self.refuse(owner[granted == 0])
        return granted

    def charge(self, owner: Tensor, calls: Tensor, passes: int = 0) -> None:
        """Each call may have come with derivative `passes`."""
        self.evaluations.index_add_(0, owner, calls)
        if passes:
            self.derivatives.index_add_(0, owner, calls, alpha=passes)
        if self.calls < math.inf:
            self._read_ends()

    def charge_each(self, calls: int, passes: int = 0) -> None:
        """Charges every account alike, without waiting for the device."""
        self._ledger.evaluations.add_(calls)
        if passes:
            self.derivatives.add_(calls * passes)
        self._ledger.least += calls
        self._ledger.most += calls

    def _read_ends(self) -> None:
        self._ledger.least, self._ledger.most = torch.stack(self.evaluations.aminmax()).tolist()

    def refuse(self, owner: Tensor) -> None:
        """Puts on record that these accounts were cut short."""
        if len(owner):
            refused = torch.zeros_like(self.evaluations, dtype=torch.bool) if self.refused is None else self.refused
            self.refused = refused.index_fill(0, owner, True)
