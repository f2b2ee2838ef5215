import os
import time

import pytest
import torch
from hypothesis import HealthCheck, settings

import nnopt

# Two test processes share the cores, with those that they start.
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"
settings.register_profile(
    "quick",
    max_examples=12,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def beam_predictor():
    return nnopt.train(nnopt.catalog.ibeam(), nnopt.MultiHead(steps=1200, labels=2000))


@pytest.fixture
def clock(monkeypatch):
    """Time passes only as `clock.tick` at each reading: a machine as busy as a test likes."""

    class Clock:
        now, tick = 0.0, 0.0

        def __call__(self):
            self.now += self.tick
            return self.now

    monkeypatch.setattr(time, "perf_counter", fake := Clock())
    return fake
