"""Against a fake server, for the faults that a real one shows only under load."""

import json
import logging
import time
from uuid import uuid4

import pytest
from prefect.states import Completed, Crashed, Pending, Running

from prefect_hpcfarm import reporter, reports
from prefect_hpcfarm.api import Refused
from prefect_hpcfarm.ledger import Ledger


class FakeServer:
    """Records some of its queue whenever it is asked what it has."""

    def __init__(self):
        self.queue, self.times, self.faults = [], {}, []
        self.longest_queue, self.recording = 0, True

    def post_events(self, events):
        if self.faults:
            if fault := self.faults.pop():
                raise fault
            return
        self.queue += map(json.loads, events)
        self.longest_queue = max(self.longest_queue, len(self.queue))

    def post_logs(self, logs):
        pass

    def state_times(self, runs):
        if self.recording:
            self.times |= {event["run"]: event["time"] for event in self.queue[:500]}
            del self.queue[:500]
        return {run: self.times[run] for run in runs if run in self.times}


@pytest.fixture
def fake(monkeypatch):
    for name, seconds in {"INTERVAL_S": 0.001, "CHECK_S": 0.01, "RESEND_S": 0.3}.items():
        monkeypatch.setattr(reporter, name, seconds)
    return FakeServer()


def report_runs(fake, n):
    sender = reporter.Reporter(fake, logging.getLogger("test"))
    for run in map(str, range(n)):
        bodies = ((at, json.dumps({"run": run, "time": at}).encode()) for at in (1, 2, 3))
        sender.send(reports.Report("event", body, run, at) for at, body in bodies)
    sender.close()


def test_the_server_is_never_flooded_and_has_everything_at_the_end(fake):
    report_runs(fake, 10_000)
    assert list(fake.times.values()) == [3] * 10_000
    assert fake.longest_queue < reporter.WINDOW + reporter.BATCH_COUNT


@pytest.mark.parametrize("fault", [ConnectionError("down"), None], ids=["outage", "lost queue"])
def test_a_restart_of_the_server_loses_nothing(fake, fault):
    fake.faults = [fault]
    report_runs(fake, 3)
    assert fake.times == {"0": 3, "1": 3, "2": 3}


@pytest.mark.parametrize(
    ("faults", "message"),
    [([], "has not recorded 3"), ([ConnectionError()] * 10_000, "are lost"), ([Refused("422")], "refused")],
)
def test_a_broken_server_ends_in_an_error_not_a_hang(fake, faults, message, monkeypatch, caplog):
    monkeypatch.setattr(reporter, "PATIENCE_S", 0.1)
    fake.faults, fake.recording = faults, False
    report_runs(fake, 3)
    assert message in caplog.text


def test_states_stay_in_order_when_a_second_node_has_a_slow_clock():
    run, sent = str(uuid4()), []
    pending = reports.first(run, {"name": "task", "tags": []}, None, Pending())
    running = reports.edited(reports.following(pending, Running()), time=time.time() + 3600)
    ledger = Ledger(run, sent.extend)
    ledger.record([pending, running, reports.following(pending, Running())])
    ledger.end_own(Crashed())
    ledger.end_own(Completed())
    assert [report.name for report in sent] == ["Pending", "Running", "Running", "Crashed"]
    times = [json.loads(report.body)["occurred"] for report in sent]
    assert times == sorted(set(times))
