"""`@task.hpc_map`."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from airflow.sdk.bases.decorator import DecoratedOperator, TaskDecorator, task_decorator_factory

from airflow_provider_hpcfarm.operators import HPCMapOperator


class _HPCMapDecoratedOperator(DecoratedOperator, HPCMapOperator):
    """The function is called with the items in place of its first argument."""

    custom_operator_name = "@task.hpc_map"
    template_fields = HPCMapOperator.template_fields
    template_fields_renderers = HPCMapOperator.template_fields_renderers
    shallow_copy_attrs = (*HPCMapOperator.shallow_copy_attrs, "op_args")

    def __init__(
        self,
        *,
        python_callable: Callable[..., Any],
        op_args: Sequence[Any] = (),
        op_kwargs: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        items, common = _split(python_callable, op_args, op_kwargs or {})
        super().__init__(
            python_callable=python_callable,
            op_args=[None],
            op_kwargs=common,
            kwargs_to_upstream={"python_callable": python_callable, "items": items, "op_kwargs": common},
            **kwargs,
        )


def _split(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """The items, and the other arguments by name."""
    parameters = inspect.signature(fn).parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    if not names or len(args) > len(names):
        raise TypeError(f"{fn.__name__} must take one item first, and have a name for each further argument")
    named = dict(zip(names, args, strict=False))
    if twice := named.keys() & kwargs.keys():
        raise TypeError(f"{fn.__name__}() got two values for {min(twice)!r}")
    named |= kwargs
    if names[0] not in named:
        raise TypeError(f"{fn.__name__}() needs the items, as its first argument {names[0]!r}")
    return named.pop(names[0]), named


def hpc_map(python_callable: Callable[..., Any] | None = None, **kwargs: Any) -> TaskDecorator:
    """Make a function of one item into a task that maps it. The arguments are those of `HPCMapOperator`."""
    # Airflow would take the annotation `-> dict`, which is about one item, to mean several outputs.
    if kwargs.pop("multiple_outputs", None):
        raise ValueError("@task.hpc_map returns a list or a manifest, so multiple_outputs does not apply")
    return task_decorator_factory(
        python_callable, multiple_outputs=False, decorated_operator_class=_HPCMapDecoratedOperator, **kwargs
    )
