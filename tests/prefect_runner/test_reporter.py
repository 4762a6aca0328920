"""Against a fake server, for the faults that a real one shows only under load."""

import json
import logging
import time
from datetime import datetime
from uuid import uuid4

import pytest
from prefect.states import Completed, Crashed, Pending, Running

from prefect_hpcfarm import reporter, reports
from prefect_hpcfarm.api import Refused
from prefect_hpcfarm.ledger import Ledger
from tests.support import wait_until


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


def state(run, at, kind="RUNNING"):
    return reports.Report("event", json.dumps({"run": run, "time": at}).encode(), run, at, kind)


def report_runs(fake, n):
    """Three runs at a time, so that the first three share a batch and a fate."""
    sender = reporter.Reporter(fake, logging.getLogger("test"))
    for first in range(0, n, 3):
        sender.send(state(str(run), at) for run in range(first, min(first + 3, n)) for at in (1, 2, 3))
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


def test_long_runs_report_every_state_however_their_reports_arrive(fake, monkeypatch):
    sender, posted, post = reporter.Reporter(fake, logging.getLogger("test")), [], fake.post_events
    fake.post_events = lambda events: (posted.extend(map(json.loads, events)), post(events))
    monkeypatch.setattr(reporter, "SHORT_S", 0)
    sender.send([state("retried", 1)], final_only=True)
    wait_until(lambda: posted)
    monkeypatch.setattr(reporter, "SHORT_S", 600)
    for run, first, last in (("retried", 2, 3), ("held up", 1, 700), ("short", 1, 2)):
        sender.send([state(run, first), state(run, last, "COMPLETED")], final_only=True)
    sender.close()
    assert {(event["run"], event["time"]) for event in posted} == {
        *(("retried", at) for at in (1, 2, 3)),
        *(("held up", at) for at in (1, 700)),
        ("short", 2),
    }


def test_states_stay_in_order_when_a_second_node_has_a_slow_clock():
    run, sent = str(uuid4()), []
    pending = reports.first(run, {"name": "task", "tags": []}, None, Pending())
    running = reports.edited(reports.following(pending, Running()), time=time.time() + 3600)
    ledger = Ledger(run, sent.extend)
    ledger.record([pending, running, reports.following(pending, Running())])
    ledger.end_own(Crashed())
    ledger.end_own(Completed())
    assert [report.name for report in sent] == ["Pending", "Running", "Running", "Crashed"]
    times = [datetime.fromisoformat(json.loads(report.body)["occurred"]) for report in sent]
    assert times == sorted(set(times))
