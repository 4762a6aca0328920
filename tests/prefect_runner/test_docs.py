import re
import subprocess
import sys
from pathlib import Path


def test_the_examples_in_the_manual_run(server, tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "prefect.md").read_text()
    examples = re.findall(r"```python\n(.*?)```", page, re.S)
    assert len(examples) == 2
    (tmp_path / "manual.py").write_text("\n".join(examples))
    env = server.env | {"HPCFARM_SCHEDULER": "local"}
    done = subprocess.run(
        [sys.executable, "manual.py"], cwd=tmp_path, env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-6000:]
