"""Which of the user's code needs Airflow, judged by its source."""

import ast
import inspect
from collections.abc import Iterator
from importlib.util import resolve_name
from pathlib import Path
from types import FunctionType

from farmcore import own_module_file

_CATCH_IMPORT_ERRORS = {"ImportError", "ModuleNotFoundError", "Exception"}


def is_airflow(module: str) -> bool:
    return module.partition(".")[0] in ("airflow", "airflow_provider_hpcfarm")


def _imports(node: ast.AST, package: str, in_functions: bool) -> Iterator[str]:
    """The modules, and possible modules, without which this code fails."""
    match node:
        case ast.Import():
            yield from (alias.name for alias in node.names)
        case ast.ImportFrom() if package or not node.level:
            base = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{alias.name}" for alias in node.names)
        case ast.FunctionDef() | ast.AsyncFunctionDef() if not in_functions:
            pass
        case ast.If() if "TYPE_CHECKING" in ast.unparse(node.test) or "__main__" in ast.unparse(node.test):
            pass
        case ast.Try() | ast.TryStar() if any(map(_catches_import_errors, node.handlers)):
            pass
        case ast.stmt() | ast.Module() | ast.match_case():
            for child in ast.iter_child_nodes(node):
                yield from _imports(child, package, in_functions)


def _catches_import_errors(handler: ast.ExceptHandler) -> bool:
    names = {node.id for node in ast.walk(handler.type or handler) if isinstance(node, ast.Name)}
    return handler.type is None or bool(names & _CATCH_IMPORT_ERRORS)


def way_to_airflow(module: str, seen: set[str] | None = None) -> list[str]:
    """The chain of imports by which importing this name loads Airflow; empty if it does not."""
    if is_airflow(module):
        return [module]
    seen = set() if seen is None else seen
    parts = module.split(".")
    for name in (".".join(parts[:n]) for n in range(1, len(parts) + 1)):
        if name in seen:
            continue
        seen.add(name)
        for imported in _top_level_imports(name):
            if way := way_to_airflow(imported, seen):
                return [name, *way]
    return []


def _top_level_imports(module: str) -> list[str]:
    if not (file := own_module_file(module)):
        return []
    try:
        tree = ast.parse(Path(file).read_bytes())
    except OSError, SyntaxError:  # it cannot be imported here either, which is the error to see
        return []
    package = module if Path(file).stem == "__init__" else module.rpartition(".")[0]
    return list(_imports(tree, package, in_functions=False))


def imports_inside(fn: FunctionType) -> list[str]:
    """What a function imports when it runs."""
    try:
        source = inspect.getsource(fn.__code__)
        tree = ast.parse(f"if True:\n{source}" if source[0].isspace() else source)
    except OSError, SyntaxError:  # generated code, or a lambda, which holds no statement
        return []
    return list(_imports(tree, fn.__globals__.get("__package__") or "", in_functions=True))
