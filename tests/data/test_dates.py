import datetime as dt
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from pyro_vbc import DataWarning, InputError, VBClassifier
from pyro_vbc.data.readers.memory import as_inputs
from pyro_vbc.data.tables.dates import is_date
from pyro_vbc.data.tables.schema import TableSchema

RNG = np.random.default_rng(0)
MOMENTS = [dt.datetime(2021, 1, 1) + dt.timedelta(minutes=int(m)) for m in RNG.integers(2_000_000, size=300)]
PARTS = [[m.year, m.month, m.day, m.weekday(), m.hour + m.minute / 60] for m in MOMENTS]
FORMS = [
    *("%Y-%m-%d %H:%M", "%Y-%m-%dT%H:%M:%S.%fZ", "%Y-%m-%dT%H:%M:%S+05:30", "%Y/%m/%d %H:%M:%S UTC"),
    *("%d/%m/%Y %H:%M", "%m/%d/%Y %I:%M %p", "%d.%m.%Y %H:%M", "%d-%m-%y %H:%M", "%m/%d/%y %H:%M:%S -0800"),
    *("%d %b %Y %H:%M", "%d-%b-%Y %H:%M", "%B %d, %Y %I:%M %p"),
    *(
        "%d-%m-%Y %H.%M",
        "%d.%m.%Y %H.%M.%S",
        "%Y년 %m월 %d일 %H:%M",
        "%Y年%m月%d日%H:%M",
        "%Y. %m. %d. %H:%M",
    ),
]


def table(cells):
    return as_inputs(pd.DataFrame({"when": cells}))


def written(form, moments=MOMENTS):
    return table([moment.strftime(form) for moment in moments])


def encoded(schema, inputs):
    return schema.encode(inputs).take(slice(None)).numpy()


@pytest.mark.parametrize("form", FORMS)
def test_every_spelling_gives_the_calendar_parts(form):
    schema = TableSchema.fit(written(form))
    for inputs in (written(form), written(FORMS[0]), table(MOMENTS)):
        np.testing.assert_allclose(encoded(schema, inputs), PARTS, atol=1e-4)


def test_a_typed_column_keeps_its_own_clock():
    local = table(pd.DatetimeIndex(MOMENTS).tz_localize("Asia/Tokyo"))
    np.testing.assert_allclose(encoded(TableSchema.fit(local), local), PARTS, atol=1e-4)


@pytest.mark.parametrize(("form", "parts"), [("%H:%M", ["hour"]), ("2024-%m-01", ["month", "weekday"])])
def test_only_the_parts_that_vary_are_inputs(form, parts):
    assert TableSchema.fit(written(form)).columns[0].parts == parts


def test_an_ambiguous_order_is_refused_and_a_flag_settles_it(cli, refused):
    early_days = [moment for moment in MOMENTS if moment.day <= 12]
    frame = pd.DataFrame(
        {
            "when": [m.strftime("%d/%m/%Y") for m in early_days],
            "y": [m.month > 6 for m in early_days],
        }
    )
    frame.to_csv("t.csv", index=False)
    words = ["train", "--data", "t.csv", "--target", "y", "--members", 2, "--epochs", 1, "--out", "run"]
    assert "--date-order day-first" in refused(*words)
    assert "dates (day-first), as year, month, day, weekday" in cli(*words, "--date-order", "day-first").err
    schema = VBClassifier.load("run")._predictor.schema
    assert encoded(schema, table(["03/04/2022"])).tolist() == [[2022, 4, 3, 6]]
    with pytest.raises(InputError, match=r"row 1, column 'when': '04/23/2022' is not day-first"):
        encoded(schema, table(["03/04/2022", "04/23/2022"]))


def test_after_training_on_iso_dates_each_cell_must_show_its_own_order():
    schema = TableSchema.fit(written("%Y-%m-%d"))
    clear = ["04/23/2022", "23/05/2022", "03.04.2022", "06/06/2022"]
    assert encoded(schema, table(clear))[:, 1:3].tolist() == [[4, 23], [5, 23], [4, 3], [6, 6]]
    for cells in (["03/04/2022"], ["03/04/2022", "04/23/2022"]):
        with pytest.raises(InputError, match=r"'03/04/2022' may have the day or the month first"):
            encoded(schema, table(cells))


def test_predict_takes_the_order_of_a_file_that_was_saved_again(cli, refused):
    x = pd.DataFrame({"when": MOMENTS})
    model = VBClassifier(members=1, epochs=2).fit(x, x.when.dt.month > 6)
    model.save("run")
    x.to_csv("new.csv", index=False, date_format="%m/%d/%Y %H:%M")
    assert "--date-order month-first" in refused("predict", "run", "new.csv")
    cli("predict", "run", "new.csv", "--date-order", "month-first", "--out", "answers.csv")
    np.testing.assert_allclose(pd.read_csv("answers.csv").p_True, model.predict_proba(x)[:, 1], atol=1e-5)


def test_a_zones_abbreviation_spoils_only_its_own_row():
    x = pd.DataFrame({"when": pd.DatetimeIndex(MOMENTS, tz="UTC")})
    model = VBClassifier(members=1, epochs=1).fit(x, x.when.dt.hour > 11)
    answers = model.decide(pd.DataFrame({"when": ["2022-03-04 10:00 EST", "2022-03-04 10:00 +01:00"]}))
    assert answers.reason.str.startswith("malformed").tolist() == [True, False]


def test_a_stated_order_serves_at_prediction_though_training_did_not_need_it():
    for inputs in (written("%Y-%m-%d"), table(MOMENTS)):
        schema = TableSchema.fit(replace(inputs, date_order="month-first"))
        assert encoded(schema, table(["03/04/2022"]))[:, 1:3].tolist() == [[3, 4]]


def test_a_placeholder_settles_no_order():
    cells = [moment.strftime("%Y-%m-%d") for moment in MOMENTS] + ["00/00/0000"]
    assert TableSchema.fit(table(cells)).columns[0].order == ""


@pytest.mark.parametrize("form", ["%y/%m/%d %H:%M", "%y.%m.%d %H:%M"])
def test_a_short_year_that_may_come_first_is_refused_until_it_is_stated(form):
    with pytest.raises(InputError, match=r"the day or the year first.*--date-order year-first"):
        TableSchema.fit(written(form))
    schema = TableSchema.fit(replace(written(form), date_order="year-first"))
    np.testing.assert_allclose(encoded(schema, written(form)), PARTS, atol=1e-4)


def test_a_year_that_can_be_no_day_shows_its_place():
    inputs = table(["98/03/15", "99/12/01", "01/02/03"])
    assert encoded(TableSchema.fit(inputs), inputs)[:, :3].tolist() == [
        [1998, 3, 15],
        [1999, 12, 1],
        [2001, 2, 3],
    ]


@pytest.mark.parametrize(("low", "high", "kind"), [(0, 100, "ignored"), ((1, 0, 10), (3, 3, 13), "category")])
def test_codes_in_the_shape_of_dates_are_not_dates(low, high, kind):
    rng = np.random.default_rng(0)
    codes = [f"{a}-{b}-{c:02}" for a, b, c in rng.integers(low, high, (300, 3))]
    inputs = as_inputs(pd.DataFrame({"code": codes, "size": rng.normal(size=300)}))
    assert TableSchema.fit(inputs).columns[0].kind == kind


def test_both_orders_in_one_column_are_refused():
    with pytest.raises(InputError, match="'04/23/2022' is not day-first"):
        TableSchema.fit(table(["23/04/2022", "24/04/2022", "04/23/2022"]))


def test_what_is_no_date_counts_as_empty():
    schema = TableSchema.fit(written("%Y-%m-%d"))
    with pytest.warns(DataWarning, match="5 empty cells"):
        rows = encoded(schema, table(["", "NA", "2023-02-30", "2023", "soon", "2023-02-28"]))
    assert np.isnan(rows[:5]).all() and rows[5].tolist() == [2023, 2, 28, 1]


def test_weekends_are_learnt_and_new_dates_are_no_drift():
    x = pd.DataFrame({"when": MOMENTS, "size": RNG.normal(size=300)})
    model = VBClassifier(members=4, epochs=25).fit(x, x.when.dt.day_of_week > 4)
    new = pd.DataFrame({"when": pd.date_range("2023-05-01", periods=280, freq="3h"), "size": x["size"][:280]})
    assert model.score(new, new.when.dt.day_of_week > 4) > 0.95
    assert not model.drift(new)["drifted"]
    with pytest.raises(InputError, match="lacks the columns 'when'"):
        model.predict(new[["size"]])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        *[("2024年3月5日(火)", True), ("2024년 3월 5일 오후 3:20", True), ("2024.3.5.", True)],
        *[("2023.1.0.245", False), ("2024.3.5.12", False), ("2024年3月5日发票金额有误", False)],
    ],
)
def test_a_version_or_a_text_that_starts_like_a_date_is_none(text, expected):
    assert is_date(text) == expected
