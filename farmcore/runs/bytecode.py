"""What a piece of code does and what it reaches, without where it stands or how it is laid out."""

import bisect
import dis
import functools
import importlib.util
import inspect
import itertools
from collections.abc import Iterator
from types import CodeType
from typing import Any

from farmcore.wire.modules import nested_code

_SIGNATURE_FLAGS = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS | inspect.CO_GENERATOR | inspect.CO_COROUTINE
_JUMPS = {*dis.hasjrel, *dis.hasjabs}
FINDERS = {"__import__", "import_module", "spec_from_file_location", "resolve_name"}  # importlib, pkgutil
FINDERS |= {"run_module", "run_path", "__subclasses__"}
"""Python's ways to get at code that is not known until they run."""


def _instructions(code: CodeType) -> list[dis.Instruction]:
    # The compiler keeps a NOP wherever a line would otherwise have no instruction.
    return [step for step in dis.get_instructions(code) if step.opname not in ("NOP", "EXTENDED_ARG")]


def outline(code: CodeType) -> list[Any]:
    """The signature and instructions as plain data. Line numbers and a function's docstring are not in it."""
    steps = _instructions(code)
    position = functools.partial(bisect.bisect_left, [step.offset for step in steps])

    def operand(step: dis.Instruction) -> Any:
        if step.opcode in _JUMPS:
            return position(step.argval)
        if step.opname == "KW_NAMES":  # which Python 3.11's dis leaves unresolved
            return code.co_consts[step.arg or 0]
        if isinstance(step.argval, CodeType):
            return outline(step.argval)
        return step.argrepr if step.opname == "FORMAT_VALUE" else step.argval

    handlers = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    return [
        (code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags & _SIGNATURE_FLAGS),
        code.co_varnames,
        [(step.opname, operand(step)) for step in steps],
        [(position(entry.start), position(entry.end), position(entry.target)) for entry in handlers],
    ]


def global_names(code: CodeType) -> Iterator[list[str]]:
    """Each use of a global with the attributes taken from it: `a.b.c` gives ["a", "b", "c"]."""
    for steps in map(_instructions, nested_code(code)):
        for at, step in enumerate(steps):
            if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                after = (steps[i] for i in range(at + 1, len(steps)))
                taken = itertools.takewhile(lambda s: s.opname in ("LOAD_ATTR", "LOAD_METHOD"), after)
                yield [step.argval, *(attribute.argval for attribute in taken)]


def imported_names(code: CodeType, package: str | None) -> Iterator[str]:
    """The full names of the modules that this code's `import` statements may load."""
    for steps in map(_instructions, nested_code(code)):
        for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
            if step.opname == "IMPORT_NAME" and (package or not level.argval):
                name = importlib.util.resolve_name("." * level.argval + step.argval, package)
                yield from itertools.accumulate(name.split("."), "{}.{}".format)
                yield from (f"{name}.{member}" for member in members.argval or ())


def names_and_texts(code: CodeType) -> tuple[set[str], set[str]]:
    """Every global, attribute or import that this code names, and its string constants."""
    nested = list(nested_code(code))
    texts = {value for each in nested for value in each.co_consts if isinstance(value, str)}
    return {name for each in nested for name in each.co_names}, texts
