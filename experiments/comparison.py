"""What the solver comparisons share: the contestants, and the statistics of their runs."""

import numpy as np

from nnopt import Annealing, Cuckoo, Policy

TARGET = 1e-4

# Each contestant's solver, and whether it is refined.
CONTESTANTS = {
    "policy, published form": (Policy.published(), False),
    "policy": (Policy(), False),
    "policy, no network": (Policy(hidden=0), False),
    "policy, refined": (Policy(), True),
    "cuckoo search": (Cuckoo(), False),
    "annealing": (Annealing(), False),
}


def success(gaps, target=TARGET):
    return f"{np.sum(np.abs(gaps) <= target)} of {len(gaps)}"
