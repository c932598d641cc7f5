"""A pickle opcode interpreter that extracts plain data and NumPy arrays without executing code."""

import pickletools
from dataclasses import dataclass
from typing import Any

import numpy as np

CONSTANT_OPCODES = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
CONTAINER_OPCODES = {"EMPTY_LIST": list, "EMPTY_DICT": dict, "EMPTY_TUPLE": list}
LITERAL_OPCODES = ("INT", "LONG", "FLOAT", "STRING", "UNICODE", "BYTES", "BYTEARRAY")


@dataclass(slots=True, eq=False)  # hashable, because a NumPy string may be a dictionary key
class PickledCall:
    """A record of a call that unpickling would have executed."""

    callable_name: str
    arguments: list[Any]
    state: Any = None


def _set_items(target: dict[Any, Any], items: list[Any]) -> None:
    target.update(zip(items[::2], items[1::2], strict=True))


def parse_pickle(data: bytes) -> Any:
    """Parse the pickle `data`. Tuples become lists, and objects become PickledCall records."""
    stack: list[Any] = []
    outer_stacks: list[list[Any]] = []  # one per open MARK
    memo: dict[Any, Any] = {}
    for opcode, argument, _ in pickletools.genops(data):
        opcode_name = opcode.name
        if opcode_name in ("APPENDS", "SETITEMS", "TUPLE", "LIST"):
            items = stack
            stack = outer_stacks.pop()
        elif opcode_name in ("APPEND", "SETITEM", "TUPLE1", "TUPLE2", "TUPLE3"):
            item_count = {"APPEND": 1, "SETITEM": 2}.get(opcode_name) or int(opcode_name[-1])
            items = [stack.pop() for _ in range(item_count)][::-1]
        match opcode_name:
            case "PROTO" | "FRAME" | "STOP" | "READONLY_BUFFER":
                pass
            case "MARK":
                outer_stacks.append(stack)
                stack = []
            case "MEMOIZE" | "BINPUT" | "LONG_BINPUT":
                memo[len(memo) if argument is None else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])
            case "APPEND" | "APPENDS":
                stack[-1].extend(items)
            case "SETITEM" | "SETITEMS":
                _set_items(stack[-1], items)
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3" | "LIST":
                stack.append(items)
            case "GLOBAL":
                stack.append(str(argument).partition(" ")[2])
            case "STACK_GLOBAL":
                del stack[-2]  # the module name
            case "REDUCE":
                stack[-2:] = [PickledCall(*stack[-2:])]
            case "BUILD":
                state = stack.pop()
                stack[-1].state = state
            case _ if opcode_name in CONSTANT_OPCODES:
                stack.append(CONSTANT_OPCODES[opcode_name])
            case _ if opcode_name in CONTAINER_OPCODES:
                stack.append(CONTAINER_OPCODES[opcode_name]())
            case _ if any(literal_type in opcode_name for literal_type in LITERAL_OPCODES):
                stack.append(argument)
            case _:
                raise ValueError(
                    f"pickle opcode {opcode_name} is not supported; expected plain data and arrays"
                )
    return stack.pop()


def _decode_buffer(buffer: Any, dtype: PickledCall, dtype_kinds: str) -> np.ndarray:
    """Return the pickled `buffer` as a flat array of the pickled `dtype`, one of `dtype_kinds`."""
    if isinstance(buffer, PickledCall):  # protocol 2 stores bytes as a call that encodes text
        buffer = buffer.arguments[0].encode("latin-1") if buffer.arguments else b""
    type_code = dtype.arguments[0]
    byte_order = dtype.state[1]
    if not (isinstance(type_code, str) and type_code[0] in dtype_kinds):
        raise ValueError(
            f"a pickled array has dtype {str(type_code)[:20]}; "
            f"expected a dtype of kind {', '.join(dtype_kinds)}"
        )
    return np.frombuffer(buffer, byte_order + type_code)


def _decode_array(value: Any, dtype_kinds: str) -> np.ndarray | None:
    """Return the pickled NumPy array or scalar `value` as [N], row-major; None for other types."""
    match value:
        case PickledCall("scalar", [dtype, buffer]):
            return _decode_buffer(buffer, dtype, dtype_kinds)
        case PickledCall("_reconstruct", _, [_, shape, dtype, fortran_order, buffer]):
            array = _decode_buffer(buffer, dtype, dtype_kinds)
            return array.reshape(shape, order="F" if fortran_order else "C").ravel()
        case PickledCall("_frombuffer", [buffer, dtype, shape, order]):
            return _decode_buffer(buffer, dtype, dtype_kinds).reshape(shape, order=order).ravel()
    return None


def to_strings(value: Any) -> list[str]:
    """Convert `value`, a list of strings or a pickled array of dtype str or object, to a list."""
    match value:
        case list(items) | PickledCall("_reconstruct", _, [*_, list(items)]):
            return [item if isinstance(item, str) else _decode_strings(item)[0] for item in items]
    return _decode_strings(value)


def _decode_strings(value: Any) -> list[str]:
    if (array := _decode_array(value, "U")) is None:
        raise ValueError(f"a pickled value is a {type(value).__name__}; expected a string")
    return list(array.tolist())


def to_flat_array(value: Any, max_count: int, max_depth: int = 2) -> np.ndarray:
    """Flatten `value`, a number, list or pickled array, to [N <= max_count] float64, row-major.

    Lists may be nested `max_depth` levels deep.
    """
    match value:
        case int() | float():
            numbers = np.array([value])
        case list() if max_depth and len(value) <= max_count:
            parts = (to_flat_array(item, max_count // len(value), max_depth - 1) for item in value)
            numbers = np.concatenate([[], *parts])
        case _ if (array := _decode_array(value, "fiu")) is not None:
            numbers = array
        case _:
            raise ValueError(
                f"a pickled value is a {type(value).__name__}; "
                f"expected a number, or a list or array of at most {max_count:,} numbers"
            )
    if len(numbers) > max_count:
        raise ValueError(
            f"a pickled value has {len(numbers):,} numbers; expected at most {max_count:,}"
        )
    return numbers.astype(np.float64)
