"""hpcfarm for Apache Airflow: one task that maps a function over many items on a cluster.

Names load on first use, because Airflow imports this package while it is itself still starting.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if find_spec("airflow") is None:
    raise ImportError(
        'airflow_provider_hpcfarm needs Airflow: pip install "hpcfarm[airflow]"', name="airflow"
    )

if TYPE_CHECKING:
    from airflow_provider_hpcfarm.hook import HPCFarmHook
    from airflow_provider_hpcfarm.manifest import is_manifest, read_results
    from airflow_provider_hpcfarm.operators import HPCMapOperator

__all__ = ["HPCFarmHook", "HPCMapOperator", "is_manifest", "read_results"]

_HOMES = {"HPCFarmHook": "hook", "HPCMapOperator": "operators"}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES.get(name, 'manifest')}"), name)
