"""What the top level of a Snakefile, or of a module beside it, makes use of, judged by its bytecode."""

import dis
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from importlib.machinery import ExtensionFileLoader
from inspect import getattr_static
from types import CodeType

_NAMED = {*dis.hasname, *dis.haslocal, *dis.hasfree}


def used_names(codes: Iterable[CodeType]) -> tuple[set[str], set[str]]:
    """Every name that is read, and the packages that they were imported from. A mere import is no use."""
    origins: defaultdict[str, set[tuple[str, ...]]] = defaultdict(set)
    names, module, origin = {"*"}, tuple[str, ...](), tuple[str, ...]()
    for step in (step for code in codes for step in _steps(code)):
        words = step.argval if isinstance(step.argval, tuple) else (step.argval,)
        if step.opname == "IMPORT_NAME":
            module = origin = tuple(step.argval.split("."))
        elif step.opname == "IMPORT_FROM":
            origin = (*module, step.argval)
        elif origin and (step.opname.startswith("STORE_") or "IMPORT_STAR" in step.opname + step.argrepr):
            origins[words[0] if step.opcode in _NAMED else "*"].add(origin)
            origin = ()
            if "LOAD" in step.opname:  # a store and a load on one line are merged
                names.add(words[1])
        elif step.opcode in _NAMED and "LOAD" in step.opname:
            names.update(words)
    paths = [path for name in names & origins.keys() for path in origins[name]]
    return names.union(*paths), {path[0] for path in paths}


def compiled_packages() -> set[str]:
    """The imported packages that hold compiled code, but for Python's own."""
    # Asking a lazy module for an attribute would load it.
    loaders = {name: getattr_static(module, "__loader__", None) for name, module in list(sys.modules.items())}
    names = {
        name.partition(".")[0] for name, loader in loaders.items() if type(loader) is ExtensionFileLoader
    }
    return names - sys.stdlib_module_names


def _steps(code: CodeType) -> Iterator[dis.Instruction]:
    """Also those of its functions, but for the rules' bodies, which parsing does not run."""
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType) and not inner.co_name.startswith("__rule_"):
            yield from _steps(inner)
