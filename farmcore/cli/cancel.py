"""`hpcfarm cancel`: stop a run, or clear up after one that was killed."""

from pathlib import Path

import click

from farmcore.cancelling import cancel_run
from farmcore.cli.runs import root_option
from farmcore.errors import FarmError
from farmcore.runs.stored import find_run, list_runs


@click.command()
@click.argument("runs", metavar="[RUN]...", nargs=-1)
@click.option("--killed", is_flag=True, help="Remove the jobs of every run whose master was killed.")
@root_option
def command(runs: tuple[str, ...], killed: bool, root: Path) -> None:
    """Stop each RUN and remove its jobs, also if its master was killed.

    Without RUN: the run that is live or may have left jobs, if there is just one.
    """
    chosen = [find_run(root, name) for name in runs]
    if killed or not runs:
        states = ["killed"] if killed else ["running", "killed", "silent"]
        chosen += [run for run in list_runs(root) if run.state in states and (killed or run.may_have_jobs)]
    if not runs and not killed and len(chosen) > 1:
        listed = "".join(f"\n  {run.folder.name}  {run.head.program}  {run.state}" for run in chosen)
        raise FarmError(f"Name the run to cancel, or give --killed for all that were killed:{listed}")
    if not chosen:
        click.echo(f"There is nothing to cancel in {root}.")
    problems = []
    for run in chosen:
        try:
            click.echo(cancel_run(run.folder.path))
        except FarmError as error:
            problems.append(str(error))
    if problems:
        raise FarmError("\n".join(problems))
