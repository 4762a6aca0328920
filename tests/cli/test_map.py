import pytest

from farmcore.cli.map import fill_in
from farmcore.cli.on_node import run_line

LOCAL = ("--scheduler", "local", "--cores", 2)
AWKWARD = """-a  b' "$(touch made)" `touch made` * {} \\n; touch made"""


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("printf %s", "@"),
        ("printf %s {}.gz", "@.gz"),
        ('printf %s "it\'s {}"', "it's @"),
        ("printf %s '\"{}' {}", '"@@'),
        ("printf %s \\'{} \\\"{} '\\'{} \\\\'{}'", "'@\"@\\@\\@"),
        ('printf %s "$(printf %s {} ")") {}"', "@) @"),
        ('printf %s "`printf %s {}`"; (printf %s {})', "@@"),
        ("""sh -c 'printf %s "$HPCFARM_LINE"'""", "@"),
    ],
)
def test_a_line_stays_one_word_of_text_wherever_it_stands(command, expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_line(fill_in(command), AWKWARD).stdout.decode() == expected.replace("@", AWKWARD)
    assert not list(tmp_path.iterdir())


def test_output_comes_in_order_from_a_file_as_windows_saves_it(hpcfarm, tmp_path):
    numbers = [str(number) for number in range(100)]
    (tmp_path / "list").write_bytes("\r\n".join(["slow ", "", *numbers, ""]).encode("utf-8-sig") + b"caf\xe9")
    done = hpcfarm("map", "[ {} != slow ] || sleep 0.3; echo [{}]", "list", *LOCAL)
    assert done.stdout.split() == [f"[{line}]" for line in ["slow", *numbers, "caf\udce9"]]


def test_failed_lines_are_named_and_the_rest_run(hpcfarm):
    lines = "echo oops >&2; exit 3\n\nsleep 600\nkill $$\necho fine"
    done = hpcfarm("map", "eval {}", "-", "--line-timeout", "6s", *LOCAL, input=lines, status=1)
    assert done.stdout == "fine\n"
    for part in (
        "oops\nLine 1 ",
        "exited with status 3 on ",
        "Line 3 ('sleep 600')",
        "killed by SIGTERM",
        "3 of 4 lines failed",
    ):
        assert part in done.stderr


def test_halt_stops_at_the_first_failure(hpcfarm):
    done = hpcfarm("map", "eval {}", "-", "--halt", *LOCAL, input="false\nsleep 600", status=1)
    assert "Stopped at line 1" in done.stderr


def test_utf_16_is_refused_before_anything_runs(hpcfarm, tmp_path):
    (tmp_path / "list").write_text("a\nb", "utf-16")
    assert "save it as UTF-8" in hpcfarm("map", "echo", "list", *LOCAL, status=1).stderr
