"""The receiving side of code shipping: the user's own modules are imported from their shipped source."""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from importlib.util import decode_source
from types import ModuleType
from typing import NamedTuple


class Source(NamedTuple):
    path: str
    """Where the sender has it, so that `__file__` finds data beside it wherever the files are shared."""
    text: bytes
    package_path: list[str] | None


class Bundle(NamedTuple):
    sources: dict[str, Source]
    sys_path: list[str]
    """The sender's own folders, for whatever the sources do not reveal that they import."""


class Importer:
    """A finder and loader for `sys.meta_path`."""

    def __init__(self) -> None:
        self.sources: dict[str, Source] = {}

    def install(self, bundle: Bundle) -> None:
        self.sources.update(bundle.sources)
        sys.path += [folder for folder in bundle.sys_path if folder not in sys.path]
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        source = self.sources.get(name)
        if source is None:
            return None
        spec = ModuleSpec(name, self, origin=source.path or None)  # type: ignore[arg-type]
        spec.has_location = bool(source.path)
        spec.submodule_search_locations = source.package_path
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        source = self.sources[module.__spec__.name]
        exec(compile(source.text, source.path, "exec", dont_inherit=True), vars(module))

    def get_source(self, name: str) -> str:
        """Gives tracebacks their lines."""
        return decode_source(self.sources[name].text)


IMPORTER = Importer()
