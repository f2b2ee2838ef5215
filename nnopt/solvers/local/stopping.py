"""When an instance has had enough starts.

After n descents have found w distinct optima, the basins that are still unseen are expected to fill the share

    w (w + 1) / (n (n − 1))

of the box (Boender and Rinnooy Kan, Bayesian stopping rules for multistart global optimization methods, 1987). Rounds
end once that is small. On a rugged landscape it never is, so they also end when they have long found nothing better.
"""

import torch
from torch import Tensor

from nnopt.engine.search import Search
from nnopt.problem.ranking import is_defined

UNSEEN = 0.01
# Where descents are slow, this many and FEW_VARIABLES / D more suffice if they all agree: with few variables a start is
# cheap, and one more is the best guard against a hidden basin.
AGREEING, FEW_VARIABLES = 3, 6
# Rounds go on until this many more starts in a row, and this many rounds, have found nothing better.
PATIENCE_STARTS, PATIENCE_ROUNDS = 3, 2
# The rarer the best optimum, the likelier that a better one is unseen: below these shares, patience doubles twice.
RARE, VERY_RARE = 0.4, 0.15


class Tally:
    """Of the instances that are still undecided: the keys of their optima (descents, n), and their idle rounds."""

    def __init__(self, search: Search) -> None:
        self._search, self._idle = search, torch.zeros_like(search.seeds)
        self._optima = search.parameters.new_empty(0, search.instances)

    def undecided(self, active: Tensor, before: Tensor, optima: Tensor) -> Tensor:
        """Records a round, from the best keys `before` it and its `optima` (starts, active). Gives who has another."""
        search, starts = self._search, len(optima)
        best, before, optima = (
            search.incumbent.key[active],
            before[active],
            torch.cat([self._optima, optima]).sort(0).values,
        )
        reached = is_defined(optima)
        descents, hits = reached.sum(0), search.alike(optima, best).sum(0)
        distinct = descents - (reached[1:] & search.alike(optima[1:], optima[:-1])).sum(0)
        enough = AGREEING + FEW_VARIABLES // search.size
        sure = (hits > 0) & (distinct * (distinct + 1) < UNSEEN * descents * (descents - 1))
        if search.model.route.path != "compiled":
            sure |= (hits == descents) & (hits >= enough)
        if sure.all():
            return active[:0]
        idle = torch.where(search.alike(before, best) | (before == best), self._idle + 1, 0)
        doublings = (hits < RARE * descents).long() + (hits < VERY_RARE * descents).long()
        going = ~sure & (idle < max(PATIENCE_ROUNDS, (PATIENCE_STARTS + enough) / starts) * 2**doublings)
        going[going.clone()] = search.budget.ask(active[going])
        self._optima, self._idle = optima[:, going], idle[going]
        return active[going]
