from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from farmcore.units import format_size, format_time, parse_seconds, parse_size, parse_time


@pytest.mark.parametrize(
    "text", ["4G", "4g", "4GB", "4gb", "4 GiB", "4Gi", " 4096M ", "4\u00a0GB", "4194304k"]
)
def test_every_spelling_of_a_size_gives_the_same_bytes(text):
    assert parse_size(text) == 4 * 2**30


@pytest.mark.parametrize(
    "value",
    [4, "4096", 4.0, "1,5G", "4,000M", "G", "0G", "-4G", "4 gigs", "4G\n#SBATCH", "9" * 400 + "G", True],
)
def test_an_unclear_size_is_refused_with_an_example(value):
    with pytest.raises(ValueError, match=r"memory=.* with its unit"):
        parse_size(value)


@pytest.mark.parametrize(
    ("value", "hours"),
    [
        *(
            (text, 1.5)
            for text in ["90m", "90 min", "1.5h", "1h30m", "1 hour 30 minutes", "1:30:00", "00:90:00"]
        ),
        *((text, 36) for text in ["1-12:00:00", "1-12:00", "1-12", "36:0:0", "1.5d", "1D12H"]),
        (timedelta(hours=2), 2),
    ],
)
def test_times_as_cluster_users_type_them(value, hours):
    assert parse_time(value) == hours * 3600


@pytest.mark.parametrize(
    "value", [90, "90", "1:30", "1h30", "2 months", "0s", "-1h", "", "1:00:00:00", "1,5h"]
)
def test_a_time_that_schedulers_read_differently_is_refused(value):
    with pytest.raises(ValueError, match=r"walltime=.*02:00:00"):
        parse_time(value)


def test_a_bare_timeout_is_seconds():
    assert [parse_seconds(value, "t") for value in (0, 1.5, "30", "5m")] == [0, 1.5, 30, 300]
    for value in (-1, "nan", True):
        with pytest.raises(ValueError, match="t="):
            parse_seconds(value, "t")


@given(st.integers(1024, 2**50), st.integers(1, 10**7))
def test_what_messages_print_can_be_typed_back(n_bytes, seconds):
    assert parse_size(format_size(n_bytes)) == pytest.approx(n_bytes, rel=0.05)
    assert parse_time(format_time(seconds)) == pytest.approx(seconds, rel=0.02)
