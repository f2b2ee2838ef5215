"""What the solver comparisons share: the contestants, and the statistics of their runs."""

from dataclasses import replace

import numpy as np

from nnopt import Annealing, Cuckoo, Policy

TARGET = 1e-4

# Each contestant's solver, and whether it is refined. The published policy is given the whole budget too.
CONTESTANTS = {
    "policy, published form": (replace(Policy.published(), steps=None), False),
    "policy": (Policy(), False),
    "policy, no network": (Policy(hidden=0), False),
    "policy, refined": (Policy(), True),
    "cuckoo search": (Cuckoo(), False),
    "annealing": (Annealing(), False),
}


def success(gaps, target=TARGET):
    return f"{np.sum(np.abs(gaps) <= target)} of {len(gaps)}"
