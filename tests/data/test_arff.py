from pathlib import Path

import numpy as np
import pytest

from pyro_vbc import InputError
from pyro_vbc.data.examples import ReadOptions
from pyro_vbc.data.readers.sources import read_for_training
from pyro_vbc.data.schema import Missing
from pyro_vbc.data.tables.schema import TableSchema

SPARSE = """% the first two attributes are labels
@RELATION 'mail: -C 2'
@attribute spam{0,1}
@attribute 'has file' {0,1}
@attribute size NUMERIC
@attribute\twords numeric
@data
{0 1,2 0.5}
{1 1,3 2}
{}
"""
DENSE = """@relation 'cars: -C -2'
@attribute mass real
@attribute paint {red,'sky blue'}
@attribute rusty {1,0}
@attribute loud {1,0}
@data
1.5,red,1,0
?,'sky blue',0,1
2.5,red,?,1
"""


def read(text, name="set-train.arff"):
    Path(name).write_text(text)
    examples = read_for_training(name, ReadOptions())[0]
    rows = TableSchema.fit(examples.inputs).encode(examples.inputs, Missing())
    return examples, rows.take(slice(None)).numpy()


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_sparse_rows_with_mekas_count(line_end):
    examples, x = read(SPARSE.replace("\n", line_end))
    assert examples.label_names == ["spam", "has file"]
    assert examples.labels.tolist() == [[1, 0], [0, 1], [0, 0]]
    assert x.tolist() == [[0.5, 0], [0, 2], [0, 0]]
    assert examples.inputs.frame.sparse.density < 0.5


def test_the_value_counts_and_not_its_position():
    examples, x = read(DENSE)
    assert examples.labels.tolist() == [[1, 0], [0, 1], [-1, 1]]
    np.testing.assert_array_equal(x, [[1.5, 0], [np.nan, 1], [2.5, 0]])


def test_a_nominal_left_out_of_a_sparse_row_is_its_first_value():
    assert read(SPARSE.replace("spam{0,1}", "spam {1,0}").replace("{0 1,", "{0 0,"))[0].labels[
        :, 0
    ].tolist() == [0, 1, 1]


def test_mulans_xml_is_found_beside_the_file():
    plain = DENSE.replace("'cars: -C -2'", "cars")
    with pytest.raises(InputError, match="--target"):
        read(plain)
    Path("set.xml").write_text(
        '<labels xmlns="urn:mulan"><label name="loud"><label name="rusty"/></label></labels>'
    )
    assert read(plain)[0].label_names == ["rusty", "loud"]


@pytest.mark.parametrize("row", ["{999999999999 1}", "{2 abc}", "{0 7}", "1,0"])
def test_a_bad_row_is_refused(row):
    with pytest.raises(InputError, match=r"set-train\.arff is not valid ARFF"):
        read(SPARSE + row + "\n")
