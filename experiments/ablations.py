"""What each optional part of a method buys, on problems that it was not tuned on."""

from contextlib import nullcontext
from dataclasses import replace
from unittest.mock import patch

import numpy as np

import nnopt
from experiments import unseen
from experiments.common import experiment
from experiments.references import gap, sample
from nnopt.prediction import online
from nnopt.prediction.multi_head import fitting, method
from nnopt.solvers.annealing import permutations
from nnopt.solvers.local import method as local
from nnopt.solvers.local import starts


def nothing(*arguments):
    yield from ()


def fresh_starts(search, fresh, *arguments):
    yield from ()
    return fresh


def hops(size):
    """Seeds that reach the best value of any column, and their mean evaluations."""
    variants = {
        "as it is": nullcontext(),
        "no walk": patch.object(starts, "WALK", 0),
        "no survey": patch.object(local, "look_past_ripples", nothing),
        "no hops": patch.object(local, "hop", fresh_starts),
    }
    for name, problem in list(unseen.rugged().items())[: size.problems]:
        results = {}
        for variant, switch in variants.items():
            with switch:
                results[variant] = nnopt.solve(problem, nnopt.Local(32, size.rounds), seed=range(size.seeds))
        best = min(float(result.objective.min()) for result in results.values())
        yield {"problem": name} | {
            variant: f"{(gap(result, best, 1) <= 1e-6).sum()} ({result.evaluations.double().mean():,.0f})"
            for variant, result in results.items()
        }


def guides(size):
    """The mean gap to the best value of either column."""
    variants = {"as it is": nullcontext(), "no guides": patch.object(permutations, "FEWEST_GUIDED", np.inf)}
    for name, problem in list(unseen.permutations().items())[: size.problems]:
        results = {}
        for variant, switch in variants.items():
            with switch:
                results[variant] = nnopt.solve(
                    problem, nnopt.Annealing(), budget=size.budget, seed=range(3), refine=False
                )
        best = min(float(result.objective.min()) for result in results.values())
        yield {"problem": name} | {variant: f"{gap(result, best).mean():.2%}" for variant, result in results.items()}


def predictors(size):
    def row(name, variant, predictor, cases, best, refine=False):
        result = predictor.predict(cases, refine=refine)
        gaps = gap(result, best)
        return {
            "family": name,
            "variant": variant,
            "refine": refine,
            "mean gap": f"{gaps.mean():.1e}",
            "over 1%": f"{np.mean(gaps > 0.01):.1%}",
            "evaluations": f"{result.evaluations.double().mean():.1f}",
            "derivatives": f"{result.derivatives.double().mean():.2f}",
        }

    def instances(problem):
        cases = sample(problem, size.rows)
        return cases, nnopt.solve(problem, nnopt.Local(32, 2), parameters=cases).objective

    quick = nnopt.MultiHead(steps=size.steps, labels=size.labels)
    for name, problem in {"column": unseen.column(), "allocation, 10": unseen.allocation(10)}.items():
        predictor, known = nnopt.train(problem, quick), instances(problem)
        plain = predictor.saved._replace(proposer=replace(predictor.saved.proposer, retreats=False))
        yield row(name, "as it is", predictor, *known)
        yield row(name, "no retreats", replace(predictor, saved=plain), *known)

    known = instances(unseen.wells(8))
    for variant, switch in {
        "as it is": nullcontext(),
        "no Fourier features": patch.object(method, "FREQUENCIES_IN_ALL", 0),
        "no labels near misses": patch.object(fitting, "TARGETED", 0),
    }.items():
        with switch:
            yield row("wells, 8", variant, nnopt.train(unseen.wells(8), quick), *known)

    name = "wells, 8, as a simulator"
    predictor = nnopt.train(unseen.wells(8, black_box=True), nnopt.MultiHead(steps=size.steps), budget=size.calls)
    yield row(name, "as it is", predictor, *known)
    with patch.object(online, "UNLIKELY", -1):
        yield row(name, "every head is evaluated", predictor, *known)
    yield row(name, "as it is", predictor, *known, refine=True)
    with patch.object(online.Query, "_second_opinion", nothing):
        yield row(name, "no second opinion", predictor, *known, refine=True)


@experiment("ablations")
def main(config, size, report):
    for table in (hops, guides, predictors):
        report.table(table.__name__, list(table(size)))


if __name__ == "__main__":
    main()
