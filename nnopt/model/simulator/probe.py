"""A simulator's first calls."""

import math
import time

import numpy as np
import torch
from torch import Tensor

from nnopt.model.budget import Budget
from nnopt.model.interface import Facts, Purpose, Request
from nnopt.model.probing import Probe, Survey, calibrated, samples
from nnopt.model.simulator.model import SimulatorModel
from nnopt.model.simulator.replay import MOST_JITTER
from nnopt.model.simulator.simulation import Simulation
from nnopt.problem.batches import take
from nnopt.problem.limits import Limits

SAMPLES = 3
# A simulator that fails on FAILURES designs in a row, spread over the box and tried RETRIED at a time, is given up.
FAILURES, RETRIED = 32, 4
# One design is repeated to see that its values are, if the budget has this many left.
REPEAT_FROM, REPEAT_TOLERANCE = 4, 1e-9
DIGITS = 10  # that differences need


def probe_simulator(simulation: Simulation, survey: Survey) -> Probe:
    """Until a call succeeds, it goes on to other instances' first designs, then to other designs."""
    problem, device = simulation.problem, simulation.device
    budget = Budget(survey.allowance, len(survey.seeds), device, simulation.calls.replications)

    def request(x: Tensor, owner: Tensor, purpose: Purpose) -> Request:
        return Request(x, take(survey.parameters, owner), owner, survey.seeds, budget, purpose)

    tried = [survey.designs(problem.spaces(device)[0], SAMPLES, budget.remaining)]
    sample = simulation.sample(request(*tried[-1], "search"))
    while not simulation.shapes and not budget.late and (more := _other_designs(simulation, survey, budget, tried)):
        tried.append(more)
        sample = simulation.sample(request(*more, "search"))
    x, owner = (torch.cat(parts, -1) for parts in zip(*tried))
    if not simulation.shapes:
        model = _hopeless(simulation)
        return Probe(model, budget.evaluations, x, owner, x.new_full((model.facts.limits.size, len(owner)), math.nan))

    limits = Limits(problem, simulation.shapes, device)
    values = limits.stack(sample.inputs | sample.outputs)
    values = torch.nn.functional.pad(values, (len(owner) - values.shape[1], 0), value=math.nan)
    limits = calibrated(limits, values)
    model, varies = SimulatorModel(simulation, Facts(limits)), False
    if survey.searching and budget.remaining >= REPEAT_FROM and not budget.late:
        at = values.isfinite().sum(0).argmax()[None]
        again = model.evaluate(request(x[:, at], owner[at], "repeat")).values
        again = values[:, at] if again.isnan().any() else again
        if mismatch := limits.first_mismatch(values[:, at], again, MOST_JITTER):
            raise ValueError(
                f"the simulator gives very different values for the same design ({mismatch}). A random simulator "
                "must take a `seed` argument and draw all its random numbers from it, as in np.random.default_rng(seed)"
            )
        varies = limits.first_mismatch(values[:, at], again, REPEAT_TOLERANCE) is not None
    model.note_roughness(_is_rounded(limits, values[:, 1:]), varies)
    return Probe(model, budget.evaluations, x, owner, values, seconds=time.perf_counter() - budget.began)


def _is_rounded(limits: Limits, values: Tensor) -> bool:
    """Whether a judged output varies, and has only a few digits at random designs: as if printed, or in float32."""
    rows = {limits.objective_row, *limits.value_rows.tolist()}
    for row in (values[row].tolist() for name in limits.outputs for row in limits.rows[name] if row in rows):
        numbers = {number for number in row if math.isfinite(number)}
        short = (float(f"{number:.{DIGITS}g}") == number or float(np.float32(number)) == number for number in numbers)
        with np.errstate(over="ignore"):
            if len(numbers) > 1 and all(short):
                return True
    return False


def _other_designs(
    simulation: Simulation, survey: Survey, budget: Budget, tried: list[tuple[Tensor, Tensor]]
) -> tuple[Tensor, Tensor] | None:
    """The next designs and their instances, after all that were `tried` have failed."""
    failed, instances = sum(len(owner) for _, owner in tried), len(survey.seeds)
    untouched = (budget.evaluations == 0).nonzero()[:, 0]
    most = min(RETRIED, FAILURES - failed)
    if len(untouched) and most > 0:
        count = min(most, len(untouched))
        owner = untouched[torch.arange(1, count + 1, device=untouched.device) * len(untouched) // count - 1]
        return take(survey.first, owner), owner
    count = int(min(most, budget.remaining - 1 if instances > 1 else budget.remaining))
    if count <= 0 or not survey.searching:
        return None
    space = simulation.problem.spaces(simulation.device)[0]
    return samples(space, count, failed), (survey.spaced(count) + len(tried)) % instances


def _hopeless(simulation: Simulation) -> SimulatorModel:
    """A simulator that only raises ends the run with its error; one that only gives NaN or infinity, as undefined."""
    problem, shapes = simulation.problem, simulation.undefined_shapes
    if not shapes or (len(shapes) == 1 and problem.limits):
        raise simulation.give_up()
    return SimulatorModel(simulation, Facts(Limits(problem, shapes, simulation.device), hopeless=True))
