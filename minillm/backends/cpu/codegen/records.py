"""What Python hands to compiled code. One declaration gives both the writer and the reader.

A declaration maps names to types: a Record's annotations, or a kernel's keyword-only parameters. Each field is one
int64 word, which holds an Int, a Float's bits, or an address: a Pointer, or another Record.
"""

from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple, TypeVar

import numpy as np

from minillm.backends.cpu.codegen.flow import Pointer
from minillm.backends.cpu.codegen.vector import F32, I32, I64, Float, Int, Vector, emitter

R = TypeVar("R", bound="Record")
_NUMBERS: dict[type, Any] = {Int: (int, np.integer), Float: (int, float, np.number)}


class Operand(NamedTuple):
    """For a row, the address or number `base + offset + stride * by_row[row]`; by default `stride * row`."""

    base: Any
    stride: int = 0
    by_row: np.ndarray | None = None
    offset: int = 0


def checked(fields: Mapping[str, type], values: Mapping[str, Any]) -> dict[str, Any]:
    """The values in the declared order. Kernels check nothing, so a wrong name or type must stop here."""
    if values.keys() != fields.keys():
        raise TypeError(f"the fields are {list(fields)}, not {list(values)}")
    for name, kind in fields.items():
        value, numbers = values[name], _NUMBERS.get(kind)
        if not isinstance(value, (Operand, numbers)) if numbers else isinstance(value, _NUMBERS[Float]):
            raise TypeError(f"{name} is a {kind.__name__}, which {value!r} is not")
        if issubclass(kind, Record) and type(value) is not kind and getattr(value, "dtype", None) != kind.dtype():
            raise TypeError(f"{name} must be a {kind.__name__}")
    return {name: float(values[name]) if kind is Float else values[name] for name, kind in fields.items()}


def from_word(word: Int, kind: type) -> Any:
    if issubclass(kind, Record):
        return kind.read(Pointer.at(word))
    if issubclass(kind, Pointer):
        return kind.at(word)
    return word.to(I32).view(F32) if kind is Float else word


class Record:
    """Made in Python, its fields are what a Schedule will write. From `read`, they are values in a kernel."""

    address: Pointer  # of one that was read

    def __init__(self, **values: Any) -> None:
        vars(self).update(checked(type(self).__annotations__, values))

    @classmethod
    @cache
    def dtype(cls) -> np.dtype:
        """For arrays of records that Python changes in place, and for Numba."""
        return np.dtype([(name, np.int64) for name in cls.__annotations__])

    @classmethod
    def read(cls: type[R], array: Pointer, index: Int | int = 0) -> R:
        record, start = object.__new__(cls), array + index * cls.dtype().itemsize
        record.address = start
        for place, (name, kind) in enumerate(cls.__annotations__.items()):
            setattr(record, name, from_word(start.word(place), kind))
        return record

    def but(self: R, **values: "Int | Pointer | Record") -> R:
        """In a kernel, a copy on the stack with some fields changed."""
        copy = Pointer.to_stack(self.dtype().itemsize)
        copy.store(self.address.load(I64, self.dtype().itemsize // 8))
        self.write_at(copy, 0, **values)
        return self.read(copy)

    @classmethod
    def write_at(cls, array: Pointer, index: Int | int, **values: "Int | Pointer | Record") -> None:
        """In a kernel, set some fields of a record."""
        for name, value in values.items():
            target = array + (index * cls.dtype().itemsize + list(cls.__annotations__).index(name) * I64.size)
            word = value.address if isinstance(value, Record) else value
            target.store(
                Vector(emitter.get().ptrtoint(word.value, I64.llvm), I64) if isinstance(word, Pointer) else word
            )


class RowArgument(Record):
    """An Operand, as a row kernel reads it."""

    base: Int
    stride: Int
    by_row: Pointer
