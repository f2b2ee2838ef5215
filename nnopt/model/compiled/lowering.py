"""From a recording to a graph. It is played again, and an array of node numbers follows each tensor through ATen.

Those arrays lie as the tensors' own memory does, so views, and writes through them, need no rules. Operations that
only move elements are run on the numbers themselves. What has no rule spoils just the elements that it gives, and
is an obstacle only if an output needs them.
"""

import math
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from nnopt.model.compiled.arrays import ARRAY_RULES, each, gathered
from nnopt.model.compiled.elementwise import LOGIC, RULES, truncated, truth
from nnopt.model.compiled.graph import UNKNOWN, Graph, Untraceable
from nnopt.model.torch.guard import CUTS, ESCAPES, Guard, Uploads, function_name, tensors_in
from nnopt.model.torch.recording import Recording, Step, results_in, thawed
from nnopt.problem.checks import Array

OTHER_ROW = -1  # an element of any design but the first. Lower numbers stand for obstacles.
_MOVES = """
    cat stack clone repeat flip roll tril triu diag_embed block_diag take index index_select gather fill zero
    index_copy index_fill select_scatter slice_scatter diagonal_scatter masked_select masked_scatter _unsafe_view
    constant_pad_nd reflection_pad1d replication_pad1d reflection_pad2d replication_pad2d
"""
MOVES = set(_MOVES.split())
SCATTERS = {"index_put", "_index_put_impl", "index_add", "index_reduce", "scatter", "scatter_add", "scatter_reduce"}
POSITIONS = {"index", "indices", "mask"}  # arguments that choose elements
SHAPED_LIKE = {f"{kind}_like" for kind in ("zeros", "ones", "full", "empty")}
SHAPED_LIKE |= {f"new_{kind}" for kind in ("zeros", "ones", "full", "empty", "empty_strided")}


class Trace(NamedTuple):
    """The graph's inputs are the elements of the model's, in their order."""

    graph: Graph
    named: dict[str, list[int]]  # the nodes of each input and output


def lower(recording: Recording, inputs: dict[str, Tensor], limit: int, spare: Collection[str] = ()) -> Trace:
    """For the `inputs` that it was recorded with, and with at most `limit` nodes. `spare` outputs may stay UNKNOWN."""
    lowering, guard = _Lowering(Graph(limit)), Guard(Uploads(torch.device("cpu")))
    with torch.inference_mode(False), torch.no_grad():
        tensors = [tensor.detach().clone() for tensor in inputs.values()]
        named = {name: lowering.declare(tensor) for name, tensor in zip(inputs, tensors)}
        for step in recording.steps:
            tensors += results_in(_play(Step(*step), tensors, lowering, guard))
        for name, slot in recording.outputs:
            named[name] = lowering.first_design(tensors[slot.number], name not in spare)
    return Trace(lowering.graph, named)


def _play(step: Step, tensors: list[Tensor], lowering: _Lowering, guard: Guard) -> Any:
    function, name = step.function, function_name(step.function)
    arguments = [thawed(argument, tensors) for argument in step.arguments]
    keywords = {key: thawed(value, tensors) for key, value in step.keywords}
    if function is torch.from_numpy:
        return function(*arguments)
    followed = any(map(lowering.follows, tensors_in([*arguments, *keywords.values()])))
    if followed and name in ESCAPES:
        raise Untraceable(f"{name.strip('_')}(), as in an `if` on a tensor" if name == "__bool__" else name.strip("_"))
    lowering.cut = "a step without gradients, as in an autograd.Function" if not step.followed else None
    if followed and name in CUTS:
        lowering.cut, function, arguments, keywords = name, torch.clone, arguments[:1], {}
    try:
        with lowering:
            return guard.__torch_function__(function, (), arguments, keywords)
    except Untraceable:
        raise
    except Exception as error:  # the model itself got through this step, so only the copy is at fault
        raise Untraceable(name.strip("_")) from error


class _Lowering(TorchDispatchMode):
    def __init__(self, graph: Graph) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.graph = graph
        self.cut: str | None = None  # why the present step has no derivatives
        self._inputs = 0
        self._obstacles = ["an operation that mixes rows"]
        self._nodes: dict[int, tuple[Tensor, Tensor]] = {}  # by storage: a tensor that keeps it alive, and its nodes

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operation would spend a second importing it

    def declare(self, tensor: Tensor) -> list[int]:
        first = [self.graph.input(self._inputs + i) for i in range(math.prod(tensor.shape[1:]))]
        nodes = np.full(tensor.shape, OTHER_ROW)
        nodes[0], self._inputs = np.reshape(first, tensor.shape[1:]), self._inputs + len(first)
        self._write(tensor, nodes)
        return first

    def first_design(self, output: Tensor, needed: bool) -> list[int]:
        nodes = np.ravel(self._read(output)[0])
        if nodes.min(initial=0) < 0 and (needed or nodes.min() == OTHER_ROW):
            raise Untraceable(self._obstacles[OTHER_ROW - nodes.min()])
        return np.where(nodes < 0, UNKNOWN, nodes).tolist()  # type: ignore[no-any-return]

    def follows(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage()._cdata in self._nodes

    def _view(self, tensor: Tensor) -> Tensor:
        nodes = self._nodes[tensor.untyped_storage()._cdata][1]
        return nodes.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def _read(self, value: Any) -> Any:
        """Tensors as arrays of nodes."""
        if isinstance(value, list | tuple):
            return [self._read(item) for item in value]
        if not isinstance(value, Tensor):
            return value
        if self.follows(value):
            return self._view(value).numpy().copy()
        distinct, places = np.unique(value.double().numpy(), return_inverse=True)
        self.graph.reserve(len(distinct))
        nodes = np.array([self.graph.constant(number) for number in distinct.tolist()], np.int64)
        return nodes[places.ravel()].reshape(value.shape)

    def _write(self, tensor: Tensor, nodes: Any) -> None:
        """The rest of a storage that was constant so far keeps its values."""
        if not self.follows(tensor):
            whole = tensor.as_strided([tensor.untyped_storage().nbytes() // tensor.element_size()], [1], 0)
            if whole.numel() > tensor.numel():
                before = torch.from_numpy(self._read(whole.clone().as_strided_scatter(0 * tensor, *_place(tensor))))
            else:
                before = torch.zeros_like(whole, dtype=torch.int64)
            self._nodes[tensor.untyped_storage()._cdata] = tensor, before
        self._view(tensor).copy_(torch.as_tensor(nodes, device="cpu"))

    def _spoiled(self, cause: str) -> int:
        self._obstacles.append(cause)
        return OTHER_ROW + 1 - len(self._obstacles)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__.removesuffix("_"), kwargs or {}
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise Untraceable(f"{name}, which is random")
        given = tensors_in([*args, *kwargs.values()])
        aliases = func.is_view or torch.Tag.inplace_view in func.tags or name.startswith("unsafe_split")
        if aliases or name in SHAPED_LIKE or not any(map(self.follows, given)):
            result = func(*args, **kwargs)
            return result.zero_() if "empty" in name else result  # so that a graph holds no stray numbers
        named = dict(zip((argument.name for argument in func._schema.arguments), args)) | kwargs
        chosen = any(map(self.follows, tensors_in([named.get(key) for key in POSITIONS])))
        if torch.Tag.data_dependent_output in func.tags or (
            torch.Tag.dynamic_output_shape in func.tags and (chosen or name not in MOVES)
        ):
            raise Untraceable("indexing by values, or by a mask of them" if name == "index" else name.strip("_"))
        # Constants are read first, since the operation may write to one.
        before = {
            key: value if key in POSITIONS and name not in RULES else self._read(value) for key, value in named.items()
        }
        results = results_in(result := func(*args, **kwargs))
        found = [] if self.cut else self._apply(name, func, before, len(args), results[0], chosen)
        of_a_mask = name == "_to_copy" and args[0].dtype == torch.bool  # which any type holds exactly
        for place, tensor in enumerate(results):
            if tensor.is_complex() or (tensor.is_floating_point() and tensor.dtype != torch.float64 and not of_a_mask):
                self._write(tensor, self._spoiled(f"arithmetic in {str(tensor.dtype).removeprefix('torch.')}"))
            else:
                cause = self.cut or name.strip("_").removesuffix("_ex")
                self._write(tensor, found[place] if place < len(found) else self._inherited(before, cause))
        return result

    def _inherited(self, before: dict[str, Any], cause: str) -> int:
        """The first obstacle on the way is the one to name."""
        earlier = [int(nodes.min(initial=0)) for nodes in before.values() if isinstance(nodes, np.ndarray)]
        return min(earlier) if min(earlier, default=0) < OTHER_ROW else self._spoiled(cause)

    def _apply(
        self, name: str, func: Any, named: dict[str, Any], count: int, result: Tensor, chosen: bool
    ) -> list[Any]:
        """The first results' nodes, as far as there is a rule. `count` of the `named` arguments go by position."""
        graph, named = self.graph, {key: value for key, value in named.items() if key != "out"}
        rule = (LOGIC if result.dtype == torch.bool and name in LOGIC else RULES).get(name)
        if rule:
            named = {key: graph.constant(a) if isinstance(a, int | float) else a for key, a in named.items()}
        arguments, keywords = list(named.values())[:count], dict(list(named.items())[count:])
        if rule:
            return [each(graph, rule, *arguments, **keywords)]
        if name in ARRAY_RULES:
            found = ARRAY_RULES[name](graph, *arguments, **keywords)
            return found if isinstance(found, list) else [found]
        if name in ("copy", "_to_copy"):
            cast = truth if result.dtype == torch.bool else None if result.is_floating_point() else truncated
            source = named.get("src", named["self"])
            return [each(graph, cast, source) if cast else source]
        if name in SCATTERS:
            return self._scatter(name, named, chosen)
        return [self._move(func, named, count)] if name in MOVES and not chosen else []

    def _move(self, func: Any, named: dict[str, Any], count: int) -> Tensor:
        def numbers(key: str, value: Any) -> Any:
            if isinstance(value, np.ndarray):
                return torch.from_numpy(value).double()
            if isinstance(value, list):
                return [numbers(key, item) for item in value]
            return self.graph.constant(value) if key == "value" else value

        given = [(key, numbers(key, value)) for key, value in named.items()]
        return func(*(value for _, value in given[:count]), **dict(given[count:]))  # type: ignore[no-any-return]

    def _scatter(self, name: str, named: dict[str, Any], chosen: bool) -> list[Array]:
        graph, totals = self.graph, named["self"]
        values = next(named[key] for key in ("values", "source", "src", "value") if key in named)
        values = values if isinstance(values, np.ndarray) else np.array(graph.constant(values))
        places = torch.arange(totals.size, device="cpu").view(totals.shape)
        if chosen:
            # x[mask] = number is a `where`.
            mask, *others = named.get("indices", [None])
            if others or mask is None or mask.dtype != torch.bool or values.ndim or named.get("accumulate"):
                return []
            condition = self._read(mask).reshape(*mask.shape, *[1] * (totals.ndim - mask.ndim))
            return [each(graph, Graph.where, condition, values, totals)]
        if "indices" in named:
            places = torch.ops.aten.index(places, named["indices"])
        elif name.startswith("index"):
            places = places.index_select(named["dim"], named["index"])
        else:
            places = places.gather(named["dim"], named["index"])
            values = values[tuple(map(slice, places.shape))] if values.ndim else values
        if named.get("alpha", 1) != 1:
            values = each(graph, Graph.scale, values, named["alpha"])
        how = named.get("reduce", "sum" if name.endswith("add") or named.get("accumulate") else None)
        if how is None:
            totals.flat[places.numpy()] = np.broadcast_to(values, places.shape)
            return [totals]
        return [gathered(graph, totals, places.numpy(), values, how, named.get("include_self", True))]


def _place(tensor: Tensor) -> tuple[Any, Any, int]:
    return tensor.shape, tensor.stride(), int(tensor.storage_offset())
