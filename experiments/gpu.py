"""The same work on a CUDA GPU and on that machine's processor, in one run."""

import torch

import nnopt
from experiments.common import duration, experiment, timed, times
from experiments.references import sample
from nnopt import catalog


def works(size, device):
    """Each is a name and a function that returns a Result."""
    beam, dc3, truss = catalog.ibeam(), catalog.dc3_nonconvex(), catalog.truss72()
    beams, programs = sample(beam, size.beams), sample(dc3, size.programs)
    rugged, runs = catalog.rastrigin(10), size.runs

    def solving(problem, solver=None, **settings):
        return lambda: nnopt.solve(problem, solver, device=device, **settings)

    yield "one `ibeam`, default `solve`", solving(beam)
    yield "`truss72`, default `solve`", solving(truss)
    yield f"{size.beams:,} `ibeam`, cold `Local`", solving(beam, nnopt.Local(), parameters=beams)
    yield f"{size.programs:,} `dc3_nonconvex`, cold `Local`", solving(dc3, nnopt.Local(), parameters=programs)
    for solver in (nnopt.Cuckoo(), nnopt.Annealing(), nnopt.Policy()):
        search = solving(rugged, solver, seed=range(runs), budget=size.evaluations, refine=False)
        yield f"{runs:,} runs of `{type(solver).__name__}` on `rastrigin`", search
    for name, problem, cases in (("ibeam", beam, beams), ("dc3_nonconvex", dc3, programs)):
        predictor, seconds = timed(lambda: nnopt.train(problem, nnopt.MultiHead(**size.training), device=device))
        yield f"`train` on `{name}`, {size.training.steps:,} steps", seconds
        count = f"{len(next(iter(cases.values()))):,} `{name}`"
        yield f"{count}, `predict`, refined", lambda: predictor.predict(cases)
        yield f"{count}, `predict(refine=False)`", lambda: predictor.predict(cases, refine=False)


def measure(work):
    """The second call, with its objectives on the host, so that the GPU has finished."""
    if not callable(work):
        return None, work
    work()
    return timed(lambda: (lambda result: result.objective.where(result.feasible, torch.nan).cpu())(work()))


@experiment("gpu")
def main(config, size, report):
    torch.set_num_threads(config.threads)
    rows = []
    for (name, here), (_, there) in zip(works(size, "cpu"), works(size, config.device)):
        (expected, cpu), (found, gpu) = measure(here), measure(there)
        row = {"work": name, "CPU": duration(cpu), "GPU": duration(gpu), "faster": times(cpu / gpu)}
        if found is not None:
            row["median objective, CPU and GPU"] = f"{expected.nanmedian():.6g}, {found.nanmedian():.6g}"
        rows.append(row)
        print(row, flush=True)
    report.table("gpu", rows)


if __name__ == "__main__":
    main()
