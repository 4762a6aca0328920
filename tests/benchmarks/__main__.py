"""Run the benchmarks and write their tables into docs/benchmarks.md: `python -m tests.benchmarks [PART...]`."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "benchmarks.md"
TABLE = r"(?s)(<!-- table: {} -->\n).*?(<!-- end -->)"


def figure(value):
    return f"{float(f'{value:.3g}'):,.0f}" if value >= 100 else f"{value:.3g}"


def comparisons(row):
    for peer, value in row.get("peers", {}).items():
        ratio = row["hpcfarm"] / value if row["better"] == "higher" else value / row["hpcfarm"]
        target = row.get("targets", {}).get(peer)
        verdict = f" (target {figure(target)}x{'' if ratio >= target else ', **missed**'})" if target else ""
        yield f"{peer}: {figure(value)}, so {figure(ratio)}x{verdict}"
    if row.get("note"):
        yield row["note"]


def table(part):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    command = [sys.executable, "-m", *f"tests.benchmarks.{part}".split()]
    lines = ["| Work | hpcfarm | Beside it |", "|---|---|---|"]
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as process:
        for row in (json.loads(line) for line in process.stdout if line.startswith("{")):
            lines.append(
                f"| {row['work']} | {figure(row['hpcfarm'])} {row['unit']} | {'<br>'.join(comparisons(row))} |"
            )
            print(lines[-1], flush=True)
    if process.returncode:
        sys.exit(f"The {part} benchmark failed")
    return "\n".join(lines) + "\n"


for part in sys.argv[1:] or re.findall(r"<!-- table: (.+) -->", PAGE.read_text()):
    text = table(part)
    PAGE.write_text(
        re.sub(TABLE.format(part), lambda match, text=text: match[1] + text + match[2], PAGE.read_text())
    )
