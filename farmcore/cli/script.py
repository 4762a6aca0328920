"""`hpcfarm script`: the job script, without submitting."""

from typing import Any

import click

from farmcore.cli.flags import setting_flags
from farmcore.cli.on_login import ask
from farmcore.resources import Shape
from farmcore.runs.folder import RunFolder, runs_root
from farmcore.schedulers import JobRequest, create_scheduler
from farmcore.settings import Settings


@click.command()
@setting_flags()
def command(settings: dict[str, Any]) -> None:
    """Print the script of an ordinary job. Nothing is submitted."""
    click.echo(ask(job_script, Settings.load(**settings)).rstrip("\n"))


def job_script(settings: Settings) -> str:
    scheduler = create_scheduler(settings, RunFolder(runs_root(settings.run_dir) / "RUN"))
    request = JobRequest(first_job=1, count=1, shape=scheduler.ordinary(), least=Shape(), settings=settings)
    return scheduler.script(request)
