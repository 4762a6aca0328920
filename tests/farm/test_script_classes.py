"""Classes and functions of a script, which a slot must make anew, behave there as in a plain loop."""

from tests.support import run_script

CHECK = """
        from farmcore import Farm
        farm = Farm(scheduler="local", cores=1, workdir="/", progress=False)
        def check(fn, items=range(20)):
            found, wanted = list(farm.run(fn, items, chunk_size=20)), list(map(fn, items))
            assert found == wanted, (found[0], wanted[0])
"""


def test_classes_keep_what_is_settled_when_they_are_made(tmp_path):
    script = """
        import dataclasses, enum, functools, msgspec
        @dataclasses.dataclass(slots=True)
        class Point:
            x: int
            def plus(self, n):
                return Point(self.x + n)
            next = functools.partialmethod(plus, 1)
        check(lambda point: point.next(), [Point(i) for i in range(20)])

        class Planet(enum.Enum):
            EARTH = HOME = 6, 2
            def __init__(self, mass, radius):
                self.density = mass / radius
        class Mode(enum.Flag):
            READ, WRITE, BOTH = 1, 2, 3
        def look(x):
            return Planet["HOME"].density, Mode.BOTH.name
        check(look)
        Planet.EARTH.density = 0
        check(look)

        class Base(msgspec.Struct, kw_only=True, tag=True, rename="camel"):
            max_depth: int = 1
        class Tree(Base):
            size: int
            parts: list[Tree] = []
            def __post_init__(self):
                self.size = abs(self.size)
        def grow(tree):
            text = msgspec.json.encode(Tree(-1, [tree]))
            return text, msgspec.json.decode(text, type=Tree)
        check(grow, [Tree(i) for i in range(20)])
        print("done")
    """
    assert "done" in run_script(tmp_path, CHECK + script)


def test_nested_code_and_type_objects_arrive_whole(tmp_path):
    script = """
        import dataclasses, xml.dom.minidom
        from typing import ClassVar, NewType
        RATE = 3
        def nested(x):
            @dataclasses.dataclass
            class Config:
                shared: ClassVar[int] = 0
                rate: int = RATE
            return Config().rate, Config(x).rate, list(map(lambda x: xml.dom.minidom.Node.TEXT_NODE, [x]))
        check(nested)

        Id = NewType("Id", int)
        type Json = list[Json] | int
        class Node[T: Node, U = int]:
            pass
        def typed(x: Id):
            return Id(x), Node[str].__args__, Json.__value__.__args__[0].__args__[0] is Json
        check(typed)
        print("done")
    """
    assert "done" in run_script(tmp_path, CHECK + script)


def test_exceptions_come_back_as_themselves_alone_or_in_a_group(tmp_path):
    script = """
        import dataclasses
        @dataclasses.dataclass(frozen=True)
        class Frozen(Exception):
            code: int
        @dataclasses.dataclass(slots=True)
        class Slotted(Exception):
            code: int = 0
        def errors():
            return Frozen(code=1), Slotted(code=2)
        def fail(place):
            raise [*errors(), ExceptionGroup("both", errors())][place]
        *alone, group = [farm.submit(fail, place).exception() for place in range(3)]
        assert tuple(alone) == group.exceptions == errors()
        print(group)
    """
    assert "both (2 sub-exceptions)" in run_script(tmp_path, CHECK + script)


def test_a_function_that_uses_a_named_tuple_is_pickled_once(tmp_path):
    script = """
        from typing import NamedTuple
        from farmcore.wire.shipping import Freezer
        class Pair(NamedTuple):
            first: int
        def make(x):
            return Pair(x)
        freezer = Freezer({})
        print(freezer.function(make) is freezer.function(make))
    """
    assert "True" in run_script(tmp_path, script)
