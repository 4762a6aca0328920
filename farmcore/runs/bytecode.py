"""What a piece of code does and what it reaches, without where it stands or how it is laid out."""

import bisect
import dis
import functools
import importlib.machinery
import importlib.util
import inspect
import itertools
import sys
from collections.abc import Iterator
from pathlib import Path
from types import CodeType
from typing import Any

from farmcore.wire.importer import IMPORTER
from farmcore.wire.modules import OUR_PACKAGES, is_own_path, nested_code

_SIGNATURE_FLAGS = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS | inspect.CO_GENERATOR | inspect.CO_COROUTINE
_JUMPS = {*dis.hasjrel, *dis.hasjabs}


def is_own(module_name: str | None) -> bool:
    """Whether this module is the user's, and neither an installed package nor part of Python."""
    module = sys.modules.get(module_name or "")
    if module is None or module_name == "__main__":
        return True
    if module.__name__.partition(".")[0] in OUR_PACKAGES:
        return False
    file = vars(module).get("__file__") or next(iter(vars(module).get("__path__", ())), None)
    return is_own_path(file) if file else module.__name__ not in sys.builtin_module_names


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


def _find(name: str) -> importlib.machinery.ModuleSpec | None:
    parent, _, _ = name.rpartition(".")
    if name in sys.modules:
        return getattr(sys.modules[name], "__spec__", None)
    if not parent:
        return importlib.util.find_spec(name)
    folders = getattr(_find(parent), "submodule_search_locations", None)
    # By its last name alone: a namespace package would look for its parent among the loaded modules.
    return importlib.machinery.PathFinder.find_spec(name.rpartition(".")[2], folders) if folders else None


def own_module_code(name: str) -> tuple[CodeType, str] | None:
    """The code and package of one of the user's modules, found without importing anything."""
    spec = None if name.partition(".")[0] in OUR_PACKAGES else _find(name)
    if not (spec and spec.origin and spec.origin.endswith(".py") and is_own_path(spec.origin)):
        return None
    shipped = IMPORTER.sources.get(name)  # its file may be on another host
    code = compile(
        shipped.text if shipped else Path(spec.origin).read_bytes(), spec.origin, "exec", dont_inherit=True
    )
    return code, name if spec.submodule_search_locations else name.rpartition(".")[0]
