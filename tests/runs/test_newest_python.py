"""Fingerprints and checkpoints of code that uses what recent Pythons have added."""

import json
import os
import sys

import pytest

from farmcore.runs.fingerprint import fingerprint
from tests.support import run_script, write_files

needs_3_15 = pytest.mark.skipif(sys.version_info < (3, 15), reason="new in Python 3.15")
HEAD = "import abc, dataclasses, enum, functools, pathlib, typing, msgspec\n"


def digest(source, then=""):
    exec(compile(f"{HEAD}{source}\n{then}", "script.py", "exec"), space := {"__name__": "__main__"})
    return fingerprint(space["it"])


@pytest.mark.parametrize(
    ("source", "old", "new"),
    [
        ("def it(): return @@", "1", "2"),
        ("def it(): return @@", "-1", "True"),
        ("def it(x): return x[@@]", "1:", "2:"),
        ("def it(x): return @@(v for v in x)", "any", "all"),
        ("def it(a, b): return @@(a < b)", "", "not not "),
        ("def it(a, b): return @@", "a - b", "b - a"),
        ("def it(x): return t'{x@@}'", "!r", "!s"),
        ("x = @@; it = t'{x}'", "1", "2"),
        ("it = functools.partial(divmod, @@)", "functools.Placeholder, 2", "2"),
        ("class it:\n f = functools.partial(divmod, @@)", "1", "2"),
        ("type it = @@", "int", "float"),
        ("type Tree[T] = list[Tree[T]] | @@ | Missing\ndef it(): return Tree[str]", "int", "float"),
        ("class it[T: @@]: pass", "int", "float"),
        ("class it[T = @@]: pass", "int", "float"),
        ("it = typing.TypeVar('T', bound=@@)", "int", "float"),
        ("class it(list[@@]): pass", "int", "float"),
        ("class it: __match_args__ = @@", "'a', 'b'", "'b', 'a'"),
        ("N = @@\nclass it(msgspec.Struct):\n k: N\n later: Missing", "int", "float"),
        ("class it:\n N = @@\n k: N", "int", "float"),
        ("class it(typing.TypedDict, total=@@): k: Missing", "True", "False"),
        ("class it(typing.NamedTuple):\n k: list[@@]", "Missing", "Other"),
        ("it = dataclasses.make_dataclass('A', [('k', @@)])", "int", "float"),
        ("it = type('A', (), {'__annotations__': {'k': @@}})", "int", "float"),
        ("def f(x: @@): pass\ndef it(x): return typing.get_type_hints(f)['x'](x)", "int", "float"),
        ("@functools.singledispatch\ndef it(x): pass\n@it.register\ndef _(x: @@): pass", "int", "float"),
        ("import pydantic\n@pydantic.validate_call\ndef it(x: @@): return x", "int", "float"),
    ],
)
def test_a_change_is_found_and_a_moved_line_is_none(source, old, new):
    if "pydantic" in source:
        pytest.importorskip("pydantic")
    before, after = (source.replace("@@", text) for text in (old, new))
    assert digest(before) == digest("\n\n" + before) != digest(after)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("def it(a, b): return max(a, b)", "def it(a, b): return max(\n a,\n b,\n)"),
        ("def it(x): return [v for v in x]", "def it(x): return [\n v\n for v in x\n]"),
        ("def it(x): a, b, _, _ = x", "def it(x): (\n a,\n b,\n _,\n _,\n) = x"),
        ("def it():\n class A: k: int", "\ndef it():\n\n class A:\n  k: int"),
        ("def it(x): pass", "def it[T](x: Missing[T]) -> None: pass"),
        ("it = pathlib.Path('a/b')", "it = pathlib.Path('a') / 'b'"),
    ],
)
def test_layout_and_hints_that_nothing_reads_do_not_count(old, new):
    assert digest(old) == digest(new)


def test_what_python_computes_on_demand_does_not_count():
    source = """
type Numbers = list[float]
@dataclasses.dataclass(slots=True)
class Box[T: int](abc.ABC):
    type Key = str
    values: Numbers
    inner: Box[T] | None = None
    @functools.singledispatchmethod
    def add(self, x: Key) -> Box: return x
class Pair(typing.NamedTuple):
    box: Later
class Row(typing.TypedDict):
    pair: Pair
class Later(enum.Flag):
    A = 1
    B = 2
def it(): return Box, Row, Numbers, Later, typing.get_type_hints"""
    use = "Box([]).add(1), Box.Key.__value__, Numbers.__value__, Later.A | Later.B, isinstance(1, Box)\n"
    use += "for each in it, Box, Box.__init__, Pair, Row, Later: typing.get_type_hints(each)"
    assert digest(source) == digest(source, use)


@needs_3_15
def test_frozen_dicts_and_sentinels_count_by_content():
    sources = ["frozendict(a=1, b=2)", "frozendict(b=2, a=1)", "frozendict(a=1, b=3)", "dict(a=1, b=2)"]
    sources += ["sentinel('A')", "sentinel('B')"]
    first, second = ([digest(f"it = {source}") for source in sources] for _ in range(2))
    assert first == second and len(set(first)) == len(sources)


LAZY_SCRIPT = """
    import json, os, sys
    from farmcore.runs.fingerprint import Fingerprint
    lazy import plain, whole, inside, gpu, wave, missing
    lazy import package.child, whole.one, whole.two
    lazy import xml.dom.minidom
    lazy from values import K
    lazy from statistics import mean
    lazy from missing import thing
    def work(name):
        import inside
        found = plain.f(), K, package.child.K, getattr(whole, name), inside.K, gpu.K
        return found, wave.open, xml.dom.minidom.parse, mean, missing.x, thing
    if "USE" in os.environ:
        whole.two, whole.one, whole.K, plain.f(), K, package.child, inside, wave, xml.dom.minidom, mean
    parts = Fingerprint(work).parts
    assert ("wave" in sys.modules) == ("USE" in os.environ)
    print(json.dumps(parts))
"""
LAZY_FILES = {
    "plain.py": "lazy from deep import K\ndef f(): return K",
    "deep.py": "K = 11",
    "values.py": "K = 12",
    "package/child.py": "K = 13",
    "whole/__init__.py": "lazy from .three import K",
    "whole/one.py": "K = 14",
    "whole/two.py": "K = 15",
    "whole/three.py": "K = 16",
    "inside.py": "K = 17",
    "gpu.py": "import only_on_nodes\nK = 18",
}


@needs_3_15
def test_a_lazy_import_counts_the_same_whether_or_not_it_has_been_used(tmp_path):
    def parts(files, **variables):
        write_files(tmp_path, files)
        env = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"} | variables
        return json.loads(run_script(tmp_path, LAZY_SCRIPT, env=env))

    before = parts(LAZY_FILES)
    assert parts(LAZY_FILES, USE="") == before
    after = parts({name: text.replace("= 1", "= 2") for name, text in LAZY_FILES.items()})
    assert {name for name in before if before[name] != after[name]} == {
        *("K as used by f", "K as used by work", "package.child.K as used by work", "inside.K"),
        *("module whole", "module whole.one", "module whole.two", "module whole.three"),
        *("module inside", "module gpu"),
    }


def test_a_checkpoint_holds_results_whose_hints_do_not_resolve(tmp_path):
    lazily = "lazy " * (sys.version_info >= (3, 15))
    script = f"""
        import dataclasses, farmcore
        {lazily}from factor import K
        type Values = list[Missing]
        @dataclasses.dataclass
        class Fit[T]:
            values: Values
            source: Missing = None
            def rest(self) -> Missing: return self.values[1:] * K
        def fit(x: Missing) -> Fit:
            print("ran")
            def model(y: Missing): return x * y
            return Fit([0, x]), model
        with farmcore.Farm(scheduler="serial") as farm:
            assert farm.run(fit, [3], checkpoint="c")[0][0] == Fit([0, 3])
    """
    write_files(tmp_path, {"factor.py": "K = 2"})
    assert "ran" in run_script(tmp_path, script)
    assert "ran" not in run_script(tmp_path, f"\n\n{script}")
    reader = "import farmcore\n((fit, model),) = farmcore.read_checkpoint('c')\nprint(fit.rest(), model(2))"
    assert run_script(tmp_path, reader) == "[3, 3] 6\n"
