"""DAG code is either loadable without Airflow, or refused by name."""

import importlib.util
import re
import subprocess
import sys
import textwrap

import pytest

from airflow_provider_hpcfarm.portable import NeedsAirflow, portable
from farmcore import dumps
from tests.detached.cluster import python_without_airflow

HEAD = """
import contextlib, functools
from dataclasses import dataclass
from airflow.sdk import DAG, Context, Variable, task
import clean, tainted, guarded
from tainted import plain
dag = DAG("d")
"""
SIBLINGS = {
    "clean": "def twice(x): return 2 * x\ndef sly(x):\n    from airflow.sdk import Variable\n",
    "tainted": "from airflow.sdk import Variable\nTWO = 2\ndef plain(x): return TWO * x\n",
    "indirect": "import tainted\n",
    "guarded": """
        from typing import TYPE_CHECKING
        if TYPE_CHECKING:
            from airflow.sdk import Context
        try:
            import airflow
        except ImportError:
            pass
        def twice(x): return 2 * x
    """,
}
WORKS = {
    "helper": "def helper(x): return 2 * x\ndef fn(x): return helper(x)",
    "lambda": "fn = lambda x: clean.twice(x)",
    "function of a module that imports Airflow": "def fn(x): return plain(x)",
    "guarded imports": "def fn(x): return guarded.twice(x)",
    "class": "@dataclass\nclass Box:\n    dag: int\n"
    "    def get(self): return 2 * self.dag\nfn = lambda x: Box(x).get()",
    "cache": "@functools.cache\ndef cached(x): return 2 * x\ndef fn(x): return cached(x)",
    "partial": "fn = functools.partial(lambda k, x: k * x, 2)",
    "a task's function": "@task\ndef t(x): return 2 * x\nfn = t.function",
    "hints for type checkers": "type Rows = list[Unknown]\n@dataclass\nclass Box[T: Unknown]:\n    v: Rows\n"
    "def fn(x: Unknown, c: Context = 0): return Box(x).v * 2",
}
REFUSED = {
    "def fn(x): return Variable.get(x)": "'Variable', which fn uses, holds Airflow's Variable",
    "def inner(x): return dag.dag_id\ndef fn(x): return [inner(y) for y in x]": "'dag', which inner uses",
    "def fn(x: Context): return x": "An annotation of fn holds Airflow's Context",
    "class C:\n    c: Context\nfn = lambda x: C": "An annotation of class C holds Airflow's Context",
    "type Dags = list[DAG | Dags]\ndef fn(x: Dags): pass": "An annotation of fn holds Airflow's DAG",
    "def fn[T: DAG](x: T): pass": "An annotation of fn holds Airflow's DAG",
    "@contextlib.contextmanager\ndef fn(x: Unknown): yield dag": "'dag', which fn uses",
    "def fn(x: Unknown): return Variable": "'Variable', which fn uses",
    "def fn(x):\n    class C:\n        c: Context": "'Context', which fn uses",
    "def fn(x):\n    match x:\n        case 1: import airflow": "fn imports airflow",
    "def fn(x, d=dag): return x": "A default argument of fn",
    "@task\ndef t(x): return x\ndef fn(x): return t(x)": r"'t', which fn uses, .* `\.function`",
    "def fn(x):\n    from airflow.sdk import Variable": "fn imports airflow.sdk.Variable",
    "def fn(x):\n    import indirect": "fn imports indirect, which imports tainted, which imports airflow",
    "def fn(x): return tainted.plain(x)": "'tainted', which fn uses, is the module tainted",
    "def fn(x): return clean.sly(x)": "sly imports airflow",
    "class C:\n    def __call__(self, x): return Variable\nfn = C()": r"'Variable', which C.__call__ uses",
    "TABLE = {'a': [dag]}\nfn = lambda x: TABLE[x]": "'TABLE', which <lambda> uses",
}


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    """Import a DAG file as Airflow's task runner does: once, under a name that nobody else can import."""
    folder, names = tmp_path_factory.mktemp("dags"), list(SIBLINGS)
    for name, source in SIBLINGS.items():
        (folder / f"{name}.py").write_text(textwrap.dedent(source))

    def load(source):
        names.append(name := f"unusual_prefix_{len(names)}_dag")
        (path := folder / f"dag_{len(names)}.py").write_text(HEAD + source)
        spec = importlib.util.spec_from_file_location(name, path)
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module.fn

    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        yield load
    for name in names:
        sys.modules.pop(name, None)


def test_what_passes_loads_without_airflow(load, tmp_path):
    functions = {name: load(source) for name, source in WORKS.items()}
    with portable(functions):
        data = dumps(functions)
    script = "import farmcore, sys; print(*(f(21) for f in farmcore.loads(sys.stdin.buffer.read()).values()))"
    output = subprocess.check_output([python_without_airflow(tmp_path), "-c", script], input=data, cwd="/")
    assert output.split() == [b"42"] * len(WORKS)


@pytest.mark.parametrize(("source", "message"), REFUSED.items())
def test_the_culprit_is_named(load, source, message):
    with pytest.raises(NeedsAirflow, match=message), portable({"python_callable": load(source)}):
        pass


def test_items_are_checked_too(load):
    with (
        pytest.raises(NeedsAirflow, match="items holds Airflow's DAG"),
        portable({"items": [1, load("fn = dag")]}),
    ):
        pass


def test_airflows_own_configuration_stays_at_home(load, tmp_path, monkeypatch):
    monkeypatch.setenv("AIRFLOW_HOME", str(tmp_path))
    monkeypatch.setenv("AIRFLOW__CORE__PLUGINS_FOLDER", str(tmp_path / "plugins"))
    for folder, name in (("config", "site_vault"), ("plugins", "site_pager"), ("plugins", "site_tools")):
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / f"{name}.py").write_text(f"WORD = 'word-of-{name}'\n")
        monkeypatch.syspath_prepend(tmp_path / folder)
        importlib.import_module(name)
    fn = load("import site_tools\ndef fn(x): return site_tools.WORD")
    with portable({"fn": fn}):
        data = dumps(fn)
    assert set(re.findall(rb"word-of-(site_[a-z]+)'", data)) == {b"site_tools"}
    for name in ("site_vault", "site_pager", "site_tools"):
        del sys.modules[name]
