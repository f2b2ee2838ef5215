"""Teaches Numba the types and functions of `lanes` and `records`, as LLVM instructions."""

import operator
from collections.abc import Callable
from functools import cache
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.core.typing import signature
from numba.core.typing.templates import AbstractTemplate, AttributeTemplate, infer_getattr, infer_global
from numba.extending import (
    NativeValue,
    lower_builtin,
    lower_cast,
    lower_getattr_generic,
    lower_setattr_generic,
    models,
    register_model,
    typeof_impl,
    unbox,
)

from nnopt.native import lanes, records

DOUBLE, WORD = ir.DoubleType(), ir.IntType(64)
DOUBLES, WORDS, BITS = (ir.VectorType(element, lanes.WIDTH) for element in (DOUBLE, WORD, ir.IntType(1)))
PLACE = ir.LiteralStructType([WORD, WORD])  # a record's words, and the offset of the group that is looked at
FRACTION_BITS, EXPONENT_BIAS = 52, 1023


class Plain(types.Type):
    """A type whose values are one LLVM value. Its instances go by name, as Numba's cache needs."""

    def unify(self, context: Any, other: Any) -> Any:
        return self if self == LANES and isinstance(other, types.Number) else None


class RecordType(types.Type):
    def __init__(self, kind: type) -> None:
        self.kind = kind
        super().__init__(kind.__qualname__)


LANES, MASK, VECTOR = map(Plain, ["Lanes", "Mask", "Vector"])
NUMBERS, SINGLES, INDICES = map(Plain, ["Numbers", "Singles", "Indices"])
ELEMENTS = {VECTOR: (LANES, DOUBLES), NUMBERS: (types.float64, DOUBLE), INDICES: (types.int64, ir.IntType(32))}
ELEMENTS[SINGLES] = types.float32, ir.FloatType()
MACHINE = {LANES: DOUBLES, MASK: BITS} | {array: element.as_pointer() for array, (_, element) in ELEMENTS.items()}
DECLARED = {"lanes": LANES, "vector": VECTOR, "numbers": NUMBERS, "singles": SINGLES, "indices": INDICES}
record_type: Callable[[Any], RecordType] = cache(RecordType)

register_model(Plain)(lambda manager, kind: models.PrimitiveModel(manager, kind, MACHINE[kind]))
register_model(RecordType)(lambda manager, kind: models.PrimitiveModel(manager, kind, PLACE))
typeof_impl.register(records.Record)(lambda record, context: record_type(type(record)))


def _define(function: Any, typer: Callable[..., Any], emit: Callable[..., Any], *matched: Any) -> None:
    """`typer` gives the signature for the arguments' types, or None. `emit` gets a builder and their values."""

    class Template(AbstractTemplate):
        key = function

        def generic(self, arguments: Any, keywords: Any) -> Any:
            return typer(*arguments) if len(arguments) == len(matched) else None

    infer_global(function)(Template)
    lower_builtin(function, *matched)(lambda context, builder, _, values: emit(builder, *values))


def _on_lanes(function: Any, result: Any, arguments: list[Any], emit: Callable[..., Any]) -> None:
    """A plain number may stand for lanes. Python's own operators are left alone unless they meet one of our types."""

    def typer(*given: Any) -> Any:
        ours = function.__module__ == lanes.__name__ or any(isinstance(kind, Plain) for kind in given)
        fits = all(a == b or (b == LANES and isinstance(a, types.Number)) for a, b in zip(given, arguments))
        return signature(result, *arguments) if ours and fits else None

    lower_builtin(function, *arguments)(lambda context, builder, _, values: emit(builder, *values))
    infer_global(function)(
        type("Template", (AbstractTemplate,), {"key": function, "generic": lambda self, given, _: typer(*given)})
    )


def _intrinsic(name: str) -> Callable[..., Any]:
    def emit(builder: Any, *values: Any) -> Any:
        kind = ir.FunctionType(DOUBLES, [DOUBLES] * len(values))
        return builder.call(
            cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.v{lanes.WIDTH}f64"), values
        )

    return emit


def _each(kind: Any, number: float) -> Any:
    return ir.Constant(kind, [number] * lanes.WIDTH)


def _arithmetic(name: str) -> Callable[..., Any]:
    return lambda builder, a, b: getattr(builder, name)(a, b, flags=["contract"])


def _comparison(sign: str) -> Callable[..., Any]:
    return lambda builder, a, b: builder.fcmp_ordered(sign, a, b)


def _extreme(sign: str) -> Callable[..., Any]:
    return lambda builder, a, b: builder.select(builder.fcmp_ordered(sign, a, b), a, b)


def _in_any_lane(builder: Any, mask: Any) -> Any:
    bits = ir.IntType(lanes.WIDTH)
    return builder.icmp_unsigned("!=", builder.bitcast(mask, bits), bits(0))


def _exponent(builder: Any, a: Any) -> Any:
    biased = builder.lshr(builder.bitcast(a, WORDS), _each(WORDS, FRACTION_BITS))
    whole = builder.sitofp(builder.trunc(biased, ir.VectorType(ir.IntType(32), lanes.WIDTH)), DOUBLES)
    return builder.fsub(whole, _each(DOUBLES, EXPONENT_BIAS))


def _mantissa(builder: Any, a: Any) -> Any:
    fraction = builder.and_(builder.bitcast(a, WORDS), _each(WORDS, 2**FRACTION_BITS - 1))
    return builder.bitcast(builder.or_(fraction, _each(WORDS, EXPONENT_BIAS << FRACTION_BITS)), DOUBLES)


for name, instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    for function in (getattr(operator, name), getattr(operator, f"i{name}")):
        _on_lanes(function, LANES, [LANES, LANES], _arithmetic(instruction))
for name, sign in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "=="}.items():
    _on_lanes(getattr(operator, name), MASK, [LANES, LANES], _comparison(sign))
for function in (operator.and_, operator.iand):
    _on_lanes(function, MASK, [MASK, MASK], ir.IRBuilder.and_)
for function in (operator.or_, operator.ior):
    _on_lanes(function, MASK, [MASK, MASK], ir.IRBuilder.or_)
_on_lanes(operator.neg, LANES, [LANES], ir.IRBuilder.fneg)
_on_lanes(abs, LANES, [LANES], _intrinsic("fabs"))
_on_lanes(lanes.lanes, LANES, [LANES], lambda builder, a: a)
_on_lanes(lanes.where, LANES, [MASK, LANES, LANES], ir.IRBuilder.select)
_on_lanes(lanes.without, MASK, [MASK, MASK], lambda builder, a, b: builder.and_(a, builder.not_(b)))
_on_lanes(lanes.in_any_lane, types.boolean, [MASK], _in_any_lane)
_on_lanes(lanes.larger, LANES, [LANES, LANES], _extreme(">"))
_on_lanes(lanes.smaller, LANES, [LANES, LANES], _extreme("<"))
_on_lanes(lanes.sqrt, LANES, [LANES], _intrinsic("sqrt"))
_on_lanes(lanes.floor, LANES, [LANES], _intrinsic("floor"))
_on_lanes(lanes.multiply_add, LANES, [LANES, LANES, LANES], _intrinsic("fmuladd"))
_on_lanes(lanes.exponent, LANES, [LANES], _exponent)
_on_lanes(lanes.mantissa, LANES, [LANES], _mantissa)
_on_lanes(lanes.numbers_of, NUMBERS, [VECTOR], lambda builder, vector: builder.bitcast(vector, MACHINE[NUMBERS]))


@lower_cast(types.Number, LANES)
def _broadcast(context: Any, builder: Any, source: Any, target: Any, number: Any) -> Any:
    empty, first = ir.Constant(DOUBLES, None), ir.Constant(ir.VectorType(ir.IntType(32), lanes.WIDTH), None)
    filled = builder.insert_element(empty, context.cast(builder, number, source, types.float64), WORD(0))
    return builder.shuffle_vector(filled, empty, first)


def _getting(array: Any, index: Any) -> Any:
    return signature(ELEMENTS[array][0], array, types.int64) if array in ELEMENTS else None


def _get(builder: Any, array: Any, index: Any) -> Any:
    element = builder.load(builder.gep(array, [index], inbounds=True), align=4)
    return builder.sext(element, WORD) if isinstance(element.type, ir.IntType) else element


def _setting(array: Any, index: Any, value: Any) -> Any:
    return signature(types.none, array, types.int64, ELEMENTS[array][0]) if array in (VECTOR, NUMBERS) else None


def _set(builder: Any, array: Any, index: Any, value: Any) -> None:
    builder.store(value, builder.gep(array, [index], inbounds=True), align=8)


def _widened(builder: Any, singles: Any, first: Any) -> Any:
    pointer = builder.bitcast(builder.gep(singles, [first]), ir.VectorType(ir.FloatType(), lanes.WIDTH).as_pointer())
    return builder.fpext(builder.load(pointer, align=4), DOUBLES)


_define(lanes.widened, lambda singles, first: signature(LANES, SINGLES, types.int64), _widened, Plain, types.int64)
_define(operator.getitem, _getting, _get, Plain, types.int64)
_define(operator.setitem, _setting, _set, Plain, types.int64, types.Any)


def _field_type(record: RecordType, name: str) -> Any:
    declared = records.fields_of(record.kind)[name]
    if hasattr(declared, "__metadata__"):
        return DECLARED[declared.__metadata__[0]]
    return {int: types.int64, float: types.float64}.get(declared) or record_type(declared)


def _word(builder: Any, place: Any, number: int) -> Any:
    words = builder.inttoptr(builder.extract_value(place, 0), WORD.as_pointer())
    word = builder.load(builder.gep(words, [WORD(number)]))
    word.set_metadata("invariant.load", builder.module.add_metadata([]))  # so that loops need not load it again
    return word


def _field_word(builder: Any, record: RecordType, place: Any, name: str) -> Any:
    return _word(builder, place, 1 + list(records.fields_of(record.kind)).index(name))


def _in_group(builder: Any, place: Any, word: Any) -> Any:
    return builder.inttoptr(builder.add(word, builder.extract_value(place, 1)), MACHINE[VECTOR])


def _place(builder: Any, address: Any) -> Any:
    return builder.insert_value(ir.Constant(PLACE, None), address, 0)


@infer_getattr
class _Fields(AttributeTemplate):
    key = RecordType

    def generic_resolve(self, record: RecordType, name: str) -> Any:
        return _field_type(record, name) if name in records.fields_of(record.kind) else None


@lower_getattr_generic(RecordType)
def _read_field(context: Any, builder: Any, record: RecordType, place: Any, name: str) -> Any:
    kind, word = _field_type(record, name), _field_word(builder, record, place, name)
    if kind in (LANES, VECTOR):
        pointer = _in_group(builder, place, word)
        return pointer if kind == VECTOR else builder.load(pointer, align=8)
    if kind in ELEMENTS:
        return builder.inttoptr(word, MACHINE[kind])
    return (
        _place(builder, word) if isinstance(kind, RecordType) else builder.bitcast(word, context.get_value_type(kind))
    )


@lower_setattr_generic(RecordType)
def _write_field(context: Any, builder: Any, given: Any, values: Any, name: str) -> None:
    (record, kind), (place, value) = given.args, values
    assert _field_type(record, name) == LANES
    pointer = _in_group(builder, place, _field_word(builder, record, place, name))
    builder.store(context.cast(builder, value, kind, LANES), pointer, align=8)


_define(
    records.group_of,
    lambda block, group: signature(block, block, types.int64),
    lambda builder, place, group: builder.insert_value(place, builder.mul(group, _word(builder, place, 0)), 1),
    RecordType,
    types.int64,
)


@unbox(RecordType)
def _unbox(kind: RecordType, record: Any, c: Any) -> Any:
    number = c.pyapi.object_getattr_string(record, "address")
    address = c.pyapi.long_as_longlong(number)
    c.pyapi.decref(number)
    return NativeValue(_place(c.builder, address))
