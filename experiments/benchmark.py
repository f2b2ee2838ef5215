"""Speed beside the peers, in one run on one thread, at equal accuracy."""

import itertools
import statistics
import subprocess
import sys
import tempfile

import numpy as np
import onnxruntime
import torch
from niapy.algorithms.basic import CuckooSearch
from niapy.problems import Rastrigin
from niapy.task import Task
from scipy.optimize import dual_annealing

import nnopt
from experiments import peers, races
from experiments.common import duration, experiment, timed, times
from experiments.references import OPTIMA, as_table, gap, sample
from nnopt import catalog

CONTINUOUS = ["ibeam", "four_variable", "spring", "three_bar_truss", "cantilever", "welded_beam"]
# The command, then its peak memory in kB as Linux counts it.
MEASURED_COMMAND = """
import contextlib, pathlib, re
from nnopt.app.main import main
with contextlib.suppress(SystemExit):
    main()
status = pathlib.Path("/proc/self/status")
print(re.search(r"VmHWM:\\s*(\\d+)", status.read_text())[1] if status.exists() else 0)
"""


def row(work, ours, peer, theirs, accuracy):
    return {
        "work": work,
        "ours": duration(ours),
        "peer": peer,
        "theirs": duration(theirs),
        "faster": times(theirs / ours),
        "accuracy": accuracy,
    }


def agreement(result, optima):
    solvable = np.isfinite(optima)
    gaps = gap(result, optima)[: len(optima)][solvable]
    disputed = int(result.feasible.numpy()[~solvable].sum())
    found = np.isfinite(gaps)
    text = (
        f"{found.mean():.2%} feasible, {(abs(gaps) <= 1e-6).mean():.2%} within 1e-6, mean gap {gaps[found].mean():.1e}"
    )
    return text + (
        f"; {(~solvable).sum() - disputed} of IPOPT's {(~solvable).sum()} failures not feasible"
        if not solvable.all()
        else ""
    )


def family(name, parameters, size, report):
    problem, table = getattr(catalog, name)(), as_table(parameters)
    predictor = nnopt.train(problem, nnopt.MultiHead(**size.training))
    optima, seconds = peers.ipopt(name).loop(table)
    works = {
        "cold `Local`": lambda: nnopt.solve(problem, nnopt.Local(), parameters=parameters),
        "`predict`, refined": lambda: predictor.predict(parameters),
        "`predict(refine=False)`": lambda: predictor.predict(parameters, refine=False),
    }
    for work, run in works.items():
        result, ours = timed(run, size.repeats)
        yield row(
            f"{len(table):,} `{name}`, {work}",
            ours / len(table),
            "IPOPT loop",
            seconds.mean(),
            agreement(result, optima),
        )
    if not (solvable := np.isfinite(optima)).all():
        # A row with no feasible design goes to the solver, which takes most of the time above.
        cases = {key: value[solvable] for key, value in parameters.items()}
        for work, refine in (("`predict`, refined", True), ("`predict(refine=False)`", False)):
            result, ours = timed(lambda: predictor.predict(cases, refine=refine), size.repeats)
            label, accuracy = f"the {solvable.sum():,} solvable ones, {work}", agreement(result, optima[solvable])
            yield row(label, ours / solvable.sum(), "IPOPT loop", seconds[solvable].mean(), accuracy)
    if name == "ibeam":
        predictor.save(report.folder / "ibeam.safetensors")
        yield from one_query(predictor, table, optima, np.median(seconds), report.folder / "ibeam.onnx")


def one_query(predictor, table, optima, theirs, path):
    predictor.export_onnx(path)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    feasible = session.run(["feasible"], {"parameters": table})[0][np.isfinite(optima)]
    named = [dict(zip(predictor.problem.parameters, case)) for case in table[:2000].tolist()]
    for work, run, queries, accuracy in [
        ("`propose`", predictor.propose, named, "unverified"),
        (
            "`predict(refine=False)`",
            lambda case: predictor.predict(case, refine=False),
            named,
            "as in the batch",
        ),
        ("`predict`, refined", predictor.predict, named[:200], "as in the batch"),
        (
            "ONNX file",
            lambda case: session.run(None, case),
            [{"parameters": c[None]} for c in table[:2000]],
            f"{feasible.mean():.2%} feasible",
        ),
    ]:
        ours = statistics.median(timed(lambda: run(case))[1] for case in queries)
        yield row(f"one `ibeam` query, {work}", ours, "one IPOPT solve", theirs, accuracy)


def one_problem(name, seeds):
    """Our time to finish by our own rule; the peers' to reach the optimum, which they are told."""
    problem, optimum = getattr(catalog, name)(), OPTIMA[name]
    target = optimum + 1e-6 * (abs(optimum) or 1)
    nnopt.solve(problem)
    runs = [timed(lambda: nnopt.solve(problem, seed=seed)) for seed in range(seeds)]

    def typical(run):
        plains = [peers.Plain(problem, target) for _ in range(seeds)]
        taken = [timed(lambda: run(plain, seed))[1] for seed, plain in enumerate(plains)]
        return statistics.median(t if plain.best <= target else np.inf for t, plain in zip(taken, plains))

    return {
        "problem": name,
        "within 1e-6": f"{sum(abs(gap(result, optimum)) <= 1e-6 for result, _ in runs)} of {seeds}",
        "default solve": statistics.median(seconds for _, seconds in runs),
        "differential evolution": min(
            typical(lambda plain, seed: peers.evolve(plain, seed, 30_000, **tuned))
            for tuned in peers.EVOLUTION_SETTINGS
        ),
        "SLSQP": typical(lambda plain, seed: peers.multi_start(plain, seed, 30_000)),
    }


def crossover(counts):
    """Where a batch overtakes a loop of single starts, each stopped by its own rule."""
    problem, ipopt = catalog.ibeam(), peers.ipopt("ibeam")
    for count in counts:
        parameters = sample(problem, count)
        table = as_table(parameters)
        plains = [peers.Plain(problem, values=dict(zip(parameters, case))) for case in table]
        works = {
            "default `solve`": lambda: nnopt.solve(problem, parameters=parameters),
            "`Local()`": lambda: nnopt.solve(problem, nnopt.Local(), parameters=parameters),
            "SLSQP loop": lambda: [peers.descend(plain, np.full(4, 0.5), accuracy=1e-8) for plain in plains],
            "IPOPT loop": lambda: ipopt.loop(table),
        }
        yield {"`ibeam` cases": count} | {name: duration(timed(work, 5)[1]) for name, work in works.items()}


def throughput(size):
    problem, seeds, budget = catalog.rastrigin(), list(range(size.runs)), size.evaluations

    def rastrigin(x):
        return (x * x + 10 - 10 * np.cos(2 * np.pi * x)).sum()

    def niapy():
        CuckooSearch(population_size=25, seed=0).run(task := Task(Rastrigin(10), max_evals=budget))
        return task.evals

    evaluations, cuckoo = timed(niapy, size.repeats)
    found, seconds = timed(
        lambda: dual_annealing(rastrigin, [(-5.12, 5.12)] * 10, maxfun=budget, no_local_search=True, rng=0),
        size.repeats,
    )
    for solver, peer, theirs in [
        (nnopt.Cuckoo(), "niapy", cuckoo / evaluations),
        (nnopt.Annealing(), "`dual_annealing`", seconds / found.nfev),
    ]:
        result, ours = timed(
            lambda: nnopt.solve(problem, solver, seed=seeds, budget=budget, refine=False), size.repeats
        )
        work = f"one evaluation of `{type(solver).__name__}`, {len(seeds):,} runs of 10-D `rastrigin`"
        yield row(work, ours / int(result.evaluations.sum()), peer, theirs, "")


def tower(stories):
    """A square tower of 18 members a story, in three groups for each of 20 sections."""
    corners = [(0, 0), (120, 0), (120, 120), (0, 120)]
    members, groups = [], [[] for _ in range(3 * min(20, stories))]
    for story in range(stories):
        below, above = ([4 * level + corner % 4 for corner in range(5)] for level in (story, story + 1))
        kinds = [
            list(zip(below[:4], above)),
            [*zip(below, above[1:]), *zip(below[1:], above)],
            [*itertools.pairwise(above), *zip(above[:2], above[2:4])],
        ]
        for kind, pairs in enumerate(kinds):
            groups[3 * (story * min(20, stories) // stories) + kind] += range(len(members), len(members) + len(pairs))
            members += pairs
    nodes = [(x, y, 30 * level) for level in range(stories + 1) for x, y in corners]
    loads = [{4 * stories: (5, 5, -5)}, dict.fromkeys(range(4, len(nodes)), (0.2, 0, -2))]
    return nnopt.Truss(nodes, members, range(4), loads, 1e4, 0.1, groups).problem(
        25, area=(0.1, 50), displacement=stories / 10
    )


def chain(size):
    """A smooth problem in which every variable is coupled to its neighbors, under three limits."""
    wanted = torch.linspace(0, 20, size, dtype=torch.float64).sin()

    def model(x):
        return {
            "f": (x - wanted).cosh().sum(-1) + (x[:, 1:] - x[:, :-1] ** 2).square().sum(-1),
            "energy": x.square().mean(-1),
            "mean": x.mean(-1),
            "overlap": (x[:, 1:] * x[:, :-1]).mean(-1),
        }

    limits = {"energy": (None, 0.1), "mean": (0.05, 0.05), "overlap": (0.02, None)}
    return nnopt.Problem(model, variables={"x": nnopt.Real(-2, 2, size=size)}, minimize="f", limits=limits)


def scale(size, folder):
    """Large inputs. The command line runs in processes of its own, which are timed whole."""
    for work, problem in (
        (f"truss of {18 * size.stories:,} members", tower(size.stories)),
        (f"{size.variables:,} coupled variables", chain(size.variables)),
    ):
        result = nnopt.solve(problem)
        yield {
            "work": f"default `solve`, {work}",
            "time": duration(result.seconds),
            "outcome": result.status.name,
        }
    for rows in (10 * size.instances, 100 * size.instances):
        parameters = sample(catalog.ibeam(), rows)
        np.savetxt(folder / "cases.txt", as_table(parameters), "%.6g", ",", header=",".join(parameters), comments="")
        with tempfile.TemporaryDirectory() as scratch:
            words = [
                "problem=ibeam",
                f"predictor={folder}/ibeam.safetensors",
                f"input={folder}/cases.txt",
                f"hydra.run.dir={scratch}",
            ]
            output, seconds = timed(
                lambda: subprocess.check_output([sys.executable, "-c", MEASURED_COMMAND, "predict", *words], text=True)
            )
        yield {
            "work": f"`nnopt predict`, {rows:,} `ibeam` rows, CSV to CSV",
            "time": duration(seconds),
            "outcome": f"{int(output.split()[-1]) / 1e6:.2f} GB at most",
        }
    (folder / "cases.txt").unlink()


def small_problems(size, report):
    problems = [one_problem(name, size.seeds) for name in CONTINUOUS[: size.problems]]
    means = {key: statistics.geometric_mean(entry[key] for entry in problems) for key in list(problems[0])[2:]}
    problems.append({"problem": "geometric mean", "within 1e-6": ""} | means)
    report.table("design_problems", [entry | {key: duration(entry[key]) for key in means} for entry in problems])
    report.table("crossover", list(crossover(size.crossover)))


@experiment("benchmark")
def main(config, size, report):
    if "first_calls" in config.parts:
        report.table("first_calls", list(races.first_calls(size, config.grids)))
        if size.installation:
            report.table("installation", list(races.installation()))
    if "grids" in config.parts and config.grids:
        report.table("grids", list(races.published(config.grids)))
    if "races" in config.parts:
        report.table("races", races.races(size, config.grids))
    if "small" in config.parts:
        small_problems(size, report)
    if "predictors" in config.parts:
        rows = list(family("ibeam", sample(catalog.ibeam(), size.instances), size, report))
        rows += family("dc3_nonconvex", {"x": catalog.dc3_data()["X"][-size.dc3_rows :]}, size, report)
        rows += throughput(size)
        report.table("speed", rows)
        report.table("scale", list(scale(size, report.folder)))


if __name__ == "__main__":
    main()
