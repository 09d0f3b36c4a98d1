"""Columns that look like IDs and are not: strings, quantities, durations, odd dates and vectors."""

import datetime as dt
import warnings

import numpy as np
import pandas as pd
import pytest

from pyro_vbc import DataWarning, InputError, VBClassifier
from pyro_vbc.data.readers.memory import as_inputs
from pyro_vbc.data.schema import Missing
from pyro_vbc.data.tables.columns import detect_column
from pyro_vbc.data.tables.schema import TableSchema

RNG = np.random.default_rng(0)
N = 300
Y = RNG.integers(2, size=N)
SECONDS = RNG.integers(60, 20_000, N)
MOMENTS = [dt.datetime(2023, 1, 1) + dt.timedelta(minutes=int(m)) for m in RNG.integers(900_000, size=N)]


def table(cells):
    return as_inputs(pd.DataFrame({"c": cells}))


def encoded(cells, trained_on=None):
    schema = TableSchema.fit(table(cells if trained_on is None else trained_on))
    schema = TableSchema.from_json(schema.to_json())
    return schema.encode(table(cells), Missing()).take(slice(None)).numpy()


def word(rng=RNG):
    return "".join(rng.choice(list("abcdefghik"), 6))


def amenities(y):
    return [*RNG.choice(list("abcdefghijkl"), 4, replace=False).tolist(), ["wifi", "pool"][y]]


STRINGS = {
    "bank lines": lambda y: f"CARD PAYMENT {['BREADBARN', 'SKYHOP AIR'][y]} REF{RNG.integers(99999)}",
    "urls": lambda y: f"https://{word()}.example/{['docs', 'login'][y]}/{word()}",
    "emoji": lambda y: " ".join([*RNG.choice(list("📦🚗🕒🍕🏠🐱🌲🎈"), 4), "👍👎"[y]]),
    "several values": lambda y: "|".join(amenities(y)),
    "typed lists": amenities,
}


@pytest.mark.parametrize("kind", STRINGS)
def test_strings_that_predict_the_label_are_learnt(kind):
    x = pd.DataFrame({"c": [STRINGS[kind](y) for y in Y], "coin": RNG.integers(2, size=N)})
    model = VBClassifier(members=2).fit(x[:220], Y[:220])
    assert model.score(x[220:], Y[220:]) >= 0.9


def test_a_plain_list_of_urls_has_no_identical_rows():
    urls = [STRINGS["urls"](y) for y in Y]
    with warnings.catch_warnings(action="error", category=DataWarning):
        model = VBClassifier(epochs=8, members=2).fit(urls[:220], Y[:220])
    assert model.score(urls[220:], Y[220:]) >= 0.9


def test_strings_that_predict_nothing_are_seldom_kept():
    kinds = []
    for rng in map(np.random.default_rng, range(20)):
        cells = [f"{rng.choice(['AB', 'CD'])}-{word(rng)}" for _ in range(150)]
        kinds.append(detect_column(table(cells), "c", rng.integers(2, size=150)).kind)
    assert kinds.count("ignored") >= 19


@pytest.mark.parametrize("form", ["T-{i:05}", "Patient record {i}", "{y}/img_{i}.jpg"])
def test_running_numbers_and_file_names_stay_ids_in_a_sorted_file(form):
    y = np.sort(Y)
    cells = [form.format(i=i, y=["cat", "dog"][label]) for i, label in enumerate(y)]
    assert detect_column(table(cells), "c", y).kind == "ignored"


def test_a_code_that_only_names_its_group_is_an_id():
    groups = np.arange(N) // 6
    names = [word() for _ in range(N)]
    cells = [f"{names[group]}/{word()[:2]}" for group in groups]
    assert detect_column(table(cells), "c", Y[groups]).kind == "text"
    assert detect_column(table(cells), "c", Y[groups], groups).kind == "ignored"


@pytest.mark.parametrize(
    "form", ["{:.1f} kg", "{:.1f}kg", "{:,.1f} sq ft", "{:.1f} °C", "USD {:.1f}", "{:.1f} m"]
)
def test_a_number_with_a_unit_is_a_number(form):
    values = SECONDS / 10
    cells = [form.format(value) for value in values]
    np.testing.assert_allclose(encoded([*cells, "NA"])[:, 0], [*values, np.nan], rtol=1e-6)
    np.testing.assert_allclose(encoded(values, trained_on=cells)[:, 0], values, rtol=1e-6)


def test_a_decimal_comma_before_a_unit():
    assert encoded([f"{value},5 kg" for value in range(40)])[:2, 0].tolist() == [0.5, 1.5]


def test_two_units_are_an_error_that_names_both():
    kilograms = [f"{value / 10} kg" for value in SECONDS]
    for cells, trained_on in (([*kilograms, "90 lb"], None), (["90 lb"], kilograms)):
        with pytest.raises(InputError, match="has the units 'kg', 'lb'"):
            encoded(cells, trained_on)


@pytest.mark.parametrize(
    "cells", [["36 months", "60 months"] * 50, [f"{r}{s}" for r in range(9) for s in "ABC"] * 5]
)
def test_terms_and_seats_stay_categories(cells):
    assert detect_column(table(cells), "c").kind == "category"


@pytest.mark.parametrize(
    "spell",
    [
        lambda s: f"{s // 60}:{s % 60:02}",
        lambda s: f"{s // 3600}:{s // 60 % 60:02}:{s % 60:02}" if s >= 3600 else f"{s // 60}:{s % 60:02}",
        lambda s: f"{s // 3600}h {s // 60 % 60}m {s % 60}s",
        lambda s: f"{s // 60} mins, {s % 60} secs",
        lambda s: f"PT{s // 60}M{s % 60}S",
        lambda s: str(pd.Timedelta(seconds=s)),
    ],
)
def test_a_duration_is_its_seconds(spell):
    cells = list(map(spell, SECONDS.tolist()))
    assert encoded(cells)[:, 0].tolist() == SECONDS.tolist()
    assert encoded(pd.to_timedelta(SECONDS, "s"), trained_on=cells)[:, 0].tolist() == SECONDS.tolist()
    with pytest.raises(InputError, match="'12' is not a duration"):
        encoded([12], trained_on=cells)


@pytest.mark.parametrize(
    "form",
    [
        *("%a, %d %b %Y %H:%M:%S +0000", "%d/%m/%Y, %H:%M:%S", "[%d/%b/%Y:%H:%M:%S -0700]", "%Y%m%d%H%M%S"),
        *("%a %b %d %H:%M:%S +0000 %Y", "%a %b %d %Y %H:%M:%S GMT+0900 (Japan Standard Time)", "%c"),
        *("%A, %B %d, %Y at %I:%M %p", "%Y%m%dT%H%M%SZ"),
    ],
)
def test_timestamps_as_programs_write_them(form):
    np.testing.assert_allclose(encoded([moment.strftime(form) for moment in MOMENTS]), encoded(MOMENTS))


@pytest.mark.parametrize("kind", [str, int])
def test_compact_dates_equal_iso_dates(kind):
    days = sorted({moment.date() for moment in MOMENTS})
    compact = [kind(day.strftime("%Y%m%d")) for day in days]
    np.testing.assert_array_equal(encoded(compact), encoded([day.isoformat() for day in days]))
    assert detect_column(table(RNG.integers(19_000_000, 21_000_000, N)), "c").kind == "number"


@pytest.mark.parametrize("zone", ["Asia/Tokyo", "America/New_York"])
@pytest.mark.parametrize("typed", [True, False])
def test_the_same_instants_in_another_zone_are_the_same_row(zone, typed):
    instants = pd.DatetimeIndex(MOMENTS, tz="UTC")
    local = instants.tz_convert(zone) if typed else instants.tz_convert(zone).map(pd.Timestamp.isoformat)
    for other in (
        instants,
        instants.strftime("%Y-%m-%dT%H:%M:%SZ"),
        instants.tz_convert("Asia/Kolkata").astype(str),
    ):
        np.testing.assert_array_equal(encoded(other, trained_on=local), encoded(local))


def test_an_unclear_zone_gets_a_message():
    with pytest.raises(InputError, match="the time is in 'CST'"):
        encoded(["2024-01-05 10:00 CST"], trained_on=pd.DatetimeIndex(MOMENTS, tz="UTC"))
    with pytest.warns(DataWarning, match="has a time zone, and the run knows none"):
        encoded(["2024-01-05T10:00:00+09:00"], trained_on=MOMENTS)


@pytest.mark.parametrize("cell", ["45267", 45267, 45267.5, 1700000000])
def test_day_numbers_in_a_column_of_dates_are_refused(cell):
    with pytest.raises(InputError, match=f"column 'c': {cell} is a number"):
        encoded([cell], trained_on=MOMENTS)


@pytest.mark.parametrize("spell", [lambda v: v, np.array, str, lambda v: str(np.array(v))])
def test_equally_long_lists_are_that_many_numbers(spell):
    vectors = RNG.normal(size=(40, 5)).round(2)
    cells = [*map(spell, vectors.tolist()), None]
    np.testing.assert_allclose(encoded(cells), [*vectors, [np.nan] * 5], rtol=1e-6)
    with pytest.raises(InputError, match="row 0, column 'c': the cell is not a list of 5 numbers"):
        encoded([spell([1.0, 2.0])], trained_on=cells)


def test_vectors_alone_are_learnt_with_no_identical_rows():
    x = pd.DataFrame({"embedding": list(RNG.normal(size=(N, 4)) + 3 * Y[:, None])})
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*identical")
        assert VBClassifier(epochs=5, members=2).fit(x, Y).score(x, Y) > 0.95
