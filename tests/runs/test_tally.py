from pathlib import Path

import pytest

from farmcore import Farm, FarmWarning
from farmcore.runs.stored import Run


def test_the_record_counts_calls_that_fail_only_at_the_front_end():
    with Farm(scheduler="local", cores=1) as farm, pytest.warns(FarmWarning):
        texts = [f"text {n}" for n in range(300)]  # more kinds of failure than the record keeps
        farm.run(lambda x: x or 1 / x, [1, 0, *texts], dtype=float, on_error="collect", label="f")
    run = Run.read(Path(farm.status().folder))
    assert (run.head.status.n_done, run.head.status.n_failed) == (302, 301)
    assert [(label.name, label.n_failed) for label in run.history().labels] == [("f", 301)]
