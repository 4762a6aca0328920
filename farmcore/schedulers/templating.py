"""Finding and rendering job templates.

A name is looked up along the search path and then among the built-in templates. A template that extends
its own name gets the next one along, so a user's `slurm.j2` can build on the site's, and that on ours.
"""

import re
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path

import jinja2
from jinja2 import nodes

from farmcore.config import check_owner, read_text, search_path
from farmcore.parsers import unknown

PATH_VARIABLE = "HPCFARM_TEMPLATE_PATH"
_BUILT_IN = Path(__file__).with_name("templates")


def render(name: str | None, default: str, variables: Mapping[str, object]) -> str:
    """Render the template `name`; without one, the template `default`, or failing that the plain "job"."""
    path = _find(name) if name else next(filter(Path.is_file, _candidates(default)), _BUILT_IN / "job.j2")
    try:
        if path.parent == _BUILT_IN:
            return _built_in_environment().get_template(str(path)).render(variables)
        environment = _Environment()
        _check_blocks(environment, str(path))
        return environment.get_template(str(path)).render(variables).lstrip()
    except jinja2.TemplateSyntaxError as error:
        raise ValueError(f"Template {error.name or path}, line {error.lineno}: {error.message}") from None
    except jinja2.UndefinedError as error:
        raise ValueError(
            f"Template {path}: {error}. The variables are: {', '.join(sorted(variables))}"
        ) from None
    except (jinja2.TemplateError, TypeError, RecursionError) as error:
        raise ValueError(f"Template {path} cannot be rendered: {error}") from None


class _Environment(jinja2.Environment):
    def __init__(self) -> None:
        super().__init__(
            loader=jinja2.FunctionLoader(_read),
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            keep_trailing_newline=True,
        )

    def join_path(self, template: str, parent: str) -> str:
        return str(_find(template, Path(parent)))


_built_in_environment = cache(_Environment)


def _candidates(name: str) -> Iterator[Path]:
    # A bare name needs its suffix, or any file called "slurm" or "script" would be taken for a template.
    for folder in [*search_path(PATH_VARIABLE), _BUILT_IN]:
        if "." in name:
            yield folder / name
        yield folder / f"{name}.j2"


def _find(name: str, parent: Path | None = None) -> Path:
    if parent and parent.parent == _BUILT_IN:
        return _BUILT_IN / f"{name}.j2"
    if "/" in name:
        paths = [(parent.parent if parent else Path.cwd()) / name]
    else:
        paths = list(_candidates(name))
        if parent in paths:
            del paths[: paths.index(parent) + 1]
    if path := next(filter(Path.is_file, paths), None):
        return path
    raise ValueError(f"Template {name!r} was not found. Looked for: {', '.join(map(str, paths))}")


def _read(name: str) -> str:
    path = Path(name)
    if path.parent == Path.cwd():
        check_owner(path)
    text = read_text(path)
    if not text.strip():
        raise ValueError(f'Template {path} is empty. Start it with a line such as {{% extends "slurm" %}}')
    # A block that is written on one line would run into the next directive.
    return re.sub(r"(?<!\n)(?<!%})(?={%\s*endblock)", "\n", text)


def _check_blocks(environment: _Environment, name: str) -> set[str]:
    """Refuse what Jinja2 would drop in silence or misplace. Returns its blocks and its parents'."""
    tree = environment.parse(_read(name), name)
    blocks = {block.name for block in tree.find_all(nodes.Block)}
    extends = tree.find(nodes.Extends)
    if not (extends and isinstance(extends.template, nodes.Const)):
        return blocks
    known = _check_blocks(environment, environment.join_path(extends.template.value, name))
    for node in tree.body:
        if isinstance(node, nodes.Block) and node.name not in known:
            raise ValueError(f"Template {name}: {unknown('block', node.name, sorted(known))}")
        if isinstance(node, nodes.Output) and any(t.data.strip() for t in node.find_all(nodes.TemplateData)):
            raise ValueError(
                f"Template {name} extends another, so its text near line {node.lineno} must be in a block"
            )
    return blocks | known
