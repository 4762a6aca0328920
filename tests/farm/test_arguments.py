"""Arguments reach the function, and results the caller, as in a plain loop, whatever the size of the chunks."""

import itertools

import numpy
import pandas
import pytest

from farmcore import CallsFailed

N = 3000
ODD_NAMES = ["a b", "class", "ﬁt", "__debug__", "x=1), print(1", "item", "fn", "names", "common_0", ""]


def given(*args, **kwargs):
    return args, list(kwargs.items())


@pytest.mark.parametrize("n_iterables", [0, 1, 2])
@pytest.mark.parametrize("columns", [[], ["a"], ["a", *ODD_NAMES[:5], "b"]])
@pytest.mark.parametrize("as_dicts", [False, True])
def test_iterables_rows_and_common_keep_their_names_and_order(any_farm, n_iterables, columns, as_dicts):
    iterables = [range(place, place + 300) for place in range(n_iterables)]
    rows = [{name: f"{name}{i}" for name in columns} for i in range(300)]
    common = {name: len(name) for name in ["k", *ODD_NAMES[5:]]}
    found = any_farm.run(given, *iterables, rows=rows if as_dicts else pandas.DataFrame(rows), common=common)
    assert found == [given(*args, **row, **common) for *args, row in zip(*iterables, rows, strict=True)]


def test_map_takes_its_iterables_as_they_are_and_stops_at_the_shortest(any_farm):
    first, second = list(range(N)), numpy.arange(N + 5)
    results = any_farm.map(given, first, second)
    first.clear()
    second[:] = 0
    expected = [given(i, i) for i in range(N)]
    assert list(results) == expected
    assert list(any_farm.map(given, range(N), itertools.count())) == expected
    assert list(any_farm.map(given, itertools.count(), range(N), buffersize=500)) == expected


@pytest.mark.parametrize("odd", [True, 1.0, 2**70, numpy.int64(1), None, "1", (1,)])
def test_one_result_of_another_type_among_numbers_keeps_it(any_farm, odd):
    results = any_farm.run(lambda i: odd if i % 1000 == 777 else i, range(N), chunk_size=1000)
    assert repr(list(results)) == repr([odd if i % 1000 == 777 else i for i in range(N)])


def test_nested_results_keep_their_types_and_what_they_share(any_farm):
    def nested(i):
        inner = [i, {i}, bytearray(2)]
        if i % 1000 > 900:
            inner.append([numpy.float32(i), bytes(70_000), inner][i % 3])
        return [{"a": i}, {"a": inner, "b": inner}, (inner, inner), b"flat"][i % 4]

    results = any_farm.run(nested, range(N), chunk_size=1000)
    assert repr(list(results)) == repr(list(map(nested, range(N))))
    assert all(first is second for first, second in results[2::4])


def test_a_traceback_starts_in_the_function(farm):
    with pytest.raises(CallsFailed) as caught:
        farm.run(lambda a, b: a / b, [1], [0])
    assert str(caught.value.results.errors[0].__cause__).count('File "') == 1
