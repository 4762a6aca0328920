import numpy

from farmcore.wire import shipping


def test_a_name_follows_every_byte_of_a_large_array(monkeypatch):
    monkeypatch.setattr(shipping, "_GMAC_BYTES", 100_000)
    array = numpy.zeros(250_001, "u1")
    names = [shipping.freeze(array, {}).name]
    for place in (0, 99_999, 100_000, 250_000):
        array[place] = 1
        names.append(shipping.freeze(array, {}).name)
        array[place] = 0
    assert len(set(names)) == 5 and shipping.freeze(array.copy(), {}).name == names[0]
