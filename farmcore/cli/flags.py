"""The farm's settings as flags of a command."""

import functools
from collections.abc import Callable
from dataclasses import fields
from typing import Any

import click

from farmcore.settings import Settings


def setting_flags(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Give a command a flag for each named setting, or for all of them.

    The function gets one argument `settings`: a dict of those that were given, for `Farm(**settings)`
    or `Settings.load(**settings)`. A flag for lines or a list may be repeated.
    """
    chosen = [item for item in fields(Settings) if item.name in names or not names]

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def gather(*args: Any, **kwargs: Any) -> Any:
            texts = {item.name: kwargs.pop(item.name) for item in chosen}
            given = {
                item.name: "\n".join(text) if item.default == () or item.name == "env" else text[-1]
                for item in chosen
                if (text := texts[item.name])
            }
            return function(*args, settings=given, **kwargs)

        for item in reversed(chosen):
            flag = "--" + item.name.replace("_", "-")
            click.option(flag, item.name, multiple=True, help=item.metadata["help"])(gather)
        return gather

    return decorate
