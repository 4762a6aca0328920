"""What holds for the distribution as a whole."""

import os
import re
import subprocess
import sys
import typing
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import farmcore
from farmcore.events import EventKind
from tests.support import run_script

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", ["../README", "python", "checkpoints", "monitoring", "engines"])
def test_the_examples_of_a_page_run(tmp_path, page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / f"{page}.md").read_text(), re.DOTALL)
    assert blocks
    for block in blocks:
        run_script(tmp_path, block, env=os.environ | {"HPCFARM_SCHEDULER": "local"})


def test_every_kind_of_event_is_documented():
    page = (ROOT / "docs" / "monitoring.md").read_text()
    assert [kind for kind in typing.get_args(EventKind.__value__) if f"`{kind}`" not in page] == []


@pytest.mark.parametrize("scheduler", ["local", pytest.param("slurm", marks=pytest.mark.testbed("slurm"))])
def test_the_python_example_gives_the_same_figures_anywhere(tmp_path, scheduler):
    script = (ROOT / "examples" / "python_integral.py").read_text()
    outputs = [
        run_script(tmp_path, script, env=os.environ | {"HPCFARM_SCHEDULER": s}) for s in (scheduler, "serial")
    ]
    assert "agree with the formula" in outputs[0]
    assert re.findall(r".*dimensions:.*", outputs[0]) == re.findall(r".*dimensions:.*", outputs[1])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]


@pytest.mark.parametrize(("python", "has_airflow"), [("3.14", True), ("3.15", False)])
def test_the_extra_all_has_each_engine_that_installs(python, has_airflow):
    where = {"extra": "all", "python_version": python}
    required = map(Requirement, metadata.requires("hpcfarm"))
    names = {each.name for each in required if each.marker and each.marker.evaluate(where)}
    assert names >= {"prefect", "snakemake"} and ("apache-airflow" in names) == has_airflow


def test_every_public_name_exists():
    assert all(getattr(farmcore, name) is not None for name in farmcore.__all__)


@pytest.mark.parametrize(
    ("engine", "statement"),
    [
        ("prefect", "from prefect_hpcfarm import HPCTaskRunner"),
        ("airflow", "from airflow_provider_hpcfarm import HPCMapOperator"),
        ("snakemake", "from snakemake_executor_plugin_hpcfarm import Executor"),
    ],
)
def test_an_adapter_without_its_engine_names_the_extra(engine, statement):
    hidden = [engine, "snakemake_interface_executor_plugins"]
    code = f"import sys; sys.modules.update(dict.fromkeys({hidden})); {statement}"
    assert (
        f"[{engine}]" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    )


def test_a_slot_and_a_supervisor_import_nothing_heavy(tmp_path):
    script = """
        import sys, farmcore.worker.slot
        assert not {"zmq", "psutil", "cryptography"} & sys.modules.keys()
        import farmcore.worker.__main__
        assert not {"numpy", "rich", "jinja2", "click", "farmcore.master"} & sys.modules.keys()
    """
    run_script(tmp_path, script)
