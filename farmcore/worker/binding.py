"""Turns an item of a chunk into the arguments of its call."""

import keyword
from collections.abc import Callable
from typing import Any

from farmcore.wire.failures import BINDING
from farmcore.wire.messages import Spec


def bind(fn: Callable[..., Any], spec: Spec, common: dict[str, Any]) -> Callable[[Any], Any]:
    """The call is compiled, as in `lambda item: fn(item[0], b=item[1], k=common_0)`: `*` and `**` cost far more."""
    n_named = spec.n_positional + len(spec.keywords)
    n_columns = n_named + (spec.style == "rows")
    if spec.n_positional == n_columns == 1 and not common:
        return fn
    cells = ["item"] if n_columns == 1 else [f"item[{place}]" for place in range(n_columns)]
    shared = {f"common_{place}": value for place, value in enumerate(common.values())}
    names = [*spec.keywords, *common]
    arguments = cells[: spec.n_positional] + [f"**{cell}" for cell in cells[n_named:]]
    for place, value in enumerate([*cells[spec.n_positional : n_named], *shared]):
        name = names[place]
        arguments.append(f"{name}={value}" if _is_plain(name) else f"**{{names[{place}]: {value}}}")
    code = compile(f"lambda item: fn({', '.join(arguments)})", BINDING, "eval")
    return eval(code, {"fn": fn, "names": names, **shared})  # type: ignore[no-any-return]


def _is_plain(name: str) -> bool:
    """Only such a name is written into the code. Python would normalise one that is not ASCII."""
    is_word = type(name) is str and name.isascii() and name.isidentifier()
    return is_word and not keyword.iskeyword(name) and name != "__debug__"
