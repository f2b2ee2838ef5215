"""Linear analysis of pin-jointed trusses: batched, differentiable, in two or three dimensions."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nnopt.problem.checks import Array, as_numbers, check_positive, unknown
from nnopt.problem.definition import Problem
from nnopt.problem.variables import Choice, Real

MAX_FREEDOMS = 3_000
AXES = "xyz"


class Response(NamedTuple):
    weight: Tensor  # (N,)
    stress: Tensor  # (N, cases, members), tension positive
    displacement: Tensor  # (N, cases, nodes, axes)


class Truss:
    """A truss of one material, in any consistent units.

    Args:
        nodes: coordinates by name; or a list, whose nodes are numbered from 0.
        members: pairs of nodes.
        supports: nodes that are pinned; or, by node, the axes that are held, such as "y" for a roller.
        load_cases: for each case, a force vector by node.
        modulus, density: Young's modulus, and weight per volume.
        groups: lists of members, by position, that share one area. By default each has its own.
    """

    def __init__(
        self,
        nodes: Mapping[Any, Sequence[float]] | Sequence[Sequence[float]],
        members: Sequence[Sequence[Hashable]],
        supports: Mapping[Any, str] | Sequence[Hashable],
        load_cases: Sequence[Mapping[Any, Sequence[float]]],
        modulus: float,
        density: float,
        groups: Sequence[Sequence[int]] | None = None,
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
        self.members = np.array([[self._node(end, "member") for end in member] for member in members])
        self.held = self._held(supports)
        if (~self.held).sum() > MAX_FREEDOMS:
            raise ValueError(f"a truss may have {MAX_FREEDOMS:,} degrees of freedom, got {(~self.held).sum():,}")
        spans = self.coordinates[self.members[:, 1]] - self.coordinates[self.members[:, 0]]
        lengths = np.linalg.norm(spans, axis=1)
        for member in np.flatnonzero(lengths == 0)[:1]:
            raise ValueError(f"member {members[member]} has no length: its two nodes coincide")
        # Strain from the displacements of a member's two ends, whose freedoms are in `_freedoms`.
        axes = self.coordinates.shape[1]
        self._strain = _on_cpu(np.hstack([-spans, spans]) / lengths[:, None] ** 2)
        numbers = np.where(self.held, (~self.held).sum(), np.cumsum(~self.held).reshape(-1, axes) - 1)
        self._numbers, self._freedoms = (
            _on_cpu(numbers),
            _on_cpu(numbers[self.members].reshape(-1, 2 * axes)),
        )
        self._free = _on_cpu(np.flatnonzero(~self.held))
        self.modulus, self.density, self.lengths = float(modulus), float(density), _on_cpu(lengths)
        self.group_of = _on_cpu(_group_of(groups, len(members)))
        self.group_count = int(self.group_of.max()) + 1
        self.loads = _on_cpu(self._loads(load_cases))
        self._check_rigid()

    def _node(self, name: Hashable, what: str) -> int:
        if str(name) not in self._positions:
            raise unknown(f"node in a {what}:", str(name), list(self._positions)[:40])
        return self._positions[str(name)]

    def _held(self, supports: Any) -> Array:
        held, axes = np.zeros(self.coordinates.shape, bool), AXES[: self.coordinates.shape[1]]
        _once(supports if isinstance(supports, Mapping) else (), "supports")
        for node, letters in (supports if isinstance(supports, Mapping) else dict.fromkeys(supports, axes)).items():
            if not isinstance(letters, str) or not set(letters) <= set(axes):
                raise ValueError(f"the support at node {node} must name axes among {axes!r}, got {letters!r}")
            held[self._node(node, "support")] = [axis in letters for axis in axes]
        return held

    def _loads(self, cases: Any) -> Array:
        if not len(cases) or not all(isinstance(case, Mapping) for case in cases):
            raise ValueError(f"load_cases must be a list of dicts of forces by node, got {cases!r:.80}")
        loads = np.zeros((len(cases), *self.coordinates.shape))
        for case, forces in zip(loads, cases):
            for node, force in zip(_once(forces, "a load case"), forces.values()):
                vector = as_numbers(force, f"the load at node {node}")
                if vector.shape != case.shape[1:] or not np.isfinite(vector).all():
                    raise ValueError(
                        f"the load at node {node} must have {case.shape[1]} finite components, got {force}"
                    )
                case[self._node(node, "load case")] = vector
        return loads

    def _check_rigid(self) -> None:
        if not len(self._free):
            raise ValueError("every node of the truss is held, so no member carries a load")
        stiffnesses, modes = torch.linalg.eigh(self._stiffness(self.lengths[None] ** 2)[0])
        if stiffnesses[0] < 1e-13 * stiffnesses[-1].clamp(min=1):
            node, axis = divmod(int(self._free[modes[:, 0].abs().argmax()]), self.coordinates.shape[1])
            raise ValueError(
                f"the truss is a mechanism: node {list(self._positions)[node]} can move in {AXES[axis]} without "
                "stretching any member. Add a member or a support"
            )

    def _stiffness(self, rigidity: Tensor) -> Tensor:
        size, strain, freedoms = (
            len(self._free) + 1,
            self._strain.to(rigidity),
            self._freedoms.to(rigidity.device),
        )
        blocks = rigidity[:, :, None, None] * (strain[:, :, None] * strain[:, None])
        cells = (freedoms[:, :, None] * size + freedoms[:, None]).flatten()
        matrix = _added(rigidity.new_zeros(()).expand(len(rigidity), size * size), cells, blocks.flatten(1))
        return matrix.view(-1, size, size)[:, :-1, :-1]

    def analyze(self, areas: Tensor, loads: Tensor | None = None) -> Response:
        """For areas (N, groups), under the load cases or under `loads` (N, cases, nodes, axes).

        The first and second derivatives are exact. A design that cannot stand gives NaN.
        """
        areas, device = areas.double(), areas.device
        strain, freedoms, lengths = (
            self._strain.to(device),
            self._freedoms.to(device),
            self.lengths.to(device),
        )
        volumes = _picked(areas, self.group_of.to(device)) * lengths
        rigidity = self.modulus * volumes
        forces = (self.loads.to(device).expand(len(areas), -1, -1, -1) if loads is None else loads).double()
        forces = forces.flatten(2).index_select(2, self._free.to(device))
        factor, failed = torch.linalg.cholesky_ex(self._stiffness(rigidity.detach()))
        factor = factor.masked_fill_(failed[:, None, None] != 0, torch.nan)

        def padded(moves: Tensor) -> Tensor:
            return torch.nn.functional.pad(moves, (0, 1))

        def strains(moves: Tensor) -> Tensor:
            ends = torch.unflatten(_picked(padded(moves), freedoms.flatten()), 2, freedoms.shape)
            return (ends * strain).sum(-1)

        moves = _solve(factor, forces.detach())
        if rigidity.requires_grad or forces.requires_grad:
            # Each step of iterative refinement makes one more derivative exact, and none forms dK.
            for _ in range(2):
                pulls = (strains(moves) * rigidity[:, None])[..., None] * strain
                unbalanced = _added(padded(forces), freedoms.flatten(), -pulls.flatten(2))
                moves = moves + _solve(factor, unbalanced[..., :-1])
        displacement = (
            padded(moves).index_select(2, self._numbers.to(device).flatten()).unflatten(2, self._numbers.shape)
        )
        return Response(self.density * volumes.sum(1), self.modulus * strains(moves), displacement)

    def __call__(self, areas: Tensor) -> dict[str, Tensor]:
        return self.outputs(self.analyze(areas))

    def outputs(self, response: Response) -> dict[str, Tensor]:
        """A response as a model's outputs: stresses case by case, then the free nodes' displacements."""
        moved = response.displacement.flatten(2).index_select(2, self._free.to(response.weight.device))
        return {
            "weight": response.weight,
            "stress": response.stress.flatten(1),
            "displacement": moved.flatten(1),
        }

    def limits(self, tension: Any, compression: Any = None, displacement: Any = None) -> dict[str, Any]:
        """Stress limits are one magnitude or one per group; that on displacement, one or (nodes, axes)."""

        def spread(value: Any, what: str, shape: tuple[int, ...], picked: Tensor) -> Array:
            array = as_numbers(value, what)
            if array.shape not in ((), shape, shape[-1:]) or not (array > 0).all():
                raise ValueError(f"{what} must be positive, and one number or of shape {shape}; got {value!r:.80}")
            return np.tile(np.broadcast_to(array, shape).flatten()[picked.numpy()], len(self.loads))

        pull = spread(tension, "the stress limit", (self.group_count,), self.group_of)
        push = pull if compression is None else spread(compression, "compression", (self.group_count,), self.group_of)
        limits = {"stress": (-push, pull)}
        if displacement is not None:
            reach = spread(displacement, "the displacement limit", self.coordinates.shape, self._free)
            limits["displacement"] = (-reach, reach)
        return limits

    def problem(
        self,
        stress: Any,
        area: Sequence[float] | None = None,
        available_areas: Sequence[float] | None = None,
        compression: Any = None,
        displacement: Any = None,
    ) -> Problem:
        """The lightest truss, with each group's area in the range `area` or among `available_areas`."""
        if (area is None) == (available_areas is None) or (area is not None and np.shape(area)[:1] != (2,)):
            raise ValueError("give either area=(low, high) or a list of available_areas")
        size = self.group_count
        areas = Choice(available_areas, size) if area is None else Real(area[0], area[1], size)
        if (areas.table if isinstance(areas, Choice) else areas.low).min() <= 0:
            raise ValueError(f"areas must be positive, got {area or available_areas}")
        limits = self.limits(stress, compression, displacement)
        return Problem(self, variables={"areas": areas}, minimize="weight", limits=limits)


def _added(totals: Tensor, at: Tensor, values: Tensor) -> Tensor:
    """Along the last axis. On a GPU, `index_add` sums in any order, so that a seed would not give one answer."""
    if totals.is_cpu:
        return totals.index_add(-1, at, values)
    return totals.movedim(-1, 0).index_put((at,), values.movedim(-1, 0), accumulate=True).movedim(0, -1)


def _picked(values: Tensor, at: Tensor) -> Tensor:
    """Along the last axis, with a derivative that is summed as `_added` does."""
    return values.index_select(-1, at) if values.is_cpu else values[..., at]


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
