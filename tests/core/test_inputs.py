import numpy as np
import pytest

from parity import UsageError
from parity.floats import FLOAT16
from parity.inputs import read_inputs

VALUES = [-20, 0.125, np.inf, np.nan]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_is_read_as_people_save_it(tmp_path, encoding):
    text = '# logits\r\n\N{MINUS SIGN}20\r\n\r\n  0x1p-3, \r\n"Infinity"\r\nNaN'
    (tmp_path / "x.txt").write_bytes(text.encode(encoding))
    np.testing.assert_array_equal(read_inputs(tmp_path / "x.txt").values, VALUES)


@pytest.mark.parametrize("dtype", ["<f2", ">f4", "<f8"])
def test_npy_is_read_in_any_float_type_shape_and_byte_order(tmp_path, dtype):
    np.save(tmp_path / "x.npy", np.array(VALUES, dtype).reshape(2, 2))
    np.testing.assert_array_equal(read_inputs(tmp_path / "x.npy").values, VALUES)


def test_a_comma_is_not_guessed_at(tmp_path):
    (tmp_path / "x.csv").write_text("1\n1,5\n")
    with pytest.raises(UsageError, match="line 2: '1,5' is not a number"):
        read_inputs(tmp_path / "x.csv")


def test_a_pickle_and_a_header_that_claims_a_terabyte_are_refused(tmp_path):
    np.save(tmp_path / "pickle.npy", np.array([{}]))
    with (tmp_path / "huge.npy").open("wb") as file:
        header = {"descr": "<f8", "fortran_order": False, "shape": (1 << 37,)}
        np.lib.format.write_array_header_1_0(file, header)
    for name in ("pickle.npy", "huge.npy"):
        with pytest.raises(UsageError, match="damaged, or holds no plain numbers"):
            read_inputs(tmp_path / name)


def test_rounding_to_the_type_is_said():
    remark = read_inputs([0.5, 0.1, 1e6, np.nan]).rounding_remark(FLOAT16)
    assert remark == "2 of 4 inputs rounded to float16, 1 of them to infinity"
