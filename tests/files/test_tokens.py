import doctest
from datetime import date, datetime, timedelta
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.files.streams import seeded
from tokenbus import tokens
from tokenbus.contracts.errors import UsageError


def test_the_docstrings_are_true():
    assert doctest.testmod(tokens) == (0, 2)


@seeded
@given(st.integers(-50, 50), st.integers(-50, 50), st.integers(1, 30))
def test_number_ranges_hold_each_number_once(first, last, size):
    ranges = [range(token["start"], token["end"]) for token in tokens.number_ranges(first, last, size)]
    assert [number for each in ranges for number in each] == list(range(first, last + 1))
    assert all(len(each) == size for each in ranges[:-1])


def test_ranges_are_lazy_and_take_the_text_of_a_variable():
    assert next(tokens.number_ranges("1", str(10**30), "10")) == {"start": 1, "end": 11}


@seeded
@given(
    st.dates(max_value=date(9997, 1, 1)),
    st.integers(0, 900),
    st.sampled_from(["days", "weeks", "months", "years"]),
    st.sampled_from([1, 2, 5, 10**9]),
)
def test_date_ranges_leave_no_gap(first, length, unit, count):
    last = first + timedelta(length)
    ranges = list(tokens.date_ranges(first, last, **{unit: count}))
    assert (ranges[0]["start"], ranges[-1]["end"]) == (str(first), str(last + timedelta(1)))
    assert all(one["end"] == other["start"] for one, other in pairwise(ranges))
    assert all(each["start"] < each["end"] for each in ranges)


@pytest.mark.parametrize(
    ("first", "last", "step", "starts"),
    [
        ("2024-01-31", "2024-04-01", {"months": 1}, "2024-01-31 2024-02-29 2024-03-31"),
        ("2024-02-29", "2026-02-28", {"years": 1}, "2024-02-29 2025-02-28 2026-02-28"),
        ("2024-12-23", "2025-01-06", {"weeks": 1}, "2024-12-23 2024-12-30 2025-01-06"),
        (datetime(2024, 1, 1, 18), "2024-01-02T23:30-05:00", {}, "2024-01-01 2024-01-02 2024-01-03"),
        ("2024-01-02", "2024-01-01", {}, ""),
    ],
)
def test_date_steps(first, last, step, starts):
    assert [each["start"] for each in tokens.date_ranges(first, last, **step)] == starts.split()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tokens.number_ranges(1, 9, 0), "size must be at least 1"),
        (lambda: tokens.number_ranges(1, None, 5), "last must be a whole number, not None"),
        (lambda: tokens.number_ranges(1.5, 9, 5), "first must be a whole number"),
        (lambda: tokens.date_ranges("31.01.2024", "2024-02-01"), "first must be a date"),
        (lambda: tokens.date_ranges("2024-01-01", "2024-02-01", days=-1), "days must be at least 1"),
        (lambda: tokens.date_ranges("2024-01-01", "2024-02-01", days=1, months=1), "only one of"),
        (lambda: tokens.line_chunks("large"), "size must be a number of bytes"),
        (lambda: tokens.line_chunks(0), "size must be at least 1"),
        (lambda: tokens.csv_chunks(delimiter="||"), "delimiter must be one ASCII character"),
    ],
)
def test_a_wrong_call_fails_at_once(call, message):
    with pytest.raises(UsageError, match=message):
        call()
