"""The `hpcfarm` command. Each subcommand is `command` in the module of its name, imported when it is used."""

import warnings
from importlib import import_module
from typing import Any

import click

from farmcore import __version__
from farmcore.errors import FarmError

COMMANDS = ("init", "doctor", "script", "map", "status", "logs", "cancel", "report", "detached")


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = import_module(f"farmcore.cli.{cmd_name}").command
        command.name = cmd_name
        return command

    def invoke(self, ctx: click.Context) -> Any:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: click.echo(f"Warning: {message}", err=True)
            try:
                return super().invoke(ctx)
            except (FarmError, ValueError) as error:
                raise click.ClickException(str(error)) from error


@click.group(
    cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110}
)
@click.version_option(__version__, prog_name="hpcfarm")
def main() -> None:
    """Run many calls on a few warm batch jobs."""
