"""The user's code reaches workers that cannot see its files, and is never stale."""

import threading

import pytest

from farmcore import TransferError
from tests.support import run_script, write_files

HEAD = """
        import importlib, os, shutil, sys
        from farmcore import *
        sys.dont_write_bytecode = True
        farm = Farm(scheduler="local", cores=1, workdir="/", progress=False)
"""


def test_own_modules_work_where_the_job_cannot_see_them(tmp_path):
    files = {
        "src/shapes/__init__.py": "from .core import *",
        "src/shapes/core.py": """
            import dataclasses, enum, functools, threading
            LOCK, MISSING = threading.Lock(), object()
            class Colour(enum.Enum):
                RED = 1
            @dataclasses.dataclass
            class Square:
                side: int
            class Odd(Exception):
                pass
            @functools.cache
            def area(side, scale=MISSING):
                from . import late
                with LOCK:
                    return side * side * (late.ONE if scale is MISSING else scale)
        """,
        "src/shapes/late.py": "import spaces.deep.unit\nONE = spaces.deep.unit.ONE",
        "src/spaces/deep/unit.py": "ONE = 1",
        "src/lazy.py": "def check(x):\n    import shapes\n    raise shapes.Odd(x)",
    }
    write_files(tmp_path, files)
    script = """
        sys.path.insert(0, "src")
        import functools, shapes
        class Mine:
            def __init__(self, x): self.x = x
        @functools.cache
        def one(): return 1
        def grow(square, colour):
            from shapes import Colour, Square
            assert isinstance(square, Square) and colour is Colour.RED
            return Square(shapes.area(square.side)), Mine(one())
        def fail():
            import lazy
            lazy.check(3)
        gate = farm.submit(os.system, f"until [ ! -e {os.getcwd()}/src ]; do sleep 0.01; done")
        failure, grown = farm.submit(fail), farm.submit(grow, shapes.Square(3), shapes.Colour.RED)
        shutil.rmtree("src")
        square, mine = grown.result()
        assert square == shapes.Square(9) and type(mine) is Mine and mine.x == 1
        assert type(failure.exception()) is shapes.Odd
        assert "raise shapes.Odd(x)" in str(failure.exception().__cause__)
    """
    run_script(tmp_path, HEAD + script)


def test_edits_take_effect_on_the_next_call_to_a_warm_farm(tmp_path):
    module = """
        import math as maths
        SCALE, TABLE = 1, {"k": 1}
        def settings(_): return maths.__name__, Model._weights
        def size(): return len(TABLE)
        class Model:
            bias, _weights = 0, []
            def predict(self, x): return x * SCALE + self.bias
        def helper(x): return x * SCALE * TABLE["k"]
        def f(x): return helper(x)
    """
    write_files(tmp_path, {"mine.py": module})
    script = """
        import cmath, mine
        def both(fn, x=1):
            a, b = farm.submit(fn, x).result(), farm.run(fn, [x])[0]
            assert a == b == fn(x), (a, b, fn(x))
            return a
        supervisor, slot = farm.submit(lambda: (os.getppid(), os.getpid())).result()

        k, items = 1, [1]
        class Local:
            def get(self): return k
        def inner(): return k + sum(items)
        def outer(x): return inner() + Local().get()
        assert both(outer) == 3
        assert type(farm.submit(Local).result()) is Local
        k = 2
        assert both(outer) == 5
        items.append(10)
        assert both(outer) == 15
        def inner(): return 0
        assert both(outer) == 2
        Local.get = lambda self: 7
        assert both(outer) == 7

        assert both(mine.f) == 1
        mine.SCALE = 2
        assert both(mine.f) == both(lambda x: mine.f(x)) == 2
        mine.TABLE["k"] = 3
        assert both(mine.f) == 6
        mine.Model.bias, mine.SCALE = 5, 4
        assert both(lambda model: model.predict(1), mine.Model()) == 9
        helper, mine.helper = mine.helper, lambda x: "patched"
        assert both(mine.f) == "patched"
        assert farm.submit(os.getpid).result() == slot

        mine.helper = helper
        assert both(mine.f) == 12
        mine.maths, mine.Model._weights = cmath, [7]
        assert both(mine.settings) == ("cmath", [7])
        mine.TABLE.update(dict.fromkeys(range(50_000)))
        assert both(lambda fn: fn(), mine.size) == 50_001
        mine.helper = lambda x: "patched"

        steps = {"only": lambda: "old"}
        def step(_): return steps["only"]()
        def action(): return "old"
        steps["only"] = action
        assert both(step) == "old"
        def action(): return "new"
        steps["only"] = action
        assert both(step) == "new"

        open("mine.py", "w").write("def f(x): return 'new'")
        assert both(mine.f) == "patched"
        importlib.reload(mine)
        assert both(mine.f) == "new"
        now = farm.submit(lambda: (os.getppid(), os.getpid())).result()
        assert now[0] == supervisor and now[1] != slot
    """
    run_script(tmp_path, HEAD + script)


def test_a_function_is_as_it_was_when_it_was_submitted(tmp_path):
    write_files(
        tmp_path, {"mine.py": "K = 0\ndef f(): return K", "edited.py": "def f(): return 'as imported'"}
    )
    script = """
        import edited, mine
        open("edited.py", "w").write("def f(): return 'edited since'")
        def get(): return k
        futures = []
        for k in range(50):
            mine.K = -k
            futures += farm.submit(get), farm.submit(mine.f)
        assert [f.result() for f in futures] == [x for k in range(50) for x in (k, -k)]
        class Reader:
            def read(self): return k
        def through_class(_): return Reader().read()
        maps = []
        for k in (1, 2, 1):
            assert farm.submit(through_class, 0).result() == k
            maps.append(farm.map(through_class, range(5), buffersize=1))
        assert list(zip(*maps)) == [(1, 2, 1)] * 5
        assert farm.submit(edited.f).result() == "as imported"
    """
    run_script(tmp_path, HEAD + script)


def test_an_absent_module_gives_one_error_with_the_workers_path(tmp_path):
    write_files(tmp_path, {"site-packages/only_here.py": "def f(x): return x"})
    script = """
        sys.path.append(os.path.abspath("site-packages"))
        import only_here
        events = []
        farm.subscribe(events.append)
        try:
            farm.run(only_here.f, range(1000), on_error="collect")
        except CallsFailed as failure:
            (error,) = failure.results.errors.values()
            print(repr(error), *error.__notes__, "only_here" in str(failure))
        assert isinstance(farm.submit(only_here.f, 1).exception(), ModuleNotFoundError)
        assert [e.kind for e in events].count("job_submitted") == 1
    """
    output = run_script(tmp_path, HEAD + script)
    assert "No module named 'only_here'" in output and "sys.path ['" in output and output.endswith("True\n")


def test_dumps_carries_own_modules_to_a_process_that_ships_them_on(tmp_path):
    write_files(tmp_path, {"a/mine.py": "K = 1\ndef f(x): return K * x"})
    run_script(
        tmp_path / "a", "import farmcore, mine\nmine.K = 4\nopen('../f', 'wb').write(farmcore.dumps(mine.f))"
    )
    (tmp_path / "a/mine.py").unlink()
    run_script(tmp_path, HEAD + "        assert farm.run(loads(open('f', 'rb').read()), [2]) == [8]")


def test_a_function_that_cannot_travel_is_refused_before_any_job(new_farm):
    lock, farm = threading.Lock(), new_farm()
    with pytest.raises(TransferError, match=r"cannot be pickled.*lock"):
        farm.submit(lambda: lock.locked())
    assert not farm.status().folder
