import re

import pytest

from farmcore.settings import Settings
from tests.settings.reference import PAGE, current_page

EXAMPLES = [
    example
    for name in ("settings.md", "remote.md")
    for example in re.findall(r"```toml\n(.*?)```", PAGE.with_name(name).read_text(), re.DOTALL)
]


def test_the_reference_is_current():
    assert PAGE.read_text() == current_page(), "run `python -m tests.settings.reference`"


@pytest.mark.parametrize("example", EXAMPLES, ids=range(len(EXAMPLES)))
def test_the_example_files_load(places, example):
    places.user.write_text(example)
    for profile in re.findall(r"\[profiles\.(\w+)\]", example) or [None]:
        assert Settings.load(profile=profile) != Settings(profile=profile)
