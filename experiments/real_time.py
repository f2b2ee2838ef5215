"""One query for each tick, beside IPOPT and Fatrop warm-started from the last; and the reactor in closed loop."""

import itertools
import time

import numpy as np
import torch
from matplotlib.figure import Figure

import nnopt
from experiments.common import duration, experiment, timed, times
from experiments.nonlinear_peers import Peer, reactor_stages
from experiments.races import grids, references
from experiments.references import as_table, gap, meets_limits, sample
from nnopt import catalog
from nnopt.catalog.stirred_tank import MOVE_COST

DRIFT = 0.02  # of each parameter's range, in one tick
NOISE, PHASE, TARGETS = 0.1, 30, (350.0, 335.0)
TOLERANCES = [1e-5, 1e-6, 1e-7, 1e-8, 1e-9]
PUSHES = ["warm_start_bound_push", "warm_start_slack_bound_push", "warm_start_mult_bound_push"]
WARM_SETTINGS = {
    "ipopt": [
        {"warm_start_init_point": "yes", "mu_strategy": strategy, "mu_init": mu} | dict.fromkeys(PUSHES, push)
        for strategy, mu, push in [("monotone", 1e-8, 1e-8), ("monotone", 1e-5, 1e-5), ("adaptive", 1e-5, 1e-6)]
    ],
    "fatrop": [{"mu_init": mu, "bound_push": push} for mu, push in [(1e-2, 1e-2), (1e-4, 1e-3), (1e-6, 1e-5)]],
}
TUNING_TICKS = 60
FATROP_SIZE = 100  # variables without stages, beyond which it is far behind IPOPT, and neither tuned nor compiled


def drifting(problem, count):
    """A table of solvable cases: a random walk from the middle of the ranges, reflected at their ends."""
    space = problem.spaces(torch.device("cpu"))[1]
    walk = 0.5 + DRIFT * np.random.default_rng(0).normal(size=(space.size, 2 * count)).cumsum(1)
    codes = space.from_unit(torch.from_numpy(1 - abs(walk % 2 - 1)))
    solvable = nnopt.solve(problem, nnopt.Local(), parameters=space.decode(codes)).feasible
    return codes.T[solvable][:count].numpy()


def closed_loop(control, ticks):
    """`control` maps a row (c, T, target, previous u) to the next u. Gives the rows, and the loop's cost."""
    noise, (c, temperature, u) = np.random.default_rng(0).normal(0, NOISE, ticks), (0.877, 324.5, 300.0)
    table, cost = [], 0.0
    for tick in range(ticks):
        table.append([c, temperature, target := TARGETS[tick // PHASE % 2], before := u])
        u = control(table[-1])
        c, temperature = map(float, catalog.reactor_step(*torch.tensor([c, temperature, u], dtype=torch.float64)))
        temperature += noise[tick]
        cost += (temperature - target) ** 2 + MOVE_COST * (u - before) ** 2
    return np.array(table), cost


def as_queries(problem, table):
    slices = problem.spaces(torch.device("cpu"))[1].slices
    return [
        {
            name: row[slices[name]] if kind.shape else float(row[slices[name]][0])
            for name, kind in problem.parameters.items()
        }
        for row in table
    ]


def optima_of(problem, table):
    """IPOPT often fails on the reactor as a loop, so both forms are held to the sparse one's optima."""
    return references(catalog.reactor() if "u" in problem.variables else problem, table)


def follow(predictor, queries, **settings):
    """Each answer, and its seconds up to having read the design and the verdict."""
    results, seconds = [], []
    for query in queries:
        began = time.perf_counter()
        result = predictor.predict(query, **settings)
        _ = result.x, result.feasible
        seconds.append(time.perf_counter() - began)
        results.append(result)
    return results, np.array(seconds)


def shifts(problem, staged):
    """Ways to carry a plan over to the next tick: as it is, or for the reactor, one step on."""
    if "u" not in problem.variables:
        return [None]

    def later(count, stride):
        return np.append(np.arange(stride, count), np.arange(count - stride, count))

    if staged:
        return [None, (later(83, 4), np.arange(63))]
    blocks = len(problem.variables), len(problem.limits)
    return [None, tuple(np.concatenate([20 * block + later(20, 1) for block in range(count)]) for count in blocks)]


def warm_peer(problem, method, table, optima, size):
    """The fastest of its settings and shifts, each at the loosest tolerance that gives 1e-6 on the first ticks."""
    stages = reactor_stages() if method == "fatrop" and "u" in problem.variables else None
    trials, first = [], slice(TUNING_TICKS)
    for settings, shift in itertools.product(WARM_SETTINGS[method], shifts(problem, stages)):
        for tolerance in TOLERANCES:
            peer = Peer(problem, method, tolerance, size, stages, **settings)
            if method == "fatrop" and not stages and problem.spaces(torch.device("cpu"))[0].size > FATROP_SIZE:
                return Peer(problem, method, TOLERANCES[2], size, stages, **settings), None
            found, seconds = peer.track(table[first], shift)
            within = np.isclose(found, optima[first], 1e-6, 0)
            trials.append((-within.mean(), np.median(seconds), peer, shift))
            if (within | np.isnan(found)).all():
                break
    _, _, peer, shift = min(trials, key=lambda trial: trial[:2])
    if method == "fatrop":
        peer.compile()
    return peer, shift


def race(name, predictor, table, size):
    problem, queries = predictor.problem, as_queries(predictor.problem, table)
    optima, typical = optima_of(problem, table)
    fast = predictor.compile()
    # A tick's least time over several passes is its own, and not that of whatever interrupted the process.
    passes = [follow(fast, queries) for _ in range(size.passes)]
    results, least = passes[-1][0], np.min([seconds for _, seconds in passes], 0)
    ours, designs = (
        np.median(passes[-1][1]),
        {key: torch.stack([r.x[key] for r in results]) for key in problem.variables},
    )
    checked = nnopt.evaluate(problem, designs, parameters={key: [q[key] for q in queries] for key in queries[0]})
    good = meets_limits(checked) & checked.feasible.numpy() & np.isclose(checked.objective, optima, 1e-6, 0)
    row = {
        "query": name,
        "compiled": duration(ours),
        "feasible, within 1e-6": f"{good.mean():.1%}",
        "slowest tick / median": f"{least.max() / np.median(least):.1f} ({passes[-1][1].max() / ours:.1f})",
        "plain `predict`": duration(np.median(follow(predictor, queries[: size.plain])[1])),
    }
    for method, title in (("ipopt", "IPOPT"), ("fatrop", "Fatrop")):
        peer, shift = warm_peer(problem, method, table, optima, typical)
        found, seconds = peer.track(table[:2], shift)
        if (count := int(max(2, size.peer_seconds / seconds[-1]))) > 2:
            found, seconds = peer.track(table[:count], shift)
        accuracy = np.isclose(found, optima[:count], 1e-6, 0).mean()
        theirs = np.median(seconds[1:])
        row |= {title: f"{duration(theirs)}, {accuracy:.0%}", f"against {title}": times(theirs / ours)}
    return row


def batch(name, predictor, count):
    """Of cases from the whole range. A row with no feasible design costs `predict` what it costs the default solver."""
    problem, cases = predictor.problem, sample(predictor.problem, count)
    optima = optima_of(problem, as_table(cases))[0]
    solvable = {key: value[np.isfinite(optima)] for key, value in cases.items()}

    def seconds(work, *arguments, **settings):
        return timed(lambda: work(*arguments, **settings), 3)[1] / len(next(iter(settings["parameters"].values())))

    cold, refined = (
        seconds(nnopt.solve, problem, nnopt.Local(), parameters=solvable),
        seconds(predictor.predict, parameters=solvable),
    )
    gaps = gap(predictor.predict(solvable, refine=False), optima[np.isfinite(optima)])
    return {
        "batch": f"{count:,} {name}",
        "solvable": f"{np.isfinite(optima).mean():.1%}",
        "unrefined: feasible, mean gap": f"{np.isfinite(gaps).mean():.2%}, {gaps[np.isfinite(gaps)].mean():.0e}",
        "refined": duration(refined),
        "against cold `Local()`": times(cold / refined),
        "refined, all rows": duration(seconds(predictor.predict, parameters=cases)),
    }


def steering(predictor, ticks):
    """The closed loop under each controller: its rows and its cost, by name."""
    problem, fast = predictor.problem, predictor.compile()
    peer, plan = Peer(catalog.reactor(), "ipopt", 1e-10), [None]

    def by_ipopt(row):
        plan[0] = peer.solver(x0=peer.start if plan[0] is None else plan[0], p=row, **peer.bounds)["x"]
        return float(plan[0][0])

    def by_predictor(own, **settings):
        previous = [None]

        def control(row):
            previous[0] = own.predict(dict(zip(problem.parameters, row)), start=previous[0], **settings)
            feasible.append(bool(previous[0].feasible))
            return float(previous[0].x["u"][0])

        return control

    for name, control in {
        "IPOPT": by_ipopt,
        "`compile()`, with `start=`": by_predictor(fast),
        "plain `predict`, with `start=` and `seconds=0.001`": by_predictor(predictor, seconds=1e-3),
        "the raw network": lambda row: float(predictor.propose(dict(zip(problem.parameters, row)))["u"][0, 0]),
    }.items():
        feasible = []
        yield name, *closed_loop(control, ticks), f"{np.mean(feasible):.1%}" if feasible else ""


def picture(loops):
    figure = Figure(figsize=(8, 5), layout="constrained")
    top, bottom = figure.subplots(2, sharex=True)
    (_, theirs, *_), (_, ours, *_) = ((name, table[: 2 * PHASE + 1]) for name, table, *_ in loops[:2])
    top.step(range(len(ours)), ours[:, 2], ":", color="gray", where="post", label="target")
    for table, style, label in ((theirs, "-", "IPOPT"), (ours, ".", "nnopt, compiled")):
        top.plot(table[:, 1], style, label=label)
        bottom.plot(table[1:, 3], style, drawstyle="steps-post")
    top.set_ylabel("tank, K")
    bottom.set(xlabel="tick", ylabel="coolant, K")
    top.legend()
    return figure


def gradients(name, problem, table, size):
    """Of a random sum of the design's elements, along a random direction, beside solving again to each side."""
    space, random = problem.spaces(torch.device("cpu"))[1], torch.Generator().manual_seed(0)
    codes = torch.tensor(table[:: max(1, len(table) // size.differentiated)].T)
    step = 1e-5 * space.span * torch.randn(codes.shape, generator=random, dtype=torch.float64)

    def solved(codes, start=None):
        result = nnopt.solve(problem, nnopt.Local(), parameters=space.decode(codes), start=start)
        x = torch.cat([value.reshape(len(result), -1) for value in result.x.values()], 1)
        return x @ torch.linspace(1, 2, x.shape[1], dtype=torch.float64), result

    def backward(codes):
        sums, result = solved(codes := codes.clone().requires_grad_())
        return result, *timed(lambda: torch.autograd.grad(sums.sum(), codes)[0])

    backward(codes)
    result, gradient, seconds = backward(codes)

    def error(size):
        ahead, behind = (solved(codes + sign * size * step, result)[0] for sign in (1, -1))
        return ((ahead - behind) / (2 * size) - (gradient * step).sum(0)).abs() / (gradient * step).abs().sum(0)

    # A short step meets the solver's last digits, and a long one a change in what binds.
    errors = torch.stack([error(size) for size in (1, 10, 100)]).amin(0)
    single, _, single_seconds = min((backward(codes[:, :1]) for _ in range(5)), key=lambda trial: trial[2])
    return {
        "problem": name,
        "cases": len(result),
        "within 1e-4": int((errors <= 1e-4).sum()),
        "median error": f"{errors.nanmedian():.0e}",
        "backward / solve": f"{seconds / result.seconds:.2f}",
        "for one case": f"{single_seconds / single.seconds:.2f}",
    }


@experiment("real_time")
def main(config, size, report):
    problems = {"`ibeam`": catalog.ibeam(), "`reactor`, sparse": catalog.reactor()}
    problems |= {"`reactor`, as a loop": catalog.reactor("loop")} if size.both_forms else {}
    files = {buses: path for buses, path in grids(config.grids).items() if buses in (57, 118)}
    problems |= {f"power flow, {buses} buses": catalog.power_flow(path) for buses, path in files.items()}
    queries, costs, batches, slopes = [], [], [], []
    for number, (name, problem) in enumerate(problems.items()):
        if (path := report.folder / f"predictor{number}.safetensors").exists() and config.reuse:
            predictor = nnopt.Predictor.load(path, problem)
        else:
            (predictor := nnopt.train(problem, nnopt.MultiHead(**size.training))).save(path)
        if "u" in problem.variables:
            loops = list(steering(predictor, size.ticks))
            table, best = loops[1][1], loops[0][2]
            for control, _, cost, feasible in loops[1:]:
                costs.append({"form": name, "control": control, "cost beside IPOPT's": f"{cost / best - 1:+.1e}"})
                costs[-1]["feasible"] = feasible
            report.figure("closed_loop", picture(loops))
        else:
            table = drifting(problem, size.ticks)
        queries.append(race(name, predictor, table, size) | {"training": duration(predictor.report.training_seconds)})
        batches.append(batch(name, predictor, size.batch * (10 if "ibeam" in name else 1)))
        slopes.append(gradients(name, problem, table, size))
    for title, rows in {"queries": queries, "closed_loop": costs, "batches": batches, "gradients": slopes}.items():
        report.table(title, rows)


if __name__ == "__main__":
    main()
