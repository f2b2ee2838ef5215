"""CUDA where there is one; elsewhere, the checks of device placement that need none."""

import pytest
import torch
from torch.overrides import TorchFunctionMode

import nnopt
from experiments.references import sample
from nnopt import catalog
from nnopt.model.torch.guard import ESCAPES, function_name
from tests.helpers import grid_tour

cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
SEARCHES = [nnopt.Policy(steps=60), nnopt.Annealing(steps=60), nnopt.Cuckoo(iterations=30)]
CASES = [
    *((catalog.ibeam, solver) for solver in [None, *SEARCHES]),
    *(
        (problem, None)
        for problem in (
            catalog.truss10,
            catalog.battery,
            catalog.pressure_vessel,
            catalog.tsp,
            catalog.knapsack,
        )
    ),
    (grid_tour, nnopt.Annealing(steps=600)),
    (catalog.ackley, nnopt.Local()),
    (catalog.suspension, nnopt.Local()),
]


@pytest.mark.parametrize(("make", "solver"), CASES)
def test_no_tensor_is_made_on_the_default_device(make, solver):
    """With "meta" as the default, a tensor made without a device cannot mix with the real ones."""
    problem = make()
    expected = nnopt.solve(problem, solver).objective
    with torch.device("meta"):
        assert nnopt.solve(problem, solver, device="cpu").objective == expected


@pytest.mark.parametrize(
    "method",
    [nnopt.MultiHead(heads=2, steps=30, labels=50), nnopt.CenterBoundary(samples=50, iterations=2)],
    ids=repr,
)
def test_nor_in_training_and_prediction(method):
    problem = catalog.welded_beam()
    with torch.device("meta"):
        assert nnopt.train(problem, method).predict({"load": [4000, 12000]}, refine=False).feasible.all()


class Waits(TorchFunctionMode):
    """Counts the operations for which the host would have to wait for a GPU."""

    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name = function_name(func)
        masked = name in ("__getitem__", "__setitem__") and any(
            torch.is_tensor(index) and index.dtype == torch.bool
            for index in (args[1] if isinstance(args[1], tuple) else [args[1]])
        )
        self.count += masked or name in {
            *ESCAPES,
            "nonzero",
            "unique",
            "equal",
            "bincount",
            "cpu",
            "tensor",
            "new_tensor",
        }
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("make", "kind", "setting"),
    [
        (catalog.ibeam, nnopt.Policy, "steps"),
        (catalog.ibeam, nnopt.Annealing, "steps"),
        (grid_tour, nnopt.Annealing, "steps"),
        (catalog.ibeam, nnopt.Cuckoo, "iterations"),
    ],
)
def test_searches_do_not_wait_for_the_device_at_each_step(make, kind, setting):
    counts = []
    for steps in (1, 60, 120):  # the first fills the caches
        with Waits() as waits:
            nnopt.solve(make(), kind(**{setting: steps}), refine=False, budget=10**6)
        counts.append(waits.count)
    assert counts[1] == counts[2]


def test_training_does_not_wait_for_the_device_at_each_step():
    counts = []
    for steps in (200, 400):
        with Waits() as waits:
            nnopt.train(catalog.tvp_parabola(), nnopt.MultiHead(steps=steps, labels=50, learn_from="both"))
        counts.append(waits.count)
    assert counts[1] - counts[0] < 100


@cuda
@pytest.mark.parametrize(("make", "solver"), CASES)
def test_cuda_agrees_with_the_cpu(make, solver):
    here, there = (nnopt.solve(make(), solver, device=device) for device in ("cpu", "cuda"))
    assert there.objective.is_cuda and float(there.objective) == pytest.approx(
        float(here.objective), rel=1e-6, abs=1e-6
    )


@cuda
@pytest.mark.parametrize(("trained", "loaded"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_a_predictor_moves_between_devices(tmp_path, trained, loaded):
    problem, parameters = catalog.welded_beam(), sample(catalog.welded_beam(), 100)
    predictor = nnopt.train(problem, nnopt.MultiHead(steps=300, labels=500), device=trained)
    predictor.save(tmp_path / "file")
    moved = nnopt.Predictor.load(tmp_path / "file", problem, loaded).predict(parameters)
    assert moved.objective.device.type == loaded
    torch.testing.assert_close(moved.objective.cpu(), predictor.predict(parameters).objective.cpu(), rtol=1e-6, atol=0)
