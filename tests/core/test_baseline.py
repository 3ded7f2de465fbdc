import numpy as np
import pytest

import parity
from parity import UsageError, baseline

HEADER = "activation-parity baseline, format 1\n"


def relu_with(*faults):
    """A relu that is off by `error` on each (low, high, error). All have one label."""

    def kernel(x):
        y = np.maximum(x, 0)
        for low, high, error in faults:
            y = np.where((x >= low) & (x <= high), np.maximum(x, 0) + np.float32(error), y)
        return y

    return kernel


KNOWN = (4.1, 6.05, 1e-3)
LABEL = f"{__name__}:relu_with.<locals>.kernel"


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "baseline.txt"
    parity.check(relu_with(KNOWN), "relu", save_baseline=path)
    return path


def standings(found):
    stale = [entry.standing for result in found.results for entry in result.stale]
    return sorted({finding.standing for finding in found.findings} | set(stale))


@pytest.mark.parametrize(
    ("faults", "expected", "passed"),
    [
        ([KNOWN], ["KNOWN"], True),
        ([(4.1, 6.05, 1.9e-3)], ["KNOWN"], True),
        ([(4.1, 6.05, 4e-6)], ["KNOWN"], True),
        ([], ["FIXED"], True),
        ([(4.1, 6.05, 2.5e-3)], ["WORSE"], False),
        ([KNOWN, (5.1, 5.11, 2.5e-3)], ["KNOWN", "WORSE"], False),
        ([KNOWN, (5.1, 5.11, np.nan)], ["KNOWN", "NEW"], False),
        ([KNOWN, (6.1, 6.12, 1e-3)], ["KNOWN", "NEW"], False),
        ([KNOWN, (-9, -8, 1e-7)], ["KNOWN", "NEW"], False),
        ([(9, 10, 1e-3)], ["FIXED", "NEW"], False),
    ],
    ids=[
        "same",
        "under twice",
        "milder",
        "gone",
        "over twice",
        "inside",
        "another symptom inside",
        "just beside",
        "elsewhere",
        "moved",
    ],
)
@pytest.mark.slow
def test_standings(path, faults, expected, passed):
    found = parity.check(relu_with(*faults), "relu", baseline=path)
    assert (standings(found), found.passed) == (expected, passed)


def test_a_smaller_error_is_known_also_where_it_turns_from_wrong_to_imprecise(tmp_path):
    def scaled(factor):
        return lambda x: np.maximum(x, 0) * np.where(x < 9, factor, 1).astype(x.dtype)

    parity.check(scaled(1.1), "relu", save_baseline=tmp_path / "b")
    assert parity.check(scaled(1.0001), "relu", baseline=tmp_path / "b").passed


def test_a_worse_grade_is_worse_even_with_a_smaller_error(tmp_path):
    parity.check(relu_with((-2, -1, 1e-6)), "relu", save_baseline=tmp_path / "b")
    found = parity.check(relu_with((-2, -1, -1e-9)), "relu", baseline=tmp_path / "b")
    assert standings(found) == ["WORSE"]


def test_a_known_tail_does_not_hide_a_typo_in_the_body(tmp_path):
    def gelu_with(cube):
        return lambda x: x * (0.5 + 0.5 * np.tanh(0.7978846 * (x + cube * x * x * x)))

    before = parity.check(gelu_with(0.044715), "gelu_tanh", save_baseline=tmp_path / "b")
    after = parity.check(gelu_with(0.044716), "gelu_tanh", baseline=tmp_path / "b")
    assert after.results[0].max_ulp < 2 * before.results[0].max_ulp
    assert not after.passed


def test_a_regression_where_a_known_error_is_small_is_not_hidden_by_where_it_is_large(tmp_path):
    def wrong_form(extra):
        def kernel(x):
            y = x * (0.5 + 0.5 * np.tanh(0.7978846 * (x + 0.044715 * x * x * x)))
            return np.where((x > -0.55) & (x < -0.5), y + np.float32(extra), y)

        return kernel

    parity.check(wrong_form(0), "gelu", save_baseline=tmp_path / "b")
    assert "WORSE" in standings(parity.check(wrong_form(2e-4), "gelu", baseline=tmp_path / "b"))


def test_a_baseline_is_not_used_under_another_tolerance(path, tmp_path):
    with pytest.raises(
        UsageError, match=r"graded with the default as its tolerance, not --rtol=0\.1"
    ):
        parity.check(relu_with(KNOWN), "relu", save_baseline=path, rtol=0.1)
    parity.check(relu_with(KNOWN), "relu", save_baseline=tmp_path / "own", ulps=8)
    assert parity.check(relu_with(KNOWN), "relu", baseline=tmp_path / "own", ulps=8.0).passed


def test_strict_fails_on_a_fixed_entry_but_not_on_one_that_did_not_run(path):
    assert parity.check(relu_with(KNOWN), "relu", baseline=path, strict=True).exit_status == 0
    assert parity.check(relu_with(), "relu", baseline=path, strict=True).exit_status == 1
    assert parity.check(relu_with(), "relu", baseline=path, strict=True, inputs=[1]).passed


def test_two_kernels_are_not_saved_under_one_label(tmp_path, kernel_file):
    (tmp_path / "old").mkdir()
    both = [f"{kernel_file('f = lambda x: x', name)}:f" for name in ("k.py", "old/k.py")]
    with pytest.raises(UsageError, match="would call both"):
        parity.check(both, "relu", save_baseline=tmp_path / "b")


def test_an_entry_whose_witness_did_not_run_is_not_fixed_and_not_dropped(path):
    before = path.read_text()
    found = parity.check(relu_with(), "relu", baseline=path, save_baseline=path, inputs=[1, 2])
    assert standings(found) == ["NOT RUN"]
    assert path.read_text() == before


def test_a_witness_from_outside_the_golden_inputs_is_run_again(tmp_path):
    x = np.float32(1234.567)
    kernel = relu_with((x, x, 1))
    assert parity.check(kernel, "relu").passed
    parity.check(kernel, "relu", inputs=[x], save_baseline=tmp_path / "b")
    assert standings(parity.check(kernel, "relu", baseline=tmp_path / "b")) == ["KNOWN"]


def test_a_cell_that_was_graded_and_is_now_unsupported_fails(tmp_path):
    def slope(x, y, dy):
        return dy * (x > 0)

    parity.check(relu_with(), "relu", grad=slope, save_baseline=tmp_path / "b")
    assert parity.check(relu_with(), "relu", grad=slope, baseline=tmp_path / "b").passed
    found = parity.check(relu_with(), "relu", baseline=tmp_path / "b")
    assert (found.exit_status, [result.lost for result in found.results]) == (1, [False, True])


def test_an_entry_for_another_target_excuses_nothing(path):
    path.write_text(path.read_text().replace(" witness=", " only=sm_90 witness="))
    assert standings(parity.check(relu_with(KNOWN), "relu", baseline=path)) == ["NEW"]


def test_a_comparison_fails_only_on_a_mismatch_that_is_not_known(path):
    assert parity.compare("numpy", relu_with(KNOWN), "relu", baseline=path).exit_status == 0
    assert parity.compare("numpy", relu_with((1, 2, 1)), "relu", baseline=path).exit_status == 1


def test_saving_keeps_reasons_comments_and_other_cells_and_is_idempotent(path):
    edited = path.read_text().replace("  # ", "  # see https://example.org/a#b: ") + "# ours\n"
    path.write_text(edited)
    parity.check("numpy", "tanh", save_baseline=path)
    parity.check(relu_with((4.1, 6.05, 1e-2)), "relu", save_baseline=path)
    saved = path.read_text()
    assert "abs=0.011 " in saved
    for kept in ("# see https://example.org/a#b", "# ours", "numpy tanh graded"):
        assert saved.count(kept) == 1
    parity.check(relu_with((4.1, 6.05, 1e-2)), "relu", save_baseline=path)
    assert path.read_text() == saved


def test_an_edited_reason_survives_when_its_neighbour_touches_it(tmp_path):
    path = tmp_path / "b"
    parity.check(relu_with((1, 2, 1e-3), (2, 4, 1)), "relu", save_baseline=path)
    lines = path.read_text().splitlines()
    path.write_text("\n".join([*lines[:-1], lines[-1].partition("#")[0] + "# see BUG-42"]))
    parity.check(relu_with((1, 2, 1e-3), (2, 4, 5)), "relu", save_baseline=path)
    assert "see BUG-42" in path.read_text().splitlines()[-1]


def test_saving_drops_what_was_fixed(path):
    parity.check(relu_with(), "relu", save_baseline=path)
    assert path.read_text() == f'{HEADER}\n"{LABEL}" relu graded float32/forward checks=4\n'


def test_a_label_has_no_path_and_may_hold_any_text(tmp_path, kernel_file):
    file = kernel_file("f = lambda x: x", name='my "odd" #1.py')
    parity.check(f"{file}:f", "relu", save_baseline=tmp_path / "b")
    assert str(tmp_path) not in (tmp_path / "b").read_text()
    assert parity.check(f"{file}:f", "relu", baseline=tmp_path / "b").passed


@pytest.mark.slow
def test_instruction_sets_share_a_label_and_what_they_do_not_share_is_limited(tmp_path, need):
    need("onednn")
    both = ["onednn:isa=sse41", "onednn:isa=avx2"]
    saved = parity.check(both, ["softplus", "gelu", "silu"], save_baseline=tmp_path / "b")
    if saved.exit_status == 2:
        pytest.skip("this CPU has no AVX2")
    entries = [
        entry for of_cell in baseline.read(tmp_path / "b").entries.values() for entry in of_cell
    ]
    assert {entry.only for entry in entries} == {frozenset(t) for t in ([], ["pre_avx2"], ["avx2"])}
    found = parity.check(both, ["softplus", "gelu", "silu"], baseline=tmp_path / "b")
    assert {finding.standing for _, finding in found.found} == {"KNOWN"}
    assert None in {finding.standing for _, finding in found.tolerated} <= {"KNOWN", None}


@pytest.mark.slow
def test_saving_on_one_cpu_keeps_what_is_known_of_another(tmp_path, need):
    need("onednn")
    both = ["onednn:isa=sse41", "onednn:isa=avx2"]
    if parity.check(both, "gelu", save_baseline=tmp_path / "together").exit_status == 2:
        pytest.skip("this CPU has no AVX2")
    for backend in both * 2:
        parity.check(backend, "gelu", save_baseline=tmp_path / "in turn")
    assert (tmp_path / "in turn").read_text() == (tmp_path / "together").read_text()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_baseline_saved_on_windows_reads_the_same(path, encoding):
    expected = baseline.read(path)
    path.write_bytes(path.read_text().replace("\n", " \r\n\r\n").encode(encoding))
    assert baseline.read(path) == expected


ENTRY = "k relu float32 forward wrong far_off x=1..2 ulp=5 abs=1 witness=1.5"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format": 1}', "line 1: not a baseline"),
        (HEADER.replace("1", "2"), "reads format 1, not '2'"),
        (HEADER + "<<<<<<< HEAD", "line 2: an entry is"),
        (HEADER + ENTRY[:-12], "line 2: an entry is"),
        (HEADER + ENTRY.replace("far_off", "far_of"), "did you mean 'far_off'"),
        (HEADER + ENTRY.replace("1..2", "2..1"), "from low to high"),
        (HEADER + ENTRY.replace("ulp=5", "ulp=nan"), "zero or more"),
        (HEADER + ENTRY.replace("wrong", "imprecise"), "graded wrong"),
    ],
)
def test_a_damaged_baseline_is_refused_by_line_and_left_alone(tmp_path, text, message):
    (tmp_path / "b").write_text(text)
    with pytest.raises(UsageError, match=message):
        parity.check("numpy", "relu", save_baseline=tmp_path / "b")
    assert (tmp_path / "b").read_text() == text
