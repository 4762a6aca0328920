"""The names that a piece of code uses."""

import dis
import functools
from types import CodeType
from typing import NamedTuple

from farmcore.wire.modules import nested_code


class Names(NamedTuple):
    globals: frozenset[str]
    attributes: frozenset[str]
    imports: frozenset[str]


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> Names:
    found: tuple[set[str], set[str], set[str]] = set(), set(), set()
    module = ""
    for nested in nested_code(code):
        for op in dis.get_instructions(nested):
            if op.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"):
                found[0].add(op.argval)
            elif op.opname in ("LOAD_ATTR", "LOAD_SUPER_ATTR"):
                found[1].add(op.argval)
            elif op.opname == "IMPORT_NAME":
                found[2].add(module := op.argval)
            elif op.opname == "IMPORT_FROM":
                found[1].add(op.argval)
                found[2].add(f"{module}.{op.argval}".lstrip("."))
    return Names(*map(frozenset, found))
