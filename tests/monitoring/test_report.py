import json
import os
import re
import shutil
import subprocess
import sys
from urllib.parse import unquote

import pytest
from click.testing import CliRunner
from matplotlib.colors import to_rgb

from farmcore.cli.main import main
from farmcore.report import charts, timeline
from tests.monitoring.simulated import GB, Story, large_run

AWKWARD = '_$\\x{$ </svg><img src=x onerror="document.title=1"><script>document.title=2</script> 試料 &amp;'

PROBE = """<iframe src="report.html" width="1200" height="900" onload="
  const page = this.contentDocument, all = (selector) => [...page.querySelectorAll(selector)];
  all('details').forEach((details) => { details.open = true; });
  const facts = {
    title: page.title, text: page.body.innerText,
    active: all('script, img, link, iframe, a').length,
    fetched: this.contentWindow.performance.getEntriesByType('resource').length,
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    charts: all('section > svg').filter((svg) => svg.clientHeight > 80).map((svg) => svg.parentNode.id),
    jobs: all('#jobs tbody tr').length,
  };
  document.body.textContent = 'FACTS' + encodeURIComponent(JSON.stringify(facts)) + ' ';
"></iframe>"""


def report(folder):
    page = folder.path / "report.html"
    result = CliRunner().invoke(main, ["report", str(folder.path), "-o", str(page)], catch_exceptions=False)
    assert result.output == f"{page}\n"
    return page


def in_browser(page):
    """What Chromium makes of the page, with no network."""
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not installed")
    probe = page.with_name("probe.html")
    probe.write_text(PROBE)
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    flags += "--disable-component-update --disable-sync --allow-file-access-from-files --dump-dom"
    command = [chromium, *flags.split(), "--host-resolver-rules=MAP * ~NOTFOUND", probe.as_uri()]
    command += [f"--user-data-dir={page.with_name('browser')}", *["--no-sandbox"] * (os.geteuid() == 0)]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return json.loads(unquote(re.search(r"FACTS(\S+) ", output)[1]))


def faulty_run():
    story = Story()
    for n in range(3):
        story.submit(0, n)
    story.start(20, 0)
    story.tell(40, "worker_joined", 0, host="$\\x{$<b>", cores=4)
    story.calls(60, 0, AWKWARD, 40, 12, 20, 4)
    story.tell(
        60, "call_failed", label=AWKWARD, index=7, type="OSError", message=AWKWARD, traceback=f"in {AWKWARD}"
    )
    story.tell(60, "failures", label=AWKWARD, type="OSError", message=AWKWARD, count=10)
    story.sample(60, 0, peak_memory_bytes=15 * GB)
    story.start(70, 1)
    story.tell(75, "job_ended", 1, reason="exit code 127")
    story.leave(80, 0, "worker_lost", AWKWARD)
    story.advance(100)
    return story


def test_a_faulty_run_shows_its_errors_and_users_text_stays_text(tmp_path):
    facts = in_browser(report(faulty_run().save(tmp_path, AWKWARD, has_ended=False, updated=0)))
    assert facts["charts"] == ["timeline", "throughput", "durations", "memory"]
    assert facts["title"].startswith(AWKWARD)
    assert (facts["active"], facts["fetched"], facts["overflow"], facts["jobs"]) == (0, 0, 0, 3)
    for text in [
        *(f"10 \N{MULTIPLICATION SIGN} OSError in {AWKWARD}: {AWKWARD}", f"First in call 7\nin {AWKWARD}"),
        *("2 more calls failed", f"lost: {AWKWARD}", "no worker: exit code 127", "ask for more memory"),
        "hpcfarm cancel",
    ]:
        assert text in facts["text"]


def test_a_thousand_workers_and_a_billion_calls_make_a_small_page(tmp_path):
    page = report(large_run(1000, 10**6, chunks=8).save(tmp_path))
    facts = in_browser(page)
    assert page.stat().st_size < 1.5e6
    assert (len(facts["charts"]), facts["jobs"], facts["overflow"]) == (4, 1000, 0)
    assert re.search(r"\d,\d{3},\d{3},\d{3}\scalls done", facts["text"])


def test_the_timeline_paints_each_state_at_its_time(monkeypatch):
    history = faulty_run().history
    palette = charts.Palette(history)
    monkeypatch.setattr(timeline, "to_svg", lambda axes: axes)
    axes = timeline.draw(history, palette)
    row, states = axes.images[0].get_array()[0], timeline.STATES
    expected = [states["queued"], states["starting"], palette.colour(0), states["idle"], "white"]
    for percent, colour in zip((10, 30, 50, 70, 90), expected, strict=True):
        assert list(row[len(row) * percent // 100]) == pytest.approx(to_rgb(colour))
    assert axes.collections[0].get_offsets().tolist() == [[80, 1]]


@pytest.mark.parametrize(("count", "scale"), [(20, "linear"), (20_000, "log")])
def test_throughput_shows_slow_work_beside_fast(monkeypatch, count, scale):
    story = Story()
    story.calls(3, 1, "slow", 10, 0, 1, 1)
    story.calls(9, 1, "fast", count, 0, 1, 1)
    story.advance(10)
    monkeypatch.setattr(charts, "to_svg", lambda axes: axes)
    axes = charts.throughput(story.history, charts.Palette(story.history))
    steps = [patch.get_data() for patch in axes.patches]
    areas = [((s.values - s.baseline) * (s.edges[1:] - s.edges[:-1])).sum() for s in steps]
    assert (areas, axes.get_yscale()) == (pytest.approx([10, count]), scale)


def test_a_run_in_which_nothing_happened(tmp_path):
    page = report(Story().save(tmp_path)).read_text()
    assert "calls done" in page and "<svg" not in page


def test_without_matplotlib_the_extra_is_named(tmp_path):
    script = "import sys; sys.modules['matplotlib'] = None; from farmcore.cli.main import main; main()"
    command = [sys.executable, "-c", script, "report", Story().save(tmp_path).path]
    assert "`report` extra" in subprocess.run(command, capture_output=True, text=True).stderr
