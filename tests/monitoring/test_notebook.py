from tests.support import run_notebook

CELLS = [
    """
import farmcore.progress, pathlib, time
from farmcore import Farm

farmcore.progress.BAR_AFTER_S = 0
farm = Farm(scheduler="local", max_jobs=1, cores=1)
seen = pathlib.Path("seen").absolute()
farm.subscribe(lambda event: event.status and event.status.n_running and seen.touch())
farm.run(abs, range(7));
""",
    """
def fit(n):
    while not seen.exists():
        time.sleep(0.01)
    if n == 50:
        raise ValueError("<script>bad</script>")
    return f"<b>{n}</b>"

seen.unlink(missing_ok=True)
farm.run(fit, range(100), names=[f"<i>{n}" for n in range(100)], on_error="collect")
""",
    "farm",
    "farm.shutdown()",
]


def test_the_bar_the_results_and_the_farm_show_in_a_notebook(tmp_path):
    cells = run_notebook(tmp_path, CELLS)
    pages = [[out.data["text/html"] for out in outputs if "data" in out] for outputs in cells]
    (bar, results), (farm,) = pages[1:3]
    assert '<progress value="100" max="100"></progress> 100/100 calls (1 failed)' in bar
    assert "99 succeeded, 1 failed" in results and results.count("<tr>") == 12
    assert "&lt;i&gt;99" in results and "&lt;b&gt;99" in results and "First in call 50" in results
    assert "<script>" not in results and "&lt;script&gt;bad" in results
    assert "107 of 107 calls done" in farm and "Peak memory" in farm
