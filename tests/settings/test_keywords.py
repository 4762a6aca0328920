import inspect

import pytest

from farmcore import Farm, Settings
from farmcore.keywords import CallOptionsDict


def test_every_option_of_a_call_is_told_apart_from_a_setting():
    for name in [*inspect.getfullargspec(Farm.run).kwonlyargs, *CallOptionsDict.__annotations__]:
        with pytest.raises(TypeError, match=f"'{name}' is no setting of a farm: give it to its run"):
            Settings.load(**{name: 1})
