"""Run a Prefect flow's tasks on a farm of warm batch jobs."""

from importlib.util import find_spec

if find_spec("prefect") is None:
    raise ModuleNotFoundError("prefect_hpcfarm needs Prefect: pip install 'hpcfarm[prefect]'", name="prefect")

from prefect_hpcfarm.options import chunked, needs
from prefect_hpcfarm.runner import HPCTaskRunner

__all__ = ["HPCTaskRunner", "chunked", "needs"]
