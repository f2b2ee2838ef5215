"""When an instance has had enough starts.

After n descents have found w distinct optima, the basins that are still unseen are expected to fill the share

    w (w + 1) / (n (n − 1))

of the box (Boender and Rinnooy Kan, Bayesian stopping rules for multistart global optimization methods, 1987). Rounds
end once that is small. On a rugged landscape it never is, so they also end when they have long found nothing better.
The same holds of least violations, if every descent has ended in one.
"""

import torch
from torch import Tensor

from nnopt.engine.search import Search
from nnopt.problem.ranking import alike_broken, is_feasible

UNSEEN = 0.01
# Where descents are slow, this many and FEW_VARIABLES / D more suffice if they all agree: with few variables a start is
# cheap, and one more is the best guard against a hidden basin.
AGREEING, FEW_VARIABLES = 3, 6
# Rounds go on until this many more starts in a row, and this many rounds, have found nothing better.
PATIENCE_STARTS, PATIENCE_ROUNDS = 3, 2
# The rarer the best optimum, the likelier that a better one is unseen: below these shares, patience doubles twice.
RARE, VERY_RARE = 0.4, 0.15
RUGGED = 0.5  # a landscape is, if there are more distinct optima than this for each descent
# Least violations within the first share are one hollow's, and a round that gains less than the second on it is idle.
SAME_VIOLATION, LEAST_FALL = 0.25, 0.01


class Tally:
    """Of the instances that are still undecided: the keys of their optima (descents, n), their idle rounds, and
    whether they are `rugged`.
    """

    def __init__(self, search: Search) -> None:
        self._search, self._idle = search, torch.zeros_like(search.seeds)
        self._optima = search.parameters.new_empty(0, search.instances)
        self.rugged = torch.zeros_like(search.seeds, dtype=torch.bool)

    def undecided(self, active: Tensor, before: Tensor, optima: Tensor) -> Tensor:
        """Records a round, from the best keys `before` it and its `optima` (starts, active). Gives who has another."""
        search, starts = self._search, len(optima)
        best, before, optima = (
            search.incumbent.key[active],
            before[active],
            torch.cat([self._optima, optima]).sort(0).values,
        )
        reached = is_feasible(optima)
        descents, hits = reached.sum(0), (reached & search.alike(optima, best)).sum(0)
        distinct = descents - (reached[1:] & search.alike(optima[1:], optima[:-1])).sum(0)
        enough = AGREEING + FEW_VARIABLES // search.size
        sure = (hits > 0) & (distinct * (distinct + 1) < UNSEEN * descents * (descents - 1))
        if search.model.route.path != "compiled":
            sure |= (hits == descents) & (hits >= enough)
        if UNSEEN * len(optima) * (len(optima) - 1) > 2:
            sure |= alike_broken(optima, best, SAME_VIOLATION).all(0)
        if sure.all():
            return active[:0]
        idle = torch.where(
            search.alike(before, best) | (before == best) | alike_broken(before, best, LEAST_FALL), self._idle + 1, 0
        )
        doublings = (hits < RARE * descents).long() + (hits < VERY_RARE * descents).long()
        going = ~sure & (idle < max(PATIENCE_ROUNDS, (PATIENCE_STARTS + enough) / starts) * 2**doublings)
        going[going.clone()] = search.budget.ask(active[going])
        self._optima, self._idle = optima[:, going], idle[going]
        self.rugged = (distinct > RUGGED * len(optima))[going]
        return active[going]
