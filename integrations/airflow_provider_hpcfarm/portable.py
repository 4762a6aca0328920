"""Making the user's code fit for nodes that have no Airflow, or naming what stands in the way.

The core ships the user's modules as source, for the nodes to import. A module that imports Airflow, as every
DAG file does, cannot be imported there, so its functions and classes travel by value: one by one, each with
the globals that it uses.
"""

import contextlib
import dis
import os
import pickle
import sys
from annotationlib import ForwardRef
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, TypeAliasType, TypeVar

import cloudpickle
from airflow.sdk import conf

from airflow_provider_hpcfarm import imports
from farmcore import nested_code, own_module_file

_DAG_MODULE = "unusual_prefix_"
_SKIPPED = (str, ())
_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")


class NeedsAirflow(ValueError):
    """Something that should run on the cluster cannot do without Airflow."""


@contextlib.contextmanager
def portable(subjects: Mapping[str, object]) -> Iterator[None]:
    """Within this block the named subjects pickle in a form that loads without Airflow."""
    names = {name for name in list(sys.modules) if name.startswith(_DAG_MODULE) or _is_own(name)}
    by_value = {name for name in names if name.startswith(_DAG_MODULE) or imports.way_to_airflow(name)}
    seen: dict[int, object] = {}
    for name, subject in subjects.items():
        _Inspector(name, names, seen).inspect(subject)
    with contextlib.ExitStack() as stack:
        for name in by_value - cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(sys.modules[name])
            stack.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
        # All loaded modules of the user's are shipped, and Airflow's configuration may hold secrets.
        hidden = {name: sys.modules.pop(name) for name in _configuration(names, seen.values())}
        stack.callback(sys.modules.update, hidden)
        yield


def _is_own(module: str) -> bool:
    """Airflow itself may be installed from a clone."""
    return not imports.is_airflow(module) and own_module_file(module) is not None


def _configuration(own: set[str], reached: Iterable[Any]) -> set[str]:
    """Airflow's local settings, and the modules of its config and plugins folders that the work does not use."""
    home = Path(os.environ.get("AIRFLOW_HOME", "~/airflow")).expanduser()
    folders = {(home / name).resolve() for name in ("config", conf.get("core", "plugins_folder"))}
    homes = (code.__name__ if isinstance(code, ModuleType) else code.__module__ for code in reached)
    used = {str(name).partition(".")[0] for name in homes}
    return (sys.modules.keys() & {"airflow_local_settings"}) | {
        name
        for name in own
        if not name.startswith(_DAG_MODULE)
        and name.partition(".")[0] not in used
        and folders.intersection(Path(str(sys.modules[name].__file__)).resolve().parents)
    }


class _Nowhere:
    def write(self, data: object) -> None:
        pass


class _Inspector(cloudpickle.Pickler):  # type: ignore[misc]
    """Walks all that an object would take along. `where` says how it was reached."""

    def __init__(self, where: str, own: set[str], seen: dict[int, object]) -> None:
        self.dispatch_table = dict(cloudpickle.Pickler.dispatch_table)  # a ChainMap is slow
        super().__init__(_Nowhere(), pickle.HIGHEST_PROTOCOL)
        self._where, self._own, self._seen = where, own, seen
        self._harmless: set[type] = set()

    def inspect(self, subject: object) -> None:
        try:
            self.dump(subject)
        except NeedsAirflow:
            raise
        except Exception:  # it may not need to travel; if it does, the core says why it cannot
            return

    def _follow(self, where: str, subject: object) -> None:
        _Inspector(where, self._own, self._seen).inspect(subject)

    def _refuse(self, problem: str, remedy: str) -> None:
        raise NeedsAirflow(f"{self._where} {problem}, and the cluster's nodes run without Airflow. {remedy}")

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) in self._harmless:
            return NotImplemented
        if isinstance(obj, ModuleType):
            self._check_module(obj.__name__)
            self._seen[id(obj)] = obj
            return _SKIPPED
        is_code = isinstance(obj, type | FunctionType)
        named = obj if is_code else type(obj)
        if imports.is_airflow(named.__module__ or ""):
            remedy = "Use it in the DAG and pass the plain value in op_kwargs or the items."
            if hasattr(type(obj), "_airflow_is_task_decorator"):
                remedy = "That is a task: call the plain function, which is its `.function`."
            self._refuse(f"holds Airflow's {named.__qualname__} (from {named.__module__})", remedy)
        if is_code:
            return self._reduce_code(obj)
        if isinstance(obj, TypeAliasType | TypeVar | ForwardRef):  # pickle would not look inside
            if id(obj) not in self._seen:
                self._seen[id(obj)] = obj
                for part in ("__value__", "__bound__", "__constraints__"):
                    self._follow(self._where, _evaluated(obj, part))
            return _SKIPPED
        if hasattr(type(obj), "cache_info"):
            self._follow(self._where, obj.__wrapped__)
            return _SKIPPED
        self._harmless.add(type(obj))
        return NotImplemented

    def _check_module(self, name: str) -> None:
        if way := imports.way_to_airflow(name):
            self._refuse(
                f"is the module {', which imports '.join(way)}",
                "Import the functions by name, with `from ... import ...` at the top of the file.",
            )

    def _reduce_code(self, code: Any) -> Any:
        home = code.__globals__.get("__name__") if isinstance(code, FunctionType) else code.__module__
        if self._own.isdisjoint((home, code.__module__)):  # these differ in a library's wrapper
            return super().reducer_override(code)
        if id(code) not in self._seen:
            self._seen[id(code)] = code
            parts = self._function_parts(code) if isinstance(code, FunctionType) else _class_parts(code)
            for where, part in parts:
                self._follow(where, part)
        return _SKIPPED

    def _function_parts(self, fn: FunctionType) -> Iterator[tuple[str, object]]:
        name = fn.__qualname__
        steps = [step for code in nested_code(fn.__code__) for step in dis.get_instructions(code)]
        has_imports = any(step.opname == "IMPORT_NAME" for step in steps)
        for module in imports.imports_inside(fn) if has_imports else ():
            if way := imports.way_to_airflow(module):
                raise NeedsAirflow(
                    f"{name} imports {', which imports '.join(way)}, and the cluster's nodes run without "
                    "Airflow. Move the import to the top of the file, and use only plain functions from it."
                )
        attributes = {step.argval for step in steps if step.opname == "LOAD_ATTR"}
        for used in sorted({step.argval for step in steps if step.opname in _GLOBAL_LOADS}):
            value = fn.__globals__.get(used)
            yield f"{used!r}, which {name} uses,", value
            if isinstance(value, ModuleType) and value.__name__ in self._own:
                for attribute in sorted(attributes & vars(value).keys()):
                    yield f"'{used}.{attribute}', which {name} uses,", vars(value)[attribute]
        for used, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
            yield f"{used!r}, which {name} uses,", cell
        yield f"A default argument of {name}", (fn.__defaults__, fn.__kwdefaults__)
        yield f"An annotation of {name}", _evaluated(fn, "__annotations__")
        yield f"An attribute of {name}", vars(fn)


def _evaluated(owner: object, hints: str) -> object:
    """None for hints that name what does not exist, as under `if TYPE_CHECKING`. Such travel as text."""
    try:
        return getattr(owner, hints)
    except Exception:
        return None


def _class_parts(cls: type) -> Iterator[tuple[str, object]]:
    yield f"A base of class {cls.__qualname__}", cls.__bases__
    yield f"An annotation of class {cls.__qualname__}", _evaluated(cls, "__annotations__")
    for name, member in vars(cls).items():
        if name != "__annotate_func__":
            yield f"{cls.__qualname__}.{name}", member
