"""What travels in the place of an object that pickle would refuse, spoil or be slow on."""

import functools
import marshal
import pickle
import sys
from collections.abc import Callable
from types import CodeType
from typing import Any

import cloudpickle

type Reduced = tuple[Callable[..., Any], tuple[Any, ...], *tuple[Any, ...]]


class Loads:
    """Its pickle loads as `make(*arguments)`."""

    def __init__(self, make: Callable[..., object], *arguments: object) -> None:
        self._reduced = make, arguments

    def __reduce__(self) -> Reduced:
        return self._reduced


def is_sent_by_value(module: str) -> bool:
    return module == "__main__" or module in cloudpickle.list_registry_pickle_by_value()


def reduce_code(code: CodeType) -> Reduced:
    """cloudpickle leaves out the file's name, which tracebacks need.

    Marshal's later versions write the same code differently from time to time, and this one knows no slice.
    """
    bare = code.replace(co_consts=(None,) * len(code.co_consts))
    return make_code, (marshal.dumps(bare, 2), code.co_consts)


def make_code(bare: bytes, constants: tuple[object, ...]) -> object:
    return marshal.loads(bare).replace(co_consts=constants)


def empty_cache(fn: Callable[..., Any], parameters: dict[str, Any]) -> object:
    return functools.lru_cache(**parameters)(fn)


def _reduce_generator(generator: object) -> Reduced | None:
    """A copy, as in `from random import gauss`, would repeat its draws in every slot."""
    for module in ("random", "numpy.random"):
        if module in sys.modules and generator is _shared_generator(module):
            return _shared_generator, (module,)
    return None


def _shared_generator(module: str) -> object:
    """The generator behind the functions of `random` or `numpy.random`."""
    __import__(module)
    return sys.modules[module].random.__self__


def _reduce_sentinel(sentinel: Any) -> Reduced | None:
    if sentinel.__module__ != "__main__":
        return None
    pickle.dumps(sentinel)  # raises unless the script has it under its name
    return _sentinel_of_script, (type(sentinel), sentinel.__name__)


def _sentinel_of_script(kind: type, name: str) -> object:
    """In a slot it is made at first sight, and put where it stands at home."""
    script = vars(sys.modules["__main__"])
    if type(script.get(name)) is not kind:
        script[name] = kind(name)
        script[name].__module__ = "__main__"
    return script[name]


REDUCERS: dict[tuple[str, str], Callable[[Any], Reduced | None]] = {
    ("random", "Random"): _reduce_generator,
    ("numpy.random.mtrand", "RandomState"): _reduce_generator,
    ("builtins", "sentinel"): _reduce_sentinel,
    ("functools", "partialmethod"): lambda method: (object.__new__, (type(method),), vars(method)),
    # As in the cache of a `singledispatch` function.
    ("weakref", "WeakKeyDictionary"): lambda table: (type(table), (dict(table),)),
    # NumPy's own way takes several times as long.
    **dict.fromkeys([("numpy", "float64"), ("numpy", "float32")], lambda x: (type(x), (float(x),))),
    **dict.fromkeys([("numpy", "int64"), ("numpy", "int32")], lambda x: (type(x), (int(x),))),
}
"""By the module and name of the type, which need not be imported. None leaves an object to pickle."""
