"""The traveling salesman and the knapsack."""

import os

import numpy as np
import torch
from torch import Tensor

from nnopt.catalog.instance_files import read_knapsack, read_tsplib
from nnopt.problem.checks import Array
from nnopt.problem.definition import Problem
from nnopt.problem.variables import Integer, Permutation


class Tour:
    """The length of a closed tour. `coordinates` (n, 2) are kept for plots, if there are any."""

    def __init__(self, distances: Array, coordinates: Array | None = None) -> None:
        self.distances, self.coordinates = torch.tensor(distances, dtype=torch.float64, device="cpu"), coordinates
        self._flat = self.distances.flatten()  # a view made in each call would count as part of its cost

    def __call__(self, tour: Tensor) -> Tensor:
        legs = torch.add(tour.roll(-1, 1), tour, alpha=len(self.distances))
        return self._flat.index_select(0, legs.view(-1)).view_as(legs).sum(-1)


def tsp(path: str | os.PathLike[str] | None = None) -> Problem:
    """The shortest tour of the cities in a TSPLIB file; without one, of a textbook's six."""
    if path is None:
        upper = np.zeros((6, 6))
        upper[np.triu_indices(6, 1)] = [12, 4, 7, 9, 10, 11, 20, 13, 8, 6, 17, 13, 6, 9, 15]
        model = Tour(upper + upper.T)
    else:
        model = Tour(*read_tsplib(path))
    return Problem(model, variables={"tour": Permutation(len(model.distances))}, minimize="length")


def knapsack(path: str | os.PathLike[str] | None = None) -> Problem:
    """The most valuable load from a file in Pisinger's layout; without one, from a textbook's three items."""
    items, capacity = (np.array([[100.0, 71], [1, 69], [2, 1]]), 70.0) if path is None else read_knapsack(path)
    table = torch.from_numpy(items)

    def model(take: Tensor) -> dict[str, Tensor]:
        value, weight = (take @ table).unbind(-1)
        return {"value": value, "weight": weight}

    variables = {"take": Integer(0, 1, size=len(items))}
    return Problem(model, variables=variables, maximize="value", limits={"weight": (None, capacity)})
