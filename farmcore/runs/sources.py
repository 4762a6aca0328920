"""The user's own modules and their source, found without importing anything."""

import contextlib
import hashlib
import os
import sys
from collections.abc import Collection, Iterator
from pathlib import Path
from types import CodeType

from farmcore.wire.importer import IMPORTER
from farmcore.wire.modules import OUR_PACKAGES, is_own_path, own_module_file


def is_own(module_name: str | None) -> bool:
    """Whether this module is the user's, and neither an installed package nor part of Python."""
    module = sys.modules.get(module_name or "")
    if module is None or module_name == "__main__":
        return True
    if (package := module.__name__.partition(".")[0]) in OUR_PACKAGES:
        return False
    file = vars(module).get("__file__") or next(iter(vars(module).get("__path__", ())), None)
    return is_own_path(file) if file else package not in sys.stdlib_module_names


def own_module_code(name: str) -> tuple[CodeType, str] | None:
    """The code and package of one of the user's modules."""
    if not (file := own_module_file(name)):
        return None
    shipped = IMPORTER.sources.get(name)  # its file may be on another host
    code = compile(shipped.text if shipped else Path(file).read_bytes(), file, "exec", dont_inherit=True)
    return code, name if Path(file).stem == "__init__" else name.rpartition(".")[0]


def importable(home: str, mentioned: Collection[str]) -> Iterator[tuple[str, bytes]]:
    """The name and hash of each module of the user's that code in `home` could import, but for the script."""
    package = home.partition(".")[0]
    roots = [("", folder or ".") for folder in sys.path if isinstance(folder, str)]
    roots += [(f"{package}.", folder) for folder in getattr(sys.modules.get(package), "__path__", ())]
    script = os.path.realpath(getattr(sys.modules["__main__"], "__file__", None) or "")
    seen = {script}
    for prefix, root in roots:
        for name, path in _modules_in(root, prefix, mentioned, seen):
            with contextlib.suppress(OSError):  # what cannot be read cannot be imported
                yield name, hashlib.sha256(path.read_bytes()).digest()
    # These came from another host.
    yield from ((name, hashlib.sha256(source.text).digest()) for name, source in IMPORTER.sources.items())


def _modules_in(
    folder: str, prefix: str, mentioned: Collection[str], seen: set[str]
) -> Iterator[tuple[str, Path]]:
    """Any folder is a package. The search ends at one without Python files, unless the code mentions it."""
    real = os.path.realpath(folder)
    if real in seen or not is_own_path(real) or prefix.partition(".")[0] in OUR_PACKAGES:
        return
    seen.add(real)
    _, folders, files = next(os.walk(real), ("", [], []))
    paths = [Path(real, name) for name in files if name.endswith(".py")]
    yield from ((prefix + path.stem, path) for path in paths if str(path) not in seen)
    if paths or not prefix or os.path.basename(folder) in mentioned:
        for name in sorted(filter(str.isidentifier, folders)):
            yield from _modules_in(os.path.join(real, name), f"{prefix}{name}.", mentioned, seen)
