"""`hpcfarm report`: one HTML page about a run."""

from pathlib import Path

import click

from farmcore.cli.runs import root_option
from farmcore.errors import FarmError
from farmcore.report.page import render
from farmcore.runs.stored import find_run


@click.command()
@click.argument("run", required=False)
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    help="The file to write. Unset: hpcfarm-RUN.html in this folder.",
)
@root_option
def command(run: str | None, output: Path | None, root: Path) -> None:
    """Write a page that shows RUN, or the newest run, and works offline."""
    found = find_run(root, run)
    path, page = output or Path(f"hpcfarm-{found.folder.name}.html"), render(found)
    try:
        path.write_text(page, encoding="utf-8")
    except OSError as error:
        raise FarmError(f"Cannot write {path}: {error.strerror}. Give another file as --output.") from error
    click.echo(path)
