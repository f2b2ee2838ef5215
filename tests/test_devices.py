"""CUDA where there is one; elsewhere, the checks of device placement that need none."""

import pytest
import torch
from torch.overrides import TorchFunctionMode

import nnopt
from experiments.references import sample
from nnopt import catalog
from nnopt.model.torch.guard import ESCAPES, function_name
from tests.helpers import grid_tour
from tests.pretend_gpu import PretendGpu

cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
SEARCHES = [nnopt.Policy(steps=60), nnopt.Annealing(steps=60), nnopt.Cuckoo(iterations=30)]
METHODS = [
    nnopt.MultiHead(heads=2, steps=30, labels=50, learn_from="both"),
    nnopt.CenterBoundary(samples=50, iterations=2),
]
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


@pytest.mark.parametrize("method", METHODS, ids=repr)
def test_nor_in_training_and_prediction(method):
    problem = catalog.welded_beam()
    with torch.device("meta"):
        assert nnopt.train(problem, method).predict({"load": [4000, 12000]}, refine=False).feasible.all()


@pytest.mark.parametrize(("make", "solver"), CASES)
def test_devices_never_mix_and_no_result_depends_on_the_order_of_writes(make, solver):
    expected = nnopt.solve(make(), solver, budget=1000)
    with PretendGpu() as gpu:
        result = nnopt.solve(make(), solver, budget=1000, device="cuda")
        assert result.objective.is_cuda and str(result) and len(result.to_frame()) == 1
        assert float(result.objective) == pytest.approx(float(expected.objective), rel=1e-6)
    assert not +gpu.unordered


@pytest.mark.parametrize("method", [*METHODS, nnopt.MultiHead(steps=10, labels=20, network=torch.nn.Linear)], ids=repr)
def test_nor_do_they_in_training_saving_and_prediction(method, tmp_path):
    problem = catalog.welded_beam()
    with PretendGpu() as gpu:
        nnopt.train(problem, method, budget=1000, device="cuda").save(tmp_path / "file")
        predictor = nnopt.Predictor.load(tmp_path / "file", problem, "cuda", network=getattr(method, "network", None))
        result = predictor.predict({"load": [4000, 12000]})
        checked = nnopt.evaluate(problem, result.x, parameters=result.parameters, device="cuda")
        assert checked.feasible.all() and checked[1].objective.is_cuda
    assert not +gpu.unordered


def with_constants(table):
    def model(x):
        return ((x @ table.T - table[:, 0] / 2) ** 2).sum(-1)

    return nnopt.Problem(model, variables={"x": nnopt.Real(-1, 1, size=3)})


@pytest.mark.parametrize(
    ("make", "kind", "setting"),
    [
        (catalog.truss10, nnopt.Policy, "steps"),
        (grid_tour, nnopt.Annealing, "steps"),
        (lambda: with_constants(torch.eye(3)), nnopt.Cuckoo, "iterations"),
    ],
)
def test_uploads_do_not_grow_with_the_steps(make, kind, setting):
    counts = []
    for steps in (1, 20, 40):  # the first fills the caches
        with PretendGpu() as gpu:
            nnopt.solve(make(), kind(**{setting: steps}), refine=False, budget=10**6, device="cuda")
        counts.append(gpu.uploads)
    assert counts[1] == counts[2] > 0


def test_a_constant_on_another_gpu_is_brought_over():
    with PretendGpu():
        problem = with_constants(torch.eye(3, dtype=torch.float64, device="cuda:0"))
        result = nnopt.solve(problem, nnopt.Local(), device="cuda:1")
        assert result.objective.device == torch.device("cuda:1") and result.objective < 1e-12


def test_a_constant_that_changes_during_a_run_is_uploaded_again():
    shift = torch.zeros(2, dtype=torch.float64)
    problem = nnopt.Problem(lambda x: (x - shift).square().sum(-1), variables={"x": nnopt.Real(-2, 2, size=2)})
    seen = []

    def move(progress):
        seen.append(float(progress.outputs["objective"].min()))
        shift.fill_(100)

    with PretendGpu():
        nnopt.solve(problem, nnopt.Cuckoo(iterations=1), refine=False, callback=move, device="cuda")
    assert seen[0] < 8 and seen[1] > 1e4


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
        with PretendGpu(), Waits() as waits:
            nnopt.solve(make(), kind(**{setting: steps}), refine=False, budget=10**6, device="cuda")
        counts.append(waits.count)
    assert counts[1] == counts[2]


def test_training_does_not_wait_for_the_device_at_each_step():
    counts = []
    for steps in (200, 400):
        with PretendGpu(), Waits() as waits:
            method = nnopt.MultiHead(steps=steps, labels=50, learn_from="both")
            nnopt.train(catalog.tvp_parabola(), method, device="cuda")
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
