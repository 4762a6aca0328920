"""Scripts that use what recent Pythons have added."""

import sys

import pytest

from tests.support import run_script, write_files

needs_3_15 = pytest.mark.skipif(sys.version_info < (3, 15), reason="new in Python 3.15")
FARM = """
        import sys
        from farmcore import Farm
        sys.dont_write_bytecode = True
        farm = Farm(scheduler="local", cores=1, workdir="/", progress=False)
"""


def test_annotations_need_not_resolve_and_those_that_do_arrive(tmp_path):
    script = """
        import dataclasses, functools
        from typing import TYPE_CHECKING, Callable, NamedTuple, TypedDict, get_type_hints
        if TYPE_CHECKING:
            from nowhere import Frame
        type Numbers[T] = list[T]
        type Json = dict[str, Json] | int
        type Frames = list[Frame]
        def logged[**P, R](fn: Callable[P, R]) -> Callable[P, R]:
            @functools.wraps(fn)
            def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
                return fn(*args, **kwargs)
            return wrapper
        def plain(x: Frame, *, k: int = 1) -> Frame:
            return x * k
        def aliased(x: Numbers[int], y: Json = 0, z: Frames = 0):
            return x
        def generic[T: Frame, **P, *Ts](x: T, f: Callable[P, T] = None) -> tuple[*Ts]:
            return x
        for fn in plain, aliased, generic, logged(plain), functools.cache(plain):
            assert farm.run(fn, [3]) == [3] and farm.submit(fn, 4).result() == 4
        @functools.singledispatch
        def depth(x):
            return 0
        @depth.register
        def _(x: list):
            return 1 + depth(x[0])
        assert depth([1]) == 1 and farm.run(depth, [[[1]], 1]) == [2, 0]
        @dataclasses.dataclass
        class Box[T]:
            value: Frame
            def doubled(self) -> Box:
                return Box(2 * self.value)
        class Pair(NamedTuple):
            first: Frame
        class Row(TypedDict):
            scores: Numbers[float]
        assert farm.run(Box.doubled, [Box(i) for i in range(20)]) == [Box(2 * i) for i in range(20)]
        assert farm.run(Pair, [1]) == [Pair(1)]
        assert farm.submit(lambda: get_type_hints(Row)["scores"].__args__).result() == (float,)
        try:
            farm.run(plain, [1], [2])
        except TypeError as error:
            print(error)
    """
    assert "plain(x: Frame, *, k: int = 1) -> Frame cannot be called" in run_script(tmp_path, FARM + script)


@needs_3_15
def test_lazy_imports_of_own_modules_bring_their_source_and_state(tmp_path):
    scaled = "K = 1\ndef f(x):\n    return K * x"
    files = dict.fromkeys(["a.py", "b.py", "c.py", "pkg/d.py", "pkg/e.py"], scaled)
    files["pkg/__init__.py"] = ""
    files["pkg/user.py"] = """
        lazy import c, missing
        lazy from .e import f
        def g(x):
            return (c.f(x), f(x)) if x else missing.x
    """
    write_files(tmp_path / "src", files)
    script = """
        import importlib
        sys.path.insert(0, "src")
        lazy import a, pkg.d
        lazy from b import f
        from pkg.user import g
        for k, name in enumerate(["a", "b", "c", "pkg.e"], 2):
            importlib.import_module(name).K = k
        def work(x):
            return a.f(x), f(x), *g(x), pkg.d.f(x), type(pkg.d.__loader__).__name__
        print(farm.run(work, [1])[0])
    """
    assert "(2, 3, 4, 5, 1, 'Importer')" in run_script(tmp_path, FARM + script)


@needs_3_15
def test_lazy_imports_of_packages_happen_only_in_the_slot(tmp_path):
    script = """
        lazy import wave, missing
        lazy import xml.dom.minidom
        lazy import xml.sax
        lazy import email.mime.text as mail
        lazy from sched import scheduler as Timer
        lazy from timeit import timeit
        def work(x):
            found = wave.Error, xml.dom.minidom.Node, xml.sax.parse, mail.MIMEText, Timer, timeit
            return [each.__name__ for each in found] if x else missing.x
        assert farm.run(work, [1]) == ["Error Node parse MIMEText scheduler timeit".split()]
        assert not {"wave", "xml.dom.minidom", "xml.sax", "email.mime.text", "sched", "timeit"} & set(sys.modules)
        print(repr(farm.submit(work, 0).exception()))
    """
    assert "No module named 'missing'" in run_script(tmp_path, FARM + script)


@needs_3_15
def test_a_sentinel_stays_itself_and_a_frozendict_is_a_mapping(tmp_path):
    script = """
        NONE = sentinel("NONE")
        assert farm.run(lambda x: x is NONE and NONE, [NONE, 1]) == [NONE, False]
        print(farm.run(lambda a, b: frozendict(c=a + b), rows=[frozendict(a=1)], common=frozendict(b=2))[0])
    """
    assert "frozendict({'c': 3})" in run_script(tmp_path, FARM + script)
