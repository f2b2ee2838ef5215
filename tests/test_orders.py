"""Annealing on permutations: its moves, and what guides them."""

import pytest
import torch

from nnopt import Annealing, Integer, Permutation, Problem, Simulator, solve
from nnopt.engine.streams import Streams
from nnopt.solvers.annealing.chains import Chains
from nnopt.solvers.annealing.guides import LOTS, PARTNERS, Mix, Partners
from nnopt.solvers.annealing.moves import Moves
from nnopt.solvers.annealing.permutations import Permuting
from tests.helpers import Spy, grid_tour, opened

CPU = torch.device("cpu")


def streams(count=1):
    return Streams(torch.arange(count))


def as_lists(orders):
    return orders.flatten(1).T.long().tolist()


def are_permutations(rows):
    return bool((rows.sort().values == torch.arange(rows.shape[-1])).all())


def test_moves_are_swaps_reversals_and_shifts():
    size = 8
    base, spans = list(range(size)), [(i, j) for j in range(size + 1) for i in range(j - 1)]
    swaps = {tuple({i: j - 1, j - 1: i}.get(k, k) for k in base) for i, j in spans}
    reversals = {(*base[:i], *base[i:j][::-1], *base[j:]) for i, j in spans if j - i < size}
    shifts = {
        (*rest[:at], *base[i : i + length][::way], *rest[at:])
        for length in (1, 2, 3)
        for i in range(size + 1 - length)
        for rest in [base[:i] + base[i + length :]]
        for at in range(len(rest) + 1)
        for way in (1, -1)
    }

    def neighbors(rich):
        return set(
            map(tuple, as_lists(Permuting(size, rich, CPU)(torch.arange(size).view(-1, 1, 1), (30_000, 1), streams())))
        )

    assert neighbors(False) == swaps and neighbors(True) == (swaps | reversals | shifts) - {tuple(base)}


def test_targets_are_former_partners_and_not_the_present_ones():
    size, random = 50, streams()
    earlier, later = torch.arange(size).view(-1, 1, 1), (torch.arange(size) * 7 % size).view(-1, 1, 1)
    partners = Partners(size, 1, random)
    for order in (earlier, earlier, later):
        targets = partners.look(order, order.argsort(0), random).view(size, PARTNERS)
    offsets = (targets - torch.arange(size)[:, None]) % size
    assert (offsets == 1).any(1).all() and (offsets == size - 1).any(1).all()
    assert (offsets == 7).double().mean() < 0.03


def test_the_mix_follows_success_but_keeps_every_kind():
    kind = torch.arange(3).repeat_interleave(100).view(-1, 1, 1)
    downhill = (torch.arange(300) % 100 < torch.tensor([30, 10, 0])[kind.flatten()]).view(-1, 1, 1)
    shares = Mix(3, torch.zeros(1, 1)).lots(kind, downhill).flatten().bincount() / LOTS
    assert shares[:2].tolist() == pytest.approx([0.75, 0.25], abs=0.01) and shares[2] > 0


def test_a_cold_chain_never_rises_when_moves_interact():
    weights = torch.linspace(-1, 1, 64).double()
    problem = Problem(lambda order: (order.double() @ weights).sin(), variables={"order": Permutation(64)})
    random = streams()
    x = random.uniform(64, 50).argsort(0).double()
    with opened(problem, x[:, 0]) as search:
        chains = Chains(search, x, Moves(search.space, True, 0.5), random, eager=True)
        for _ in range(20):
            before = chains.key
            chains.advance(x.new_zeros(1), 64)
            assert (chains.key <= before + 1e-8).all()
            torch.testing.assert_close(chains.key[:, 0], problem.model(chains.x[..., 0].T))


def test_finds_the_shortest_tour_of_a_grid():
    assert float(solve(grid_tour(8), Annealing(), refine=False, seed=range(3)).objective.max()) == pytest.approx(64)


def test_finds_the_best_schedule_by_smiths_rule():
    times, weights = torch.rand(2, 40, generator=torch.Generator().manual_seed(0), dtype=torch.float64) + 0.1
    problem = Problem(lambda jobs: (times[jobs].cumsum(1) * weights[jobs]).sum(1), variables={"jobs": Permutation(40)})
    assert solve(problem).x["jobs"].tolist() == (times / weights).argsort().tolist()


def test_a_seed_gives_one_result_alone_or_in_a_batch():
    alone, batch = (solve(grid_tour(), Annealing(steps=150), refine=False, seed=seed) for seed in (3, [1, 3]))
    assert torch.equal(alone.x["tour"], batch.x["tour"][1])


@pytest.mark.parametrize("budget", [3, 700, 40_001])
def test_the_model_sees_only_orders_and_no_more_than_the_budget(budget):
    spy = Spy(grid_tour())
    result = solve(spy.problem, budget=budget)
    assert spy.rows == result.evaluations <= budget and are_permutations(spy.seen("tour"))


def test_two_orders_a_count_and_a_limit():
    places = torch.arange(16)

    def model(one, two, count):
        misplaced = (one - places).abs().sum(1) + (two - places.flip(0)).abs().sum(1)
        return {"cost": misplaced + (count - 2).abs(), "first": one[:, 0].double()}

    variables = {"one": Permutation(16), "two": Permutation(16), "count": Integer(0, 9)}
    result = solve(Problem(model, variables=variables, minimize="cost", limits={"first": (3, None)}))
    assert result.feasible and result.objective == 6


def test_a_simulator_can_be_annealed_over_a_long_order():
    misplaced = Simulator(lambda order: float(abs(order - list(range(15))[::-1]).sum()))
    assert solve(Problem(misplaced, variables={"order": Permutation(15)}), budget=3000).objective <= 4


def test_stall_does_not_end_a_run_while_it_is_hot():
    results = [solve(grid_tour(), Annealing(stall=5), budget=60_000, refine=False, seed=seed) for seed in range(3)]
    assert all(result.objective < 45 and result.evaluations < 59_000 for result in results)
