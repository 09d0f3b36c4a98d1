"""A column of dates or times. It is recognised so that it is not learnt as categories."""

import re
from dataclasses import dataclass

import numpy as np

from pyro_vbc.data.columns.base import Column
from pyro_vbc.data.columns.category import text_counts
from pyro_vbc.data.examples import Table

_DATE = re.compile(
    r"(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{2,4}|\d\d?\.?[- ][^\W\d]{3,9}\.?[- ,]+\d{2,4}"
    r"|[^\W\d]{3,9}\.? \d\d?, \d{4})([ T].*)?|\d\d?:\d\d(:\d\d)?.{0,10}"
)


@dataclass(frozen=True)
class Date(Column):
    kind = "date"

    @classmethod
    def detect(cls, table: Table, name: str) -> Column | None:
        if table.frame[name].dtype.kind != "M":
            counts = text_counts(table, name)
            varies = len(counts) and counts.max() < len(table)
            if not varies or np.mean([bool(_DATE.fullmatch(text)) for text in counts.index[:200]]) <= 0.9:
                return None
        return cls(name, "dates or times")
