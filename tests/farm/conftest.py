import pytest

from farmcore import Farm
from tests.support import of_kind, record_events, wait_until


@pytest.fixture(scope="module")
def farm():
    """Two workers of one slot, both up."""
    with Farm(scheduler="local", max_jobs=2, cores=1, progress=False) as farm:
        events = record_events(farm)
        farm.run(abs, range(10))
        wait_until(lambda: len(of_kind(events, "worker_joined")) == 2)
        yield farm


@pytest.fixture(scope="module", params=["local", "serial"])
def any_farm(request):
    with Farm(scheduler=request.param, max_jobs=2, cores=1, progress=False) as farm:
        yield farm


@pytest.fixture
def new_farm():
    farms = []

    def make(**settings):
        farms.append(Farm(**{"scheduler": "local", "progress": False, **settings}))
        return farms[-1]

    yield make
    for farm in farms:
        farm.cancel()
        farm.shutdown()
