"""Hashes of code and data that are the same in every process that builds the same things.

Pickles will not do: they hold paths, line numbers, the order of sets and which equal objects are shared.
Here a value is hashed by its content, the user's own code by what it does and reaches, and installed code by
its name. Where it cannot be told what code reaches, more counts: a refusal is better than a stale result.
"""

import hashlib
import marshal
import operator
import re
import sys
import types
from collections.abc import Sequence
from itertools import chain
from typing import Any

from farmcore.runs import bytecode, lazy, sources
from farmcore.runs.arrays import array_parts, stacked
from farmcore.runs.ingredients import find_named, hints_of, ingredients, is_library_wrapper, record_columns
from farmcore.wire.modules import lineage

_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
_PLAIN = _ATOMS | {list, tuple}
_BATCH = 4096
_MARSHAL_VERSION = 2  # the last that does not tell shared or interned objects from equal ones
_SHORT = 256
_METHODS = (types.FunctionType, classmethod, staticmethod, property)
_CLASS_DATA = (
    *("_member_map_", "__pydantic_fields__", "__struct_defaults__", "__required_keys__"),
    *("__match_args__", "__orig_bases__", "__type_params__"),
)
_PLACES = ("__file__", "__name__")
_REFLECTIVE = ("globals", "eval", "exec")
_HINT_READERS = {"__annotations__", "__annotate__", "get_annotations", "get_type_hints", "signature"}


def _public_home(module: str) -> str:
    """Without the private submodules, between which a package's versions move things."""
    return module.partition("._")[0]


def _hash(*pieces: bytes) -> bytes:
    return hashlib.sha256(marshal.dumps(pieces, _MARSHAL_VERSION)).digest()


def _is_plain(batch: Sequence[Any]) -> bool:
    """Whether this is small atoms in shallow lists and tuples, which marshal can write at C speed."""
    room = _SHORT * len(batch)
    for _ in range(4):
        kinds = set(map(type, batch))
        if kinds <= {int, float}:
            return True
        if not kinds <= _PLAIN or (room := room - sum(map(operator.length_hint, batch))) < 0:
            return False
        if kinds <= _ATOMS:
            return True
        batch = list(chain.from_iterable(item for item in batch if type(item) not in _ATOMS))
    return False


def _methods_by_name(member: tuple[str, object]) -> str:
    """The order of a class's data may count, as that of any dict."""
    return member[0] if isinstance(member[1], _METHODS) else ""


def _finds_code(value: object, attributes: list[str]) -> bool:
    """Whether a global, under whatever name, is `sys.modules` or one of the finders."""
    if isinstance(value, types.FunctionType | types.BuiltinFunctionType):
        return value.__name__ in bytecode.FINDERS
    return value is sys and attributes[:1] == ["modules"]


def _is_content(name: str, member: object) -> bool:
    """Python and libraries keep caches, addresses and line numbers in classes, under names like _x_ and __x__."""
    if name in ("__annotate__", "__annotate_func__"):
        return False
    if not name[0] == name[-1] == "_" or isinstance(member, _METHODS) or is_library_wrapper(member):
        return True
    return type(member) is str and name != "__doc__"


def _closure(fn: types.FunctionType) -> list[object]:
    """A hint within a class closes over the class's namespace, with its caches. The class counts apart."""
    cells = zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True)
    return [cell for name, cell in cells if name != "__classdict__"]


def fingerprint(*objects: object) -> str:
    return Fingerprint(objects).digest


class Fingerprint:
    """The hash of one object, and of its named parts, by which a message can say what changed."""

    def __init__(self, subject: object) -> None:
        self.classes: dict[tuple[str, str], list[type]] = {}
        """The user's classes that the subject reaches, by module and qualified name."""
        self._known: dict[int, tuple[bytes, object]] = {}  # holding the object keeps its id from reuse
        self._depth = 0
        self._noted: set[object] = set()
        self._waiting: list[tuple[str, object]] = []
        self._homes: set[str] = set()  # the modules of the user's functions and classes
        self._is_opaque = False  # an object hides its state
        self._hinted: list[types.FunctionType] = []  # their annotations count only if something reads such
        self._reads_hints = False

        top = self._of(subject)
        if type(subject) is dict and len(subject) <= _SHORT:
            self._waiting += [(key, value) for key, value in subject.items() if isinstance(key, str)]
        elif isinstance(subject, types.FunctionType):
            self._waiting.append((subject.__qualname__, subject))
        found: dict[str, set[bytes]] = {}
        while self._waiting or self._widen():
            name, value = self._waiting.pop()
            found.setdefault(name, set()).add(self._of(value))
        self.parts = {name: _hash(*sorted(found[name])).hex()[:16] for name in sorted(found)}
        self.digest = _hash(top, self._of(self.parts)).hex()

    def _widen(self) -> bool:
        """Add what counts because of something that was met on the way. False if there is no more."""
        if self._is_opaque:  # a slot makes such an object by importing its module
            for home in self._homes - {"__main__"}:
                self._reach_source(home)
        while self._reads_hints and self._hinted:
            self._reach_hints(self._hinted.pop())
        return bool(self._waiting)

    def _later(self, key: object, name: str, value: object) -> None:
        """Make `value` a part of its own. Code refers to such parts by name, so it may do so in circles."""
        if key not in self._noted:
            self._noted.add(key)
            self._waiting.append((name, value))

    def _of(self, value: Any) -> bytes:
        if type(value) in _ATOMS and operator.length_hint(value) < _SHORT:
            return marshal.dumps(value, _MARSHAL_VERSION)
        if known := self._known.get(id(value)):
            return known[0]
        self._depth += 1
        self._known[id(value)] = (b"ancestor %d" % self._depth, value)
        digest = self._content(value)
        self._known[id(value)] = (digest, value)
        self._depth -= 1
        return digest

    def _all(self, *values: Any) -> bytes:
        return _hash(*map(self._of, values))

    def _content(self, value: Any) -> bytes:
        kind = type(value)
        if kind is str or kind is bytes:
            data = value.encode(errors="surrogatepass") if kind is str else value
            return _hash(kind.__name__.encode(), hashlib.sha256(data).digest())
        if kind is list or kind is tuple:
            return self._sequence(kind.__name__, value)
        if kind is dict or kind is types.MappingProxyType:
            return self._sequence("dict", [*value, *value.values()])
        if isinstance(value, set | frozenset):
            return _hash(self._all(kind, getattr(value, "__dict__", None)), *sorted(map(self._of, value)))
        if isinstance(value, type):
            return self._class(value)
        if kind is types.FunctionType:
            return self._function(value)
        if isinstance(value, types.ModuleType):
            return self._module(value)
        if kind is lazy.Unloaded:
            for name in lineage(value.name):
                self._reach_source(name)
            return self._all("installed", value.name)
        if (parts := array_parts(value)) is not None:
            return self._all(*parts)
        made_of = ingredients(value)
        self._is_opaque |= made_of is None
        return self._all(kind, *made_of or ())

    def _sequence(self, tag: str, items: list[Any] | tuple[Any, ...]) -> bytes:
        digest = hashlib.sha256(tag.encode())
        for start in range(0, len(items), _BATCH):
            digest.update(self._batch(items[start : start + _BATCH]))
        return digest.digest()

    def _batch(self, batch: Sequence[Any], depth: int = 3) -> bytes:
        """`depth` ends the descent into records that refer to each other."""
        if _is_plain(batch):
            return marshal.dumps(list(batch), _MARSHAL_VERSION)
        if depth and (columns := record_columns(batch)):
            return _hash(self._of(type(batch[0])), *(self._batch(column, depth - 1) for column in columns))
        return self._all(*(stacked(batch) or batch))

    def _class(self, cls: type) -> bytes:
        if not isinstance(vars(cls).get("__module__", ""), str):  # as in the type of Cython's functions
            return self._all("installed", cls.__qualname__)
        if not sources.is_own(cls.__module__):
            return self._all("installed", _public_home(cls.__module__), cls.__qualname__)
        self._homes.add(cls.__module__)
        namesakes = self.classes.setdefault((cls.__module__, cls.__qualname__), [])
        namesakes.append(cls)
        place = (cls.__module__, cls.__qualname__, len(namesakes))
        members = sorted(vars(cls).items(), key=_methods_by_name)
        body = {name: member for name, member in members if _is_content(name, member)}
        body |= {name: getattr(cls, name) for name in _CLASS_DATA if hasattr(cls, name)}
        body["__annotations__"] = hints_of(cls)
        self._later(id(cls), cls.__qualname__, (place, type(cls), cls.__bases__, body))
        return self._all("class", place)

    def _module(self, module: types.ModuleType) -> bytes:
        if not sources.is_own(module.__name__):
            return self._all("installed", module.__name__)
        self._later(id(module), f"module {module.__name__}", lazy.members(module))
        return self._all("module", module.__name__)

    def _function(self, fn: types.FunctionType) -> bytes:
        home = fn.__globals__.get("__name__", "")
        if sources.is_own(home):
            self._homes.add(home)
            self._reach_globals(fn)
            self._reach_imports(fn.__code__, home, fn.__globals__.get("__package__"))
            self._reach_loaded(fn)
            self._hinted.append(fn)
            self._reads_hints |= not _HINT_READERS.isdisjoint(bytecode.names_and_texts(fn.__code__)[0])
            body: object = (home, fn.__name__, bytecode.outline(fn.__code__))
        elif not sources.is_own(fn.__module__) and find_named(fn.__module__, fn.__qualname__) is fn:
            return self._all("installed", _public_home(fn.__module__), fn.__qualname__)
        elif fn.__code__.co_filename.startswith("<"):  # compiled from text, such as a formula
            body = (home, bytecode.outline(fn.__code__))
        else:  # made by a library, such as a decorator's wrapper: what it closes over is the user's
            body = (home, fn.__code__.co_qualname)
        if "__wrapped__" in vars(fn) and not sources.is_own(home):  # a library may check or convert arguments
            self._reach_hints(fn)
        return self._all(body, fn.__defaults__, fn.__kwdefaults__, _closure(fn), vars(fn))

    def _reach_hints(self, fn: types.FunctionType) -> None:
        if hints := hints_of(fn):
            self._later((id(fn), "hints"), f"annotations of {fn.__qualname__}", hints)

    def _reach_globals(self, fn: types.FunctionType) -> None:
        home = fn.__globals__.get("__name__", "")
        for name, *attributes in bytecode.global_names(fn.__code__):
            if name in _REFLECTIVE and home != "__main__":  # of a script, only what is named travels
                self._of(sys.modules.get(home))
            if name not in fn.__globals__ or name in _PLACES:
                continue
            value = lazy.resolved(fn.__globals__[name])
            for attribute in attributes:
                is_own_module = isinstance(value, types.ModuleType) and sources.is_own(value.__name__)
                if not is_own_module or not (found := lazy.members(value, [attribute])):
                    break
                name, value = f"{name}.{attribute}", None if attribute in _PLACES else found[attribute]
            if _finds_code(value, attributes):
                self._reach_importable(fn.__code__, home)
            label = f"{name} as used by {fn.__qualname__}"
            self._later((id(fn.__globals__), label), label, (home, value))

    def _reach_loaded(self, fn: types.FunctionType) -> None:
        """The script may have set values in a module that the function imports, and calls get those."""
        used = bytecode.names_and_texts(fn.__code__)[0].difference(_PLACES)
        for home in bytecode.imported_names(fn.__code__, fn.__globals__.get("__package__")):
            if (module := lazy.loaded(home)) and sources.is_own(home):
                for name, value in lazy.members(module, used).items():
                    if not isinstance(value, types.ModuleType):
                        self._later((home, name), f"{home}.{name}", value)

    def _reach_imports(self, code: types.CodeType, home: str, package: str | None) -> None:
        """A module that a function imports may not be loaded here, so all of its source counts."""
        for name in bytecode.imported_names(code, package):
            self._reach_source(name)
        if bytecode.FINDERS & bytecode.names_and_texts(code)[0]:
            self._reach_importable(code, home)

    def _reach_source(self, name: str) -> None:
        if name not in self._noted and (found := sources.own_module_code(name)):
            code, package = found
            self._later(name, f"module {name}", bytecode.outline(code))
            self._reach_imports(code, name, package)

    def _reach_importable(self, code: types.CodeType, home: str) -> None:
        """Which module the code will look up is not known, so each that it could find counts."""
        mentioned = re.findall(r"\w+", " ".join(bytecode.names_and_texts(code)[1]))
        for name, digest in sources.importable(home, mentioned):
            self._later((name, digest), f"module {name}, which it could look up", digest)
