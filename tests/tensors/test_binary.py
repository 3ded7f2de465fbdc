"""Binary files give the values that their own libraries saved, or are refused by name."""

import io
import json
import pickle

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from safetensors.numpy import save as safetensors

from parity import UsageError
from parity.core.dtypes import E4M3
from parity.core.format import FLOAT16, FLOAT32
from parity.io.tensors.inputs import read_inputs


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def npz(array, **others):
    np.savez_compressed(file := io.BytesIO(), x=array, **others)
    return file.getvalue()


def tensors(array):
    return safetensors({"x": np.ascontiguousarray(array, array.dtype.newbyteorder("="))})


SAVERS = {"x.npy": npy, "x.npz": npz, "x.safetensors": tensors}


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("binary")

    def read(name, data, suffix="", raw=FLOAT32):
        (folder / name).write_bytes(data)
        found = read_inputs(f"{folder / name}{suffix}", raw).tensors
        return np.concatenate([batch for t in found for batch in t.in_row_order().values()])

    return read


@given(
    arrays.arrays(
        st.sampled_from(["<f2", ">f2", "<f4", ">f4", "<f8", ">f8", ">i2", "u1"]),
        arrays.array_shapes(min_dims=0, max_dims=3, max_side=4),
    ),
    st.sampled_from("CF"),
    st.sampled_from(list(SAVERS)),
)
def test_any_type_shape_and_order_is_read(read, array, order, name):
    with np.errstate(invalid="ignore"):
        expected = array.astype("f8").ravel()
    np.testing.assert_array_equal(read(name, SAVERS[name](array.copy(order))), expected)


@pytest.mark.parametrize("name", SAVERS)
def test_bfloat16_is_read(read, name):
    array = np.array([-20, 0.125, 3e38], ml_dtypes.bfloat16)
    assert read(name, SAVERS[name](array)).tolist() == array.astype("f8").tolist()


@pytest.mark.parametrize("name", ["x.npy", "x.npz"])
@pytest.mark.parametrize(
    ("kind", "suffix", "raw"),
    [
        ("float8_e5m2", "", None),
        ("float8_e5m2", "", E4M3),
        ("float8_e4m3fn", "", E4M3),
        ("float8_e4m3fn", ":type=float8_e4m3fn", FLOAT32),
        ("float8_e4m3fnuz", ":type=float8_e4m3fnuz", E4M3),
    ],
)
def test_float8_is_read_once_its_type_is_known(read, name, kind, suffix, raw):
    values = [-20, 0.125, 1.5, 3]
    array = np.array(values, getattr(ml_dtypes, kind)).reshape(2, 2).copy("F")
    assert read(name, SAVERS[name](array), suffix, raw).tolist() == values


@pytest.mark.parametrize("name", ["x.npy", "x.npz"])
@pytest.mark.parametrize("suffix", ["", ":type=int8"])
def test_a_float8_of_unknown_type_is_refused_with_how_to_name_it(read, name, suffix):
    with pytest.raises(UsageError, match=f"{name}:type=float8_e4m3fn"):
        read(name, SAVERS[name](np.ones(2, ml_dtypes.float8_e4m3fn)), suffix)


def test_a_float8_member_does_not_bar_the_others(read):
    data = npz(np.array([1.5, 3]), w=np.ones(2, ml_dtypes.float8_e4m3fn))
    assert read("x.npz", data, ":x").tolist() == [1.5, 3]


@settings(max_examples=500)
@given(st.sampled_from(list(SAVERS)), st.integers(0, 400), st.integers(0, 255), st.booleans())
def test_a_damaged_file_is_refused_by_name_or_still_has_all_its_values(read, name, at, byte, cut):
    data = bytearray(SAVERS[name](np.arange(12, dtype="f4").reshape(3, 4)))
    data[at % len(data) :] = b"" if cut else bytes([byte]) + data[at % len(data) + 1 :]
    try:
        values = read(name, bytes(data))
    except UsageError as error:
        assert name in str(error)  # noqa: PT017
    else:
        assert not cut
        assert values.size == 12
        assert name != "x.npz" or values.tolist() == list(range(12))  # It alone has a checksum.


def test_a_header_that_claims_a_terabyte_is_refused(read):
    header = {"descr": "<f8", "fortran_order": False, "shape": (1 << 37,)}
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), header)
    entry = json.dumps({"x": {"dtype": "F32", "shape": [1 << 38], "data_offsets": [0, 1 << 40]}})
    claims = {
        "x.npy": file.getvalue(),
        "x.safetensors": len(entry).to_bytes(8, "little") + entry.encode(),
        "y.safetensors": (1 << 40).to_bytes(8, "little") + b"{}",
    }
    for name, data in claims.items():
        with pytest.raises(UsageError, match="its header claims"):
            read(name, data)


@pytest.mark.parametrize(
    ("name", "data", "words"),
    [
        ("x.npy", npy(np.array([{}])), "pickled objects"),
        ("x.npy", npy(np.ones(2, complex)), "complex128, not real numbers"),
        ("x.npy", npy(np.ones(2)) * 2, "more than one array"),
        ("x.npy", npy(np.ones(0)), "holds no numbers"),
        ("x.pkl", pickle.dumps([1.0]), "is a pickle"),
        ("x.bin", bytes(7), "no whole number of float32"),
        ("x.dat", bytes(8), "name it .bin"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_numbers_is_refused(read, name, data, words):
    with pytest.raises(UsageError, match=words):
        read(name, data)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_file_from_torch_save_is_refused_whatever_its_name(read, zipped):
    torch, file = pytest.importorskip("torch"), io.BytesIO()
    torch.save(torch.ones(99), file, _use_new_zipfile_serialization=zipped)
    with pytest.raises(UsageError, match=r"torch\.save"):
        read("x.bin", file.getvalue() + bytes(-len(file.getvalue()) % 4))


def test_of_several_tensors_the_floats_are_read_or_the_one_named(read):
    data = npz(np.array([1.5]), y=np.array([2.5]), ids=np.array([7]), note=np.array("hi"))
    assert read("x.npz", data).tolist() == [1.5, 2.5]
    assert read("x.npz", data, ":y").tolist() == [2.5]
    with pytest.raises(UsageError, match=r"mean\s'ids'"):
        read("x.npz", data, ":id")


def test_raw_binary_takes_its_type_from_its_suffix_or_from_the_user(read):
    data = np.array([1.5, -2], "<f2").tobytes()
    assert read("x.f16", data).tolist() == read("x.bin", data, raw=FLOAT16).tolist() == [1.5, -2]


def test_rounding_to_the_type_is_said():
    remark = read_inputs([0.5, 0.1, 1e6, np.nan]).rounding_remark(FLOAT16)
    assert remark == "2 of 4 inputs rounded to float16, 1 of them to infinity"


def test_a_fault_in_the_last_of_several_batches_is_found(cli, tmp_path):
    values = np.linspace(1, 2, 1_200_000, dtype="f4")
    values[-1] = np.nan
    np.save(tmp_path / "x.npy", values)
    (tmp_path / "k.py").write_text("import numpy\ndef f(x): return numpy.fmax(x, 0)")
    run = cli("compare", "numpy", "k.py:f", "-a", "relu", "--inputs", "x.npy", "--json=-")
    result = run.json["results"][1]
    assert (run.status, result["inputs"], result["findings"][0]["x"]) == (1, 1_200_000, "nan")


def test_inspect_counts_and_places_what_is_odd(cli, tmp_path):
    array = np.ones((3, 4), ">f4", order="F")
    array[2, 0], array[0, 3], array[1, 1] = np.nan, np.nan, -np.inf
    array[0, 1], array[2, 2], array[1, 2] = 1e-40, 0, -5
    np.save(tmp_path / "x.npy", array)
    (found,) = cli("inspect", "x.npy", "--json=-").json["tensors"]
    assert (found["shape"], found["type"], found["range"]) == ([3, 4], "float32", ["-5.0", "1.0"])
    assert found["nan"] == {"count": 2, "first": [[0, 3], [2, 0]]}
    firsts = [found[kind]["first"] for kind in ("-inf", "+inf", "subnormal", "zero", "negative")]
    assert firsts == [[[1, 1]], [], [[0, 1]], [[2, 2]], [[1, 1], [1, 2]]]
    assert found["histogram"]["counts"] == [1, *[0] * 9, 2, 6]
    assert cli("inspect", "x.npy").out.startswith("x.npy: float32 (3, 4), 12 values, 3 not finite")


@pytest.mark.parametrize("text", ["nan", "7", "-1.7e308 1.7e308", "0 5e-324"])
def test_inspect_copes_with_any_range(cli, tmp_path, text):
    (tmp_path / "x.txt").write_text(text)
    assert cli("inspect", "x.txt").status == 0
    (found,) = cli("inspect", "x.txt", "--json=-").json["tensors"]
    assert sum(found["histogram"]["counts"]) == len(text.replace("nan", "").split())
