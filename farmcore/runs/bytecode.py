"""What a piece of code does and what it reaches, without where it stands or how it is laid out."""

import bisect
import dis
import functools
import importlib.util
import inspect
import itertools
import re
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

from farmcore.wire.modules import lineage, nested_code
from farmcore.wire.names import GLOBAL_LOADS

_SIGNATURE_FLAGS = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS | inspect.CO_GENERATOR | inspect.CO_COROUTINE
_JUMPS = {dis.opname[opcode] for opcode in dis.hasjump}
_IDLE = ("NOP", "NOT_TAKEN", "EXTENDED_ARG")
_LOADS = {"LOAD_FAST_BORROW": "LOAD_FAST"}
FINDERS = {"__import__", "import_module", "spec_from_file_location", "resolve_name"}  # importlib, pkgutil
FINDERS |= {"run_module", "run_path", "__subclasses__"}
"""Python's ways to get at code that is not known until they run."""


class _Step(NamedTuple):
    offset: int
    opname: str
    argval: Any


def _steps(code: CodeType) -> list[_Step]:
    """The instructions, without what the compiler makes of the way they are spread over lines."""
    steps: list[_Step] = []
    for step in dis.get_instructions(code):
        if step.opcode in dis.haslocal and isinstance(step.argval, tuple):  # two on one line are merged
            parts = zip(re.split(r"_(?=LOAD|STORE)", step.opname), step.argval, strict=True)
            steps += (_Step(step.offset, _LOADS.get(name, name), local) for name, local in parts)
        elif step.opname == "STORE_NAME" and step.argval == "__firstlineno__":
            steps.pop()
        elif step.opname == "COMPARE_OP":  # only this tells whether the result is made a bool
            steps.append(_Step(step.offset, step.opname, step.argrepr))
        elif step.opname == "IMPORT_NAME" and step.argrepr.endswith("+ lazy"):
            steps.append(_Step(step.offset, "IMPORT_NAME_LAZILY", step.argval))
        elif step.opname not in _IDLE:
            steps.append(_Step(step.offset, _LOADS.get(step.opname, step.opname), step.argval))
    # Likewise, of two stores to one variable in a row the first is dropped.
    for at, (first, second) in enumerate(itertools.pairwise(steps)):
        if first.opname == second.opname == "STORE_FAST" and first.argval == second.argval:
            steps[at] = _Step(first.offset, "POP_TOP", None)
    return steps


def outline(code: CodeType) -> list[Any]:
    """The signature and instructions as plain data. Line numbers and a function's docstring are not in it."""
    steps = _steps(code)
    position = functools.partial(bisect.bisect_left, [step.offset for step in steps])

    def operand(step: _Step) -> Any:
        if step.opname in _JUMPS:
            return position(step.argval)
        return outline(step.argval) if isinstance(step.argval, CodeType) else step.argval

    handlers = {
        at: position(entry.target)
        for entry in dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
        for at in range(position(entry.start), position(entry.end))
    }
    return [
        (code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags & _SIGNATURE_FLAGS),
        code.co_varnames,
        [(step.opname, operand(step), handlers.get(at)) for at, step in enumerate(steps)],
    ]


def global_names(code: CodeType) -> Iterator[list[str]]:
    """Each use of a global with the attributes taken from it: `a.b.c` gives ["a", "b", "c"]."""
    for steps in map(_steps, nested_code(code)):
        for at, step in enumerate(steps):
            if step.opname in GLOBAL_LOADS:
                after = (steps[i] for i in range(at + 1, len(steps)))
                taken = itertools.takewhile(lambda s: s.opname == "LOAD_ATTR", after)
                yield [step.argval, *(attribute.argval for attribute in taken)]


def imported_names(code: CodeType, package: str | None) -> Iterator[str]:
    """The full names of the modules that this code's `import` statements may load."""
    for steps in map(_steps, nested_code(code)):
        for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
            if step.opname.startswith("IMPORT_NAME") and (package or not level.argval):
                name = importlib.util.resolve_name("." * level.argval + step.argval, package)
                yield from lineage(name)
                yield from (f"{name}.{member}" for member in members.argval or ())


def names_and_texts(code: CodeType) -> tuple[set[str], set[str]]:
    """Every global, attribute or import that this code names, and its string constants."""
    nested = list(nested_code(code))
    texts = {value for each in nested for value in each.co_consts if isinstance(value, str)}
    return {name for each in nested for name in each.co_names}, texts
