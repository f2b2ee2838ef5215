"""Linear analysis of pin-jointed trusses: batched, differentiable, in two or three dimensions."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nnopt.problem.checks import Array, as_numbers, check_positive, unknown

MAX_FREEDOMS = 3_000
# Up to this many operations in its Jacobian, the solve is written to compile; beyond, to make autograd fast.
COMPILED_WORK = 100_000
AXES = "xyz"


class Response(NamedTuple):
    weight: Tensor  # (N,)
    stress: Tensor  # (N, cases, members), tension positive
    displacement: Tensor  # (N, cases, nodes, axes)


class Analysis:
    """A truss of one material, in any consistent units.

    Args:
        nodes: coordinates by name; or a list, whose nodes are numbered from 0.
        members: pairs of nodes.
        supports: nodes that are pinned; or, by node, the axes that are held, such as "y" for a roller.
        load_cases: for each case, a force vector by node. A component may be a parameter: "wind", "-snow", "0.5*wind".
        modulus, density: Young's modulus, and weight per volume.
        groups: lists of members, by position, that share one area. By default each has its own.
        self_weight: the direction of gravity, such as (0, -1); a longer one is a load factor. Half of each member's
            weight then acts at each of its ends, in every load case.
    """

    def __init__(
        self,
        nodes: Mapping[Any, Sequence[float]] | Sequence[Sequence[float]],
        members: Sequence[Sequence[Hashable]],
        supports: Mapping[Any, str] | Sequence[Hashable],
        load_cases: Sequence[Mapping[Any, Sequence[float | str]]],
        modulus: float,
        density: float,
        groups: Sequence[Sequence[int]] | None = None,
        self_weight: Sequence[float] | None = None,
    ) -> None:
        check_positive(modulus, "modulus")
        check_positive(density, "density")
        named = dict(nodes) if isinstance(nodes, Mapping) else dict(enumerate(nodes))
        self._positions = {name: position for position, name in enumerate(_once(named, "nodes"))}
        self.coordinates = as_numbers(list(named.values()), "the nodes' coordinates")
        if self.coordinates.shape[1:] not in ((2,), (3,)) or not np.isfinite(self.coordinates).all():
            raise ValueError("every node must have two finite coordinates, or every node three")
        if not len(members) or any(
            not isinstance(member, list | tuple | np.ndarray) or len(member) != 2 for member in members
        ):
            raise ValueError(f"members must be pairs of nodes, got {members!r:.80}")
        self.members = np.array([[self.node(end, "member") for end in member] for member in members])
        self.held = self._held(supports)
        if (~self.held).sum() > MAX_FREEDOMS:
            raise ValueError(f"a truss may have {MAX_FREEDOMS:,} degrees of freedom, got {(~self.held).sum():,}")
        self._ends, axes = _on_cpu(self.members.T), self.coordinates.shape[1]
        self._geometry = self.geometry(_on_cpu(self.coordinates)[None])
        self.lengths = self._geometry[0][0]
        for member in np.flatnonzero(self.lengths.numpy() == 0)[:1]:
            raise ValueError(f"member {members[member]} has no length: its two nodes coincide")
        # Each freedom's place in the stiffness matrix; those that are held share one more.
        numbers = np.where(self.held, (~self.held).sum(), np.cumsum(~self.held).reshape(-1, axes) - 1)
        self._numbers, self._freedoms = (
            _on_cpu(numbers),
            _on_cpu(numbers[self.members].reshape(-1, 2 * axes)),
        )
        self.free = _on_cpu(np.flatnonzero(~self.held))
        self.modulus, self.density = float(modulus), float(density)
        self._gravity = None if self_weight is None else self.direction(self_weight, "self_weight")
        self.group_of = _on_cpu(_group_of(groups, len(members)))
        self.group_count = int(self.group_of.max()) + 1
        self.named_loads = {name: _on_cpu(loads) for name, loads in self._loads(load_cases).items()}
        self.loads = self.named_loads.pop("")
        self._check_rigid()

    @property
    def names(self) -> list[str]:
        return list(self._positions)

    def node(self, name: Hashable, what: str) -> int:
        if str(name) not in self._positions:
            raise unknown(f"node in a {what}:", str(name), list(self._positions)[:40])
        return self._positions[str(name)]

    def _held(self, supports: Any) -> Array:
        held, axes = np.zeros(self.coordinates.shape, bool), AXES[: self.coordinates.shape[1]]
        _once(supports if isinstance(supports, Mapping) else (), "supports")
        for node, letters in (supports if isinstance(supports, Mapping) else dict.fromkeys(supports, axes)).items():
            if not isinstance(letters, str) or not set(letters) <= set(axes):
                raise ValueError(f"the support at node {node} must name axes among {axes!r}, got {letters!r}")
            held[self.node(node, "support")] = [axis in letters for axis in axes]
        return held

    def _loads(self, cases: Any) -> dict[str, Array]:
        """For each parameter, its loads per unit; under "", those that are constant."""
        if not len(cases) or not all(isinstance(case, Mapping) for case in cases):
            raise ValueError(f"load_cases must be a list of dicts of forces by node, got {cases!r:.80}")
        shape, axes = (len(cases), *self.coordinates.shape), self.coordinates.shape[1]
        loads = defaultdict(lambda: np.zeros(shape), {"": np.zeros(shape)})
        for case, forces in enumerate(cases):
            for node, force in zip(_once(forces, "a load case"), forces.values()):
                what = f"the load at node {node}"
                terms = [_term(part, what) for part in force] if np.ndim(force) == 1 else []
                if len(terms) != axes or not all(math.isfinite(factor) for _, factor in terms):
                    raise ValueError(f"{what} must have {axes} finite components, got {force}")
                for axis, (name, factor) in enumerate(terms):
                    loads[name][case, self.node(node, "load case"), axis] = factor
        return loads

    def direction(self, vector: Any, what: str) -> Tensor:
        array = as_numbers(vector, what)
        if array.shape != self.coordinates.shape[1:] or not np.isfinite(array).all() or not array.any():
            example = "[0, -1]" if self.coordinates.shape[1] == 2 else "[0, 0, -1]"
            raise ValueError(f"{what} must be a direction such as {example}, got {vector!r:.80}")
        return _on_cpu(array)

    def _check_rigid(self) -> None:
        if not len(self.free):
            raise ValueError("every node of the truss is held, so no member carries a load")
        stiffnesses, modes = torch.linalg.eigh(self._stiffness(self.lengths[None] ** 2, self._geometry[1])[0])
        if stiffnesses[0] < 1e-13 * stiffnesses[-1].clamp(min=1):
            node, axis = divmod(int(self.free[modes[:, 0].abs().argmax()]), self.coordinates.shape[1])
            raise ValueError(
                f"the truss is a mechanism: node {list(self._positions)[node]} can move in {AXES[axis]} without "
                "stretching any member. Add a member or a support"
            )

    def _stiffness(self, rigidity: Tensor, strain: Tensor) -> Tensor:
        size, freedoms = len(self.free) + 1, self._freedoms.to(rigidity.device)
        blocks = rigidity[:, :, None, None] * (strain[..., :, None] * strain[..., None, :])
        cells = (freedoms[:, :, None] * size + freedoms[:, None]).flatten()
        matrix = _added(rigidity.new_zeros(()).expand(len(rigidity), size * size), cells, blocks.flatten(1))
        return matrix.view(-1, size, size)[:, :-1, :-1]

    def geometry(self, coordinates: Tensor) -> tuple[Tensor, Tensor]:
        """For nodes (N, nodes, axes): each member's length, and its strain by the displacements of its two ends."""
        first, second = (_picked(coordinates.mT, ends.to(coordinates.device)).mT for ends in self._ends)
        squares = (spans := second - first).square().sum(-1, keepdim=True)
        return squares[..., 0].sqrt(), torch.cat([-(along := spans / squares), along], -1)

    def analyze(self, areas: Tensor, loads: Tensor | None = None, coordinates: Tensor | None = None) -> Response:
        """For areas (N, groups), under the load cases or under `loads` (N, cases, nodes, axes), and any self-weight.

        `coordinates` (N, nodes, axes) move the nodes. The first and second derivatives are exact. A design that cannot
        stand gives NaN.
        """
        if loads is None and self.named_loads:
            raise ValueError(f"the loads depend on {', '.join(self.named_loads)}: pass loads=truss.loads_at(...)")
        areas, device = areas.double(), areas.device
        lengths, strain = (
            (part.to(device) for part in self._geometry) if coordinates is None else self.geometry(coordinates.double())
        )
        freedoms, volumes = self._freedoms.to(device), _picked(areas, self.group_of.to(device)) * lengths
        forces = (self.loads.to(device).expand(len(areas), -1, -1, -1) if loads is None else loads).double()
        if self._gravity is not None:
            halves = (self.density / 2 * volumes).repeat(1, 2)
            lumped = _added(
                halves.new_zeros(len(areas), len(self.coordinates)), self._ends.flatten().to(device), halves
            )
            forces = forces + lumped[:, None, :, None] * self._gravity.to(device)
        forces, rigidity = forces.flatten(2).index_select(2, self.free.to(device)), self.modulus * volumes

        def padded(moves: Tensor) -> Tensor:
            return torch.nn.functional.pad(moves, (0, 1))

        def strains(moves: Tensor) -> Tensor:
            ends = torch.unflatten(_picked(padded(moves), freedoms.flatten()), 2, freedoms.shape)
            return (ends * strain[:, None]).sum(-1)

        size = len(self.free)
        variables = self.group_count + (0 if coordinates is None else size)
        if areas.is_cpu and (size**3 / 3 + 2 * forces.shape[1] * size**2) * variables <= COMPILED_WORK:
            moves = torch.cholesky_solve(forces.mT, _factor(self._stiffness(rigidity, strain))).mT
        else:
            factor = _factor(self._stiffness(rigidity.detach(), strain.detach()))
            moves = _solve(factor, forces.detach())
            # Each step of iterative refinement makes one more derivative exact, and none forms dK.
            for _ in range(2 if rigidity.requires_grad or forces.requires_grad else 0):
                pulls = (strains(moves) * rigidity[:, None])[..., None] * strain[:, None]
                unbalanced = _added(padded(forces), freedoms.flatten(), -pulls.flatten(2))
                moves = moves + _solve(factor, unbalanced[..., :-1])
        displacement = padded(moves).index_select(2, self._numbers.to(device).flatten())
        return Response(
            self.density * volumes.sum(1), self.modulus * strains(moves), displacement.unflatten(2, self._numbers.shape)
        )

    def loads_at(self, **parameters: Tensor) -> Tensor:
        """(N, cases, nodes, axes), for the value (N,) of each name in the load cases."""
        terms = (
            parameters[name].view(-1, 1, 1, 1) * unit.to(parameters[name]) for name, unit in self.named_loads.items()
        )
        return sum(terms, self.loads.to(next(iter(parameters.values()))))


def _factor(stiffness: Tensor) -> Tensor:
    factor, failed = torch.linalg.cholesky_ex(stiffness)
    fill = Tensor.masked_fill if factor.requires_grad else Tensor.masked_fill_  # a large one is dear to copy
    return fill(factor, failed[:, None, None] != 0, torch.nan)


def _added(totals: Tensor, at: Tensor, values: Tensor) -> Tensor:
    """Along the last axis. On a GPU, `index_add` sums in any order, so that a seed would not give one answer."""
    if totals.is_cpu:
        return totals.index_add(-1, at, values)
    return totals.movedim(-1, 0).index_put((at,), values.movedim(-1, 0), accumulate=True).movedim(0, -1)


def _picked(values: Tensor, at: Tensor) -> Tensor:
    """Along the last axis, with a derivative that is summed as `_added` does."""
    return values.index_select(-1, at) if values.is_cpu else values[..., at]


def _term(component: Any, what: str) -> tuple[str, float]:
    """A parameter's name and its factor; or "" and a number."""
    if not isinstance(component, str):
        return "", float(as_numbers(component, what))
    if not (match := re.fullmatch(r"([+-]?)(?:(\d*\.?\d+(?:e[+-]?\d+)?)\*)?([^\W\d]\w*)", "".join(component.split()))):
        raise ValueError(f"{what} must hold numbers, or parameters such as wind, -snow or 0.5*wind; got {component!r}")
    return match[3], float(match[1] + (match[2] or "1"))


def _once(nodes: Iterable[Hashable], where: str) -> list[str]:
    """Nodes go by their text, so 1 and "1" are the same."""
    names = [str(node) for node in nodes]
    for name, count in Counter(names).most_common(1):
        if count > 1:
            raise ValueError(f"node {name} is named twice in {where}")
    return names


def _on_cpu(values: Any) -> Tensor:
    """Whatever PyTorch's default device is. `analyze` moves constants to where the areas are."""
    return torch.tensor(values, device="cpu")


def _group_of(groups: Sequence[Sequence[int]] | None, members: int) -> list[int]:
    if groups is None:
        return list(range(members))
    listed = [member for group in groups for member in group]
    if wrong := [m for m in {*range(members), *listed} if listed.count(m) != 1 or m not in range(members)]:
        raise ValueError(f"groups must hold each of the members 0 to {members - 1} once; member {wrong[0]} breaks that")
    if not all(len(group) for group in groups):
        raise ValueError("a group of members is empty")
    owners = {member: position for position, group in enumerate(groups) for member in group}
    return [owners[member] for member in range(members)]


class _Solve(torch.autograd.Function):
    """Solves with a constant Cholesky factor (N, F, F) for rows (N, R, F).

    PyTorch's own solve would copy the factor for every direction in a batch of derivatives.
    """

    @staticmethod
    def forward(factor: Tensor, rows: Tensor) -> Tensor:
        half = torch.linalg.solve_triangular(factor, rows.mT, upper=False)
        return torch.linalg.solve_triangular(factor.mT, half, upper=True).mT  # type: ignore[no-any-return]

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.factor = inputs[0]

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return None, _solve(ctx.factor, gradients[0])

    @staticmethod
    def vmap(info: Any, in_dims: Any, *inputs: Tensor) -> Any:
        rows = inputs[1].movedim(in_dims[1], 1)
        return _solve(inputs[0], rows.flatten(1, 2)).reshape(rows.shape), 1


_solve: Callable[[Tensor, Tensor], Tensor] = _Solve.apply
