import pytest

from farmcore import (
    NOT_RUN,
    DetachedRun,
)
from tests.detached.cluster import ledger, wait_for, wait_until_nothing_is_left
from tests.detached.work import step


class Bench:
    def __init__(self, folder):
        self.folder, self.runs = folder, folder / "runs"
        self.settings = {"scheduler": "local", "max_jobs": 1, "cores": 1, "run_dir": self.runs}

    def run(self, name="steps"):
        return DetachedRun(name, **self.settings)

    def start(self, items=range(6), **options):
        run = self.run()
        run.start(step, items, common={"folder": str(self.folder)}, **options)
        return run

    def hold(self, **options):
        """A run that has stored items 0 to 2 and is stuck at item 3. Larger chunks may overtake each other."""
        run = self.start(chunk_size=1, **options)
        wait_for(lambda: 3 in ledger(self.folder), "item 3")
        wait_for(lambda: run.results()[2] is not NOT_RUN, "the checkpoint")
        return run

    def finish(self, run):
        (self.folder / "open").touch()
        assert run.wait().state == "done", run.status()
        return list(run.fetch())


@pytest.fixture
def bench(tmp_path):
    bench = Bench(tmp_path)
    yield bench
    for record in bench.runs.glob("detached/*/record.json"):
        DetachedRun(record.parent.name, run_dir=bench.runs).cancel()
    wait_until_nothing_is_left(bench.runs)
