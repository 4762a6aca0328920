import collections
import dataclasses
import importlib
import json
import os
import subprocess
import sys
import threading
import types

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from farmcore.runs.fingerprint import Fingerprint
from farmcore.runs.fingerprint import fingerprint as digest
from farmcore.wire.modules import is_own_path
from tests.support import write_files

SCRIPT = """
import abc, collections, dataclasses, enum, functools, json, logging, pathlib, re, threading, typing
from os import environ
from random import gauss, random
import numpy as np, pandas as pd
from numpy.random import normal
import helper
from farmcore.runs.fingerprint import Fingerprint

WORDS = {"alpha", "beta", "gamma", "delta"}
LOCK, LOG, PATTERN = threading.Lock(), logging.getLogger(__name__), re.compile("a+")

class Colour(enum.Enum):
    RED = 1

class Pair(typing.NamedTuple):
    a: int = 1
    b: typing.Optional[list['Pair']] = None
    c: typing.Literal['x', 'y'] | int = 0

@dataclasses.dataclass(frozen=True)
class Point(abc.ABC):
    x: int
    tags: frozenset = dataclasses.field(default_factory=lambda: frozenset(WORDS))
    @functools.cached_property
    def double(self): return 2 * self.x

@functools.lru_cache
def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)

@functools.singledispatch
def show(x): return str(x)

def fit(x):
    import lazy
    with LOCK:
        LOG.info(__file__, environ, gauss, random, normal, PATTERN, show)
    return x in {"p", "q", "r"}, WORDS, Point(x), Pair(), Colour.RED, fib(x), helper.shift(x), np.sqrt

table = pd.DataFrame({"s": sorted(WORDS), "t": pd.date_range("2020", periods=4, tz="UTC")})
data = [{w: WORDS for w in sorted(WORDS)}, collections.Counter(sorted(WORDS)), {Point(1), Point(2)}, table,
        np.random.default_rng(1), pathlib.Path("a"), np.array([WORDS, None]), np.ones(3, np.longdouble)]
print(json.dumps([Fingerprint(fit).digest, Fingerprint(fit).parts, [Fingerprint(d).digest for d in data]]))
"""


def test_a_moved_script_with_new_comments_matches_under_another_hash_seed(tmp_path):
    def run(seed, script):
        folder = tmp_path / seed
        folder.mkdir()
        (folder / "helper.py").write_text("def shift(x): return x + 1")
        (folder / "lazy.py").write_text("NAMES = {'a', 'b', 'c'}")
        (folder / "main.py").write_text(script)
        env = {**os.environ, "PYTHONHASHSEED": seed}
        return json.loads(subprocess.check_output([sys.executable, folder / "main.py"], env=env))

    edited = "# A comment.\n\n" + SCRIPT.replace(
        "def fit(x):", 'def fit(x):\n    "Fits."\n    # Why.\n    pass'
    )
    assert run("1", SCRIPT) == run("2", edited)


CODE = """
import abc, functools, helper
SCALE, UNUSED = 2, 5
class Model(abc.ABC):
    bias = 7
    def predict(self, x): return x - self.bias
    @property
    def size(self): return 11
@functools.cache
def cached(x): return x % 13
def make(offset):
    def fit(x, power=3):
        from package import lazy
        try:
            y = [round(v, ndigits=SCALE) for v in x]
        except KeyError:
            y = f"{x!r}"
        return Model().predict(y) + offset + cached(x) + helper.shift(x)
    return fit
fit = make(17)
"""
FILES = {
    "code": CODE,
    "helper.py": "STEP = 19\ndef shift(x): return x + STEP\ndef other(): return 23",
    "package/lazy.py": "from . import deep",
    "package/deep.py": "DEPTH = 29",
}


@pytest.fixture
def edited(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "package").mkdir()

    def fingerprint(old="", new=""):
        assert any(old in text for text in FILES.values())
        for name, text in FILES.items():
            (tmp_path / name).write_text(text.replace(old, new))
        importlib.invalidate_caches()
        space = {"__name__": "__main__"}
        exec(CODE.replace(old, new), space)
        found = Fingerprint(space["fit"])
        del sys.modules["helper"]
        assert "package" not in sys.modules
        return found

    return fingerprint


@pytest.mark.parametrize(
    ("old", "new", "part"),
    [
        ("= 2,", "= 2.0,", "SCALE as used by make.<locals>.fit"),
        ("bias = 7", "bias = 8", "Model"),
        ("x - self", "x + self", "Model"),
        ("11", "12", "Model"),
        ("13", "14", "cached as used by make.<locals>.fit"),
        ("17", "18", "make.<locals>.fit"),
        ("power=3", "power=4", "make.<locals>.fit"),
        ("ndigits", "digits", "make.<locals>.fit"),
        ("KeyError", "OSError", "make.<locals>.fit"),
        ("!r", "!s", "make.<locals>.fit"),
        ("19", "20", "STEP as used by shift"),
        ("29", "30", "module package.deep"),
    ],
)
def test_a_change_in_what_the_function_reaches_is_found_and_named(edited, old, new, part):
    before, after = edited(), edited(old, new)
    assert before.digest != after.digest
    assert [name for name in before.parts if before.parts[name] != after.parts[name]] == [part]


@pytest.mark.parametrize(("old", "new"), [("2, 5", "2, 6"), ("23", "24"), ("(v, n", "(\nv,\n n")])
def test_other_changes_do_not_count(edited, old, new):
    assert edited().digest == edited(old, new).digest


@pytest.mark.parametrize(
    ("source", "file"),
    [
        ("import importlib\ndef it(name): return importlib.import_module(name).K", "model.py"),
        ("from importlib import import_module as load\ndef it(name): return load(name).K", "models/a.py"),
        ("def it(name): return __import__(f'deep.models.{name}')", "deep/models/a.py"),
        ("def it(name): import registry", "model.py"),
        ("import sys\ndef it(name): return getattr(sys.modules['model'], name)", "model.py"),
        ("def it(base): return base.__subclasses__()", "model.py"),
        ("from store import it", "store.py"),
    ],
)
def test_a_change_behind_importlib_or_an_open_connection_is_found(tmp_path, monkeypatch, source, file):
    monkeypatch.setattr(sys, "path", [str(tmp_path), *filter(lambda path: not is_own_path(path), sys.path)])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "loop").symlink_to(tmp_path)
    others = {"registry.py": "from importlib import import_module", "broken.py": "def", "out/1.txt": ""}

    def fingerprint(timeout):
        text = f"import sqlite3\nDB = sqlite3.connect(':memory:', timeout={timeout})\ndef it(): return DB"
        write_files(tmp_path, {file: text})
        exec(source, space := {"__name__": "__main__"})
        found = digest(space["it"])
        write_files(tmp_path, {f"out/{timeout}.txt": "what calls write does not count"})
        if store := sys.modules.pop("store", None):
            store.DB.close()
        return found

    write_files(tmp_path, others)
    assert fingerprint(1) == fingerprint(1) != fingerprint(2)


DYNAMIC = "def make(k):\n class A: v = k\n return A\nA, B = make(1), make(2)"


@pytest.mark.parametrize(
    ("source", "old", "new"),
    [
        ("from xml.@@ import parse as it", "dom.minidom", "etree.ElementTree"),
        ("from xml.@@ import Element as it", "dom.minidom", "etree.ElementTree"),
        ("import one, two; it = @@", "one.Model(), two.Model()", "two.Model(), one.Model()"),
        ("import one, two; it = @@", "one.get, two.get", "two.get, one.get"),
        ("import one; one.K = @@\ndef it(): from one import K; return K", "3", "4"),
        ("import one; one.K = @@\ndef it(): import one; return one.get()", "3", "4"),
        ("import one; one.K = @@; it = one.look_up", "3", "4"),
        (DYNAMIC + "; it = @@", "A(), B()", "B(), A()"),
        ("class M(type):\n def k(cls): return @@\nclass it(metaclass=M): pass", "1", "2"),
        ("import functools\nclass it:\n @functools.cache\n def __call__(self): return @@", "1", "2"),
        ("class A:\n def __getstate__(self): raise TypeError\nit = A(); it.k = @@", "1", "2"),
        ("import msgspec\nclass it(msgspec.Struct): k: int = @@", "1", "2"),
        ("import numpy; it = numpy.frompyfunc(lambda x: x + @@, 1, 1)", "1", "2"),
        ("import numpy; it = eval('lambda x: x + @@', dict(vars(numpy)))", "1", "2"),
        ("import pandas; it = pandas.DataFrame(); it.attrs['unit'] = @@", "'m'", "'km'"),
        ("import struct; it = struct.Struct(@@)", "'i'", "'f'"),
        ("it = compile('x + @@', 'formula', 'eval')", "1", "2"),
        ("it = {'a': @@}.values()", "1", "2"),
        ("import msgspec\nclass it(msgspec.Struct): k: @@", "list[int]", "list[float]"),
        ("class it: __tablename__ = @@", "'a'", "'b'"),
        ("it = dict.fromkeys(@@)", "'ab'", "'ba'"),
        ("import collections; it = collections.defaultdict(int, dict.fromkeys(@@))", "'ab'", "'ba'"),
        ("import enum\nclass it(enum.Enum): @@", "A = 1; B = 2", "B = 2; A = 1"),
        ("import numpy; it = numpy.vectorize(abs, otypes=[@@])", "int", "float"),
    ],
)
def test_a_change_in_an_unusual_place_is_found(monkeypatch, source, old, new):
    def fingerprint(text):
        for k, name in enumerate(["one", "two"]):
            monkeypatch.setitem(sys.modules, name, module := types.ModuleType(name))
            functions = "def get(): return K\ndef look_up(name): return globals()[name]"
            exec(f"K = {k}\nclass Model: k = K\n{functions}", vars(module))
        exec(source.replace("@@", text), space := {"__name__": "__main__"})
        return digest(space["it"])

    assert fingerprint(old) == fingerprint(old) != fingerprint(new)


atoms = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary()
values = st.recursive(
    atoms, lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(st.text(), inner), max_leaves=8
)


@given(values, values)
def test_a_copy_matches_and_an_unequal_value_does_not(a, b):
    assert digest([a, a]) == digest([a, eval(repr(a), {"inf": float("inf")})])
    assert a == b or digest(a) != digest(b)


def test_look_alikes_differ():
    grid = np.arange(6).reshape(2, 3)
    table = pd.DataFrame({"a": [1, 2]})
    nullable = [pd.Series([2**60 + n, None], dtype="Int64") for n in (0, 1)]
    ordered = [collections.OrderedDict.fromkeys(keys) for keys in ("ab", "ba")]
    subjects = [
        *(1, 1.0, True, "1", b"1", [1], (1,), {1}, {1: None}, [[1], 2], [1, [2]], range(2), range(3)),
        *("x" * 999, b"x" * 999, [*range(9999), 0], [*range(9999), 1], np.sin, np.cos, len, sum),
        *(grid, grid.T, grid.reshape(3, 2), grid.view(float), np.ma.masked_less(grid, 1), np.float64(1)),
        *(list(grid), list(grid + 1), list(grid[0]), [grid[0], grid[1, :2]], [grid[0], 1.0 * grid[1]]),
        *(table, table + 1, table.rename(columns={"a": "b"}), table.set_axis([5, 6]), table["a"]),
        *(table.astype("category"), table.astype(str), table.astype(object), *nullable, *ordered),
    ]
    assert len(set(map(digest, subjects))) == len(subjects)


Pair = collections.namedtuple("Pair", "a b")


@pytest.mark.parametrize("make", [dict, Pair, dataclasses.make_dataclass("Row", "ab")])
def test_many_like_records_differ_by_any_field(make):
    def records(last):
        return [make(a=n, b=make(a="x", b=last if n == 49 else 0)) for n in range(50)]

    assert digest(records(1)) == digest(records(1)) != digest(records(1.0))


def test_the_order_of_one_dict_among_many_counts():
    rows = [{"a": 1, "b": 1}] * 50
    assert len({digest(each) for each in (rows, [*rows[1:], {"b": 1, "a": 1}], [{"b": 1, "a": 1}] * 50)}) == 3


def test_layout_in_memory_does_not_count():
    grid = np.arange(12.0).reshape(3, 4)
    assert digest(grid) == digest(np.asfortranarray(grid))
    assert digest(grid[:, ::2]) == digest(grid[:, ::2].copy())
    assert digest(pd.DataFrame(grid)) == digest(pd.DataFrame({n: grid[:, n] for n in range(4)}))
    padded = np.dtype([("a", "i1"), ("b", "i8")], align=True)
    clean, dirty = np.zeros(2, padded), np.full(32, 255, np.uint8).view(padded)
    dirty["a"] = dirty["b"] = 0
    assert digest(clean) == digest(dirty)


def test_cycles_locks_and_much_sharing_are_taken_in_stride():
    def build(leaf):
        ring = [leaf, threading.Lock()]
        ring.append(ring)
        for _ in range(60):
            ring = [ring, ring]
        return [ring, *["x" * 10**7] * 10**5]

    assert digest(build(1)) == digest(build(1)) != digest(build(2))
