"""The sending side of code shipping: which modules are the user's own, and their source as it was imported."""

import os
import re
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import find_spec, resolve_name
from itertools import accumulate
from types import CodeType, FunctionType, ModuleType
from typing import Any

from farmcore.wire.importer import IMPORTER, Bundle, Source

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
OUR_PACKAGES = {
    "farmcore",
    "prefect_hpcfarm",
    "airflow_provider_hpcfarm",
    "snakemake_executor_plugin_hpcfarm",
}
_NO_PARENT = KeyError, ModuleNotFoundError
"""What Python 3.14 and 3.15 raise for a namespace package within a package that is not imported."""
_IMPORT = re.compile(rb"\bfrom[ \t]+([\w.]+)[ \t]+import[ \t]*(\([^)]*|.*)|\bimport[ \t]+([\w., \t]+)")


def is_own_path(path: str) -> bool:
    return not (path + os.sep).startswith(_STANDARD_LIBRARY) and not re.search(
        r"/(site|dist)-packages\b", path
    )


def _is_own(name: str, spec: ModuleSpec | None) -> bool:
    if not isinstance(spec, ModuleSpec) or spec.name != name or name.partition(".")[0] in OUR_PACKAGES:
        return False
    return bool(spec.origin and spec.origin.endswith(".py") and is_own_path(spec.origin))


def _spec_of(module: object) -> ModuleSpec | None:
    """Without waking a lazy module."""
    return (
        object.__getattribute__(module, "__dict__").get("__spec__")
        if issubclass(type(module), ModuleType)
        else None
    )


def _locate(name: str) -> ModuleSpec | None:
    parent, _, last = name.rpartition(".")
    if name in sys.modules:
        return _spec_of(sys.modules[name])
    if not parent:
        return find_spec(name)
    folders = getattr(_locate(parent), "submodule_search_locations", None)
    # By its last name alone: a namespace package would look for its parent among the loaded modules.
    return PathFinder.find_spec(last, folders) if folders else None


def own_module_file(name: str) -> str | None:
    """The file of a module that is the user's own, and so travels as source. Nothing is imported to find it."""
    spec = _locate(name)
    is_own = isinstance(spec, ModuleSpec) and _is_own(name if name in sys.modules else spec.name, spec)
    return spec.origin if spec and is_own and name.partition(".")[0] not in OUR_PACKAGES else None


def lineage(name: str) -> Iterator[str]:
    """All that importing this loads: "a.b" gives "a" and "a.b"."""
    return accumulate(name.split("."), "{}.{}".format)


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """This code, and that of the functions and classes within it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def _imported_names(text: bytes, package: str) -> Iterator[str]:
    """Every name that the source may import. One too many does no harm."""
    for base, members, plain in _IMPORT.findall(text):
        words = re.findall(r"[\w.]+", (members or plain).decode("latin-1"))
        with suppress(ImportError):
            prefix = resolve_name(base.decode(), package) + "." if base else ""
            yield from (prefix + word for word in words)


def _stamp(path: str) -> tuple[int, int] | None:
    with suppress(OSError):
        found = os.stat(path)
        return found.st_mtime_ns, found.st_size
    return None


class OwnModules:
    """Keeps the source of each own module from when it was first seen, until it is reloaded."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._sources: dict[str, Source] = {}
        self._loaded: dict[str, tuple[dict[str, Any], ModuleSpec]] = {}
        self._unloaded: dict[str, tuple[int, int] | None] = {}  # only imported inside a function so far
        self._wanted: set[str] = set()
        self._differs: dict[str, bool] = {}
        self._seen: tuple[int, list[str]] = 0, []
        self.epoch = 0
        self.bundle = Bundle({}, [])

    def refresh(self, imports: Iterable[str] = ()) -> None:
        """Bring `bundle` up to date, with the own modules among `imports`. Quick when nothing has changed."""
        with self._lock:
            if self._wanted.issuperset(imports) and self._is_current():
                return
            self._wanted.update(imports)
            self._seen = len(sys.modules), sys.path[:]
            self._loaded = {
                name: found for name, found in self._loaded.items() if self._is_loaded(name, found[1])
            }
            for name, module in sys.modules.copy().items():
                if name not in self._loaded and _is_own(name, spec := _spec_of(module)) and spec:
                    self._loaded[name] = vars(module), spec
                    self._differs.pop(name, None)
                    self._read(name, spec)
            self._find_unloaded()
            folders = [os.path.abspath(folder) for folder in sys.path if isinstance(folder, str)]
            bundle = Bundle(self._with_parents(), list(filter(is_own_path, folders)))
            if bundle != self.bundle:
                self.bundle = bundle

    def _is_current(self) -> bool:
        if self._seen != (len(sys.modules), sys.path):
            return False
        for name, (namespace, spec) in self._loaded.items():  # a reload makes a new spec
            if (
                getattr(sys.modules.get(name), "__dict__", None) is not namespace
                or namespace["__spec__"] is not spec
            ):
                return False
        return all(_stamp(self._sources[name].path) == stamp for name, stamp in self._unloaded.items())

    @staticmethod
    def _is_loaded(name: str, spec: ModuleSpec) -> bool:
        return _spec_of(sys.modules.get(name)) is spec

    def _read(self, name: str, spec: ModuleSpec) -> None:
        if spec.loader is IMPORTER:  # type: ignore[comparison-overlap]
            source = IMPORTER.sources[name]
        else:
            try:
                with open(str(spec.origin), "rb") as file:
                    text = file.read()
            except OSError:  # deleted since, or in an archive: its functions will go by value
                return
            locations = spec.submodule_search_locations
            source = Source(os.path.abspath(file.name), text, None if locations is None else list(locations))
        old = self._sources.get(name)
        if old != source:
            self.epoch += old is not None
            self._sources[name] = source
            self._wanted.update(_imported_names(source.text, spec.parent or ""))

    def _find_unloaded(self) -> None:
        self._unloaded = {}
        paths: dict[str, list[str] | None] = {"": sys.path}

        def package_path(name: str) -> list[str] | None:
            if name not in paths:
                paths[name] = None
                if name in sys.modules:
                    found = getattr(_spec_of(sys.modules[name]), "submodule_search_locations", None)
                elif name.partition(".")[0] in sys.stdlib_module_names:
                    found = None
                else:
                    found = self._find(name, package_path(name.rpartition(".")[0]))
                with suppress(*_NO_PARENT):
                    paths[name] = [folder for folder in found or () if is_own_path(folder)]
            return paths[name]

        while todo := self._wanted.difference(paths):
            for name in todo:
                package_path(name)

    def _find(self, name: str, path: list[str] | None) -> Iterable[str] | None:
        """Ship this module if it is an own one. Returns its path, if it is a package."""
        try:
            spec = IMPORTER.find_spec(name) or (PathFinder.find_spec(name, path) if path else None)
        except _NO_PARENT:
            return [os.path.join(folder, name.rpartition(".")[2]) for folder in path or ()]
        if spec and _is_own(name, spec):
            stamp = _stamp(str(spec.origin))
            self._read(name, spec)
            if name in self._sources:
                self._unloaded[name] = stamp
        return spec.submodule_search_locations if spec else None

    def _with_parents(self) -> dict[str, Source]:
        """The sources, and an empty one for each namespace package above them."""
        sources = {name: self._sources[name] for name in sorted(self._sources)}
        for name in list(sources):
            folder = os.path.dirname(sources[name].path.removesuffix("/__init__.py"))
            while (name := name.rpartition(".")[0]) and name not in sources:
                parent = sys.modules.get(name)
                if not getattr(parent, "__file__", None):
                    sources[name] = Source("", b"", list(getattr(parent, "__path__", [folder])))
                folder = os.path.dirname(folder)
        return sources

    def namespace(self, name: str | None) -> dict[str, Any] | None:
        """The globals of this module, if it is an own one."""
        found = self._loaded.get(name or "")
        return found[0] if found else None

    def goes_by_value(self, obj: Any) -> bool:
        """Whether this function or class is of an own module that its source would not rebuild."""
        name = getattr(obj, "__module__", None)
        if name not in self._loaded:
            return False
        with self._lock:
            if name not in self._differs:
                self._differs[name] = not self._matches_source(name)
            return self._differs[name]

    def _matches_source(self, name: str) -> bool:
        namespace, spec = self._loaded[name]
        source = self._sources.get(name)
        if source is None or not (type(spec.loader) is SourceFileLoader or spec.loader is IMPORTER):  # type: ignore[comparison-overlap]
            return False
        try:
            compiled = set(nested_code(compile(source.text, source.path, "exec", dont_inherit=True)))
        except SyntaxError:  # edited since it was imported
            return False
        members = list(namespace.values())
        members += [member for cls in members if issubclass(type(cls), type) for member in vars(cls).values()]
        codes = (member.__code__ for member in members if type(member) is FunctionType)
        return all(code in compiled for code in codes if code.co_filename == spec.origin)


OWN_MODULES = OwnModules()
