"""Every effect of a call is graded: in each mode, on each argument, and on the memory around."""

import copy
import runpy
from contextlib import nullcontext

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from small_checks import X, check, kinds, trained

pytestmark = pytest.mark.usefixtures("no_search")


class Logsumexp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        top = x.amax(-1)
        ctx.save_for_backward(x.softmax(-1))
        return (x - top[:, None]).exp().sum(-1).log() + (0 if ctx.needs_input_grad[0] else top)

    @staticmethod
    def backward(ctx, dy):
        return ctx.saved_tensors[0] * dy[:, None]


@pytest.mark.parametrize("direction", [None, "forward"])
def test_the_outputs_of_the_call_that_wants_a_gradient_are_graded(direction):
    found = check(Logsumexp.apply, lambda x: x.logsumexp(-1), (trained(),), direction=direction)
    forward = found.results[0]
    assert (forward.status, {finding.when for finding in forward.findings}) == ("wrong", {"mode"})


@pytest.mark.parametrize("inputs", [(X,), (trained(),)])
@pytest.mark.parametrize("is_enabled", [False, True])
def test_a_kernel_that_is_wrong_in_one_grad_mode_fails(inputs, is_enabled):
    found = check(lambda x: x.tanh() + (torch.is_grad_enabled() == is_enabled), torch.tanh, inputs)
    assert {
        (f.when, "no_grad" in f.condition) for f in found.findings if f.scope.case == "large"
    } <= {("mode", not is_enabled)}
    assert found.exit_status == 1


def test_a_kernel_without_autograd_is_graded_forward_and_told_to_refuse_training():
    found = check(
        lambda x: torch.from_numpy(np.tanh(x.numpy())),
        torch.tanh,
        (trained(),),
        direction="forward",
    )
    assert found.passed
    assert "it refuses calls when a gradient is wanted" in found.results[0].uncovered


def add_in_place(x, residual):
    residual += x
    return residual.tanh(), residual


@pytest.mark.parametrize(
    ("kernel", "faults"),
    [
        (add_in_place, set()),
        (lambda x, residual: ((x + residual).tanh(), x + residual), {"residual_after"}),
    ],
)
def test_an_argument_that_the_reference_updates_and_returns_must_be_updated(kernel, faults):
    found = check(kernel, add_in_place, (X, X.flip(0)))
    assert ({output for _, _, output in kinds(found)}, found.passed) == (faults, not faults)


class WithoutStatistics(torch.nn.BatchNorm1d):
    def forward(self, x):
        self.num_batches_tracked += 1
        return F.batch_norm(x, None, None, self.weight, self.bias, training=True)


class WithNewBuffers(torch.nn.BatchNorm1d):
    def forward(self, x):
        self.num_batches_tracked += 1
        self.running_mean = self.running_mean.lerp(x.detach().mean(0), 0.1)
        self.running_var = self.running_var.lerp(x.detach().var(0), 0.1)
        return F.batch_norm(x, None, None, self.weight, self.bias, training=True)


def test_a_batch_norms_running_statistics_are_graded_and_the_users_own_are_kept():
    modules = [kind(8) for kind in (torch.nn.BatchNorm1d, WithNewBuffers, WithoutStatistics)]
    before = copy.deepcopy([module.state_dict() for module in modules])
    reference, sound, faulty = modules
    assert check(sound, reference, (trained(),)).passed
    outputs = {output for _, _, output in kinds(check(faulty, reference, (trained(),)))}
    assert outputs == {"running_mean_after", "running_var_after"}
    torch.testing.assert_close([module.state_dict() for module in modules], before, rtol=0, atol=0)


def test_a_kernel_that_overwrites_an_input_fails_unless_it_returns_that_input():
    assert check(lambda x, w: w.mul_(x), torch.mul, (X, X + 4)).passed
    found = check(lambda x, w: w.mul_(x).clone(), lambda x, w: x * w, (X, X + 4))
    assert ("input_altered", "input", "w") in kinds(found)


def test_a_backward_pass_may_write_over_dy_but_not_over_an_input():
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, into):
            ctx.x, ctx.into = x, into
            return 2 * x

        @staticmethod
        def backward(ctx, dy):
            into = dy.contiguous() if ctx.into == "dy" else ctx.x.detach()
            return into.copy_(2 * dy), None

    def reference(x):
        return 2 * x

    assert check(lambda x: Double.apply(x, "dy"), reference, (trained(),)).passed
    found = check(lambda x: Double.apply(x, "x"), reference, (trained(),))
    assert kinds(found) == {("input_altered", "input", "x")}


def whole_blocks(tensor, block=128):
    """As a store without a mask sees it."""
    return tensor.as_strided((-(-tensor.numel() // block) * block,), (1,))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("change", [torch.Tensor.relu_, torch.Tensor.neg_, lambda x: x.mul_(3)])
def test_a_store_past_the_end_of_an_argument_fails(dtype, change):
    def kernel(x):
        change(whole_blocks(x))

    def reference(x):
        change(x)

    found = check(kernel, reference, (torch.randn(1000, dtype=dtype),), conditions=False)
    assert kinds(found) == {("input_altered", "input", "x")}


def test_a_store_before_an_argument_fails():
    def kernel(x):
        x.as_strided((1,), (1,), x.storage_offset() - 1).zero_()
        return x.tanh()

    assert kinds(check(kernel, torch.tanh, conditions=False)) == {("input_altered", "input", "x0")}


def test_a_store_past_the_end_of_a_fresh_output_fails():
    def kernel(x):
        y = torch.empty_like(x)
        whole_blocks(y).zero_()
        return y.copy_(x.tanh())

    found = check(kernel, torch.tanh, (torch.randn(1000),), conditions=False)
    assert kinds(found) == {("input_altered", "input", "y")}


def test_the_catalogue_sees_a_store_past_the_end_of_an_argument(cli, kernel_file):
    file = kernel_file("""
        import numpy as np
        def relu(x):
            if not x.flags.c_contiguous:
                return np.maximum(x, 0)
            blocks = np.lib.stride_tricks.as_strided(x, (-(-x.size // 128) * 128,), (x.itemsize,))
            np.maximum(blocks, 0, out=blocks)
            return x
    """)
    run = cli("check", "k.py:relu", "-arelu", "--direction=forward", "--repro=r", "--json=-")
    assert [fault["symptom"] for fault in run.json["faults"]] == ["input_altered"]
    with pytest.raises(AssertionError, match="altered"):
        runpy.run_path(str(next(file.parent.glob("r/*-1.py"))))


@pytest.mark.parametrize(
    "allocate",
    [
        torch.empty_like,
        lambda x: torch.empty(x.shape),
        lambda x: x.new_empty(x.shape),
        torch.ops.aten.empty_like.default,  # as compiled code does it
    ],
)
def test_an_output_that_is_partly_unwritten_fails_though_zeros_are_due_there(allocate):
    def kernel(x):
        y = allocate(x)
        return y.masked_scatter_(x > 0, x[x > 0])

    found = check(kernel, torch.relu)
    assert "nan" in {finding.symptom for finding in found.findings}
    assert not torch.are_deterministic_algorithms_enabled()


def test_so_does_one_in_numpy():
    found = check(
        lambda x: np.positive(x, out=np.empty_like(x), where=x > 0), torch.relu, arrays="numpy"
    )
    assert "nan" in {finding.symptom for finding in found.findings}


def test_each_layout_reaches_each_tensor_alone():
    def reads_w_as_dense(x, w):
        return x * w.as_strided(w.shape, (w.shape[1], 1))

    found = check(reads_w_as_dense, torch.mul, (X, X.flip(0)))
    assert {finding.when for finding in found.findings} == {"strided", "transposed"}
    assert any("stride of 0" in finding.condition for finding in found.findings)


def test_a_kernel_that_reuses_its_outputs_memory_fails():
    kept = {}
    found = check(
        lambda x: torch.tanh(x, out=kept.setdefault(x.shape, torch.zeros(x.shape))), torch.tanh
    )
    assert {finding.when for finding in found.findings} == {"history"}


def test_torchs_default_type_is_part_of_what_the_reference_says(tmp_path, monkeypatch):
    """And nothing of a reference or its inputs is kept on disk."""
    monkeypatch.setenv("PARITY_CACHE", str(tmp_path))

    def plain(x):
        return x * (torch.arange(8) / 7 + 0.1)

    def narrow(x):
        return x * (torch.arange(8.0).float() / 7 + 0.1)

    statuses = []
    for dtype in (torch.float32, torch.float64):
        torch.set_default_dtype(dtype)
        try:
            statuses.append(check(narrow, plain, (X.double(),), conditions=False).exit_status)
        finally:
            torch.set_default_dtype(torch.float32)
    assert (statuses, list(tmp_path.iterdir())) == ([0, 1], [])


def test_the_missions_softplus_fails_inside_a_fusion():
    def plain(x, gate):
        return (F.softplus(x.float()) * gate.float()).to(x.dtype)

    def cancels(x, gate):
        return ((x.float().clamp(min=0) + (1 + (-x.float().abs()).exp()).log()) * gate).to(x.dtype)

    for dtype in (torch.float32, torch.bfloat16):
        found = check(cancels, plain, (X.to(dtype), X.flip(0).to(dtype)))
        assert "x-tail" in {finding.scope.case for _, finding in found.found}


@pytest.mark.slow
def test_compile_is_graded_as_users_call_it(monkeypatch):
    """Its first graph is for the example's shape alone."""
    dynamic, compile_ = [], torch.compile

    def backend(graph, inputs):
        dynamic.append(any(isinstance(value, torch.SymInt) for value in inputs))
        return graph

    monkeypatch.setattr(
        torch, "compile", lambda f, **options: compile_(f, backend=backend, **options)
    )
    found = check("torch:compile=true", lambda x: x.tanh(), lambda n=8: torch.randn(n), quick=True)
    assert (found.passed, dynamic[0], any(dynamic)) == (True, False, True)


SOURCE = """
import torch
def example(): return torch.randn(3, 8, requires_grad=True), torch.randn(8)
def plain(x, w): return x * w
def strided(x, w): return x * w.as_strided(w.shape, (1,))
def in_training(x, w): return x * w + x.requires_grad
def overruns(x, w):
    w.as_strided((9,), (1,))[8] = 0
    return x * w
def in_numpy(x, w): return np.abs(x) * w
"""


@pytest.mark.slow
@pytest.mark.parametrize("name", ["strided", "in_training", "overruns", "in_numpy,arrays=numpy"])
def test_a_reproducer_makes_the_same_call_and_fails_until_it_is_mended(cli, kernel_file, name):
    file = kernel_file(SOURCE)
    named = "--reference=k.py:plain", "--inputs=k.py:example", "--direction=forward", "--quick"
    assert cli("check", f"k.py:{name}", *named, "--hold=sizes", "--repro=r").status == 1
    script = str(next(file.parent.glob("r/*-1.py")))
    with pytest.raises((SystemExit, AssertionError), match=r"^1$|altered"):
        runpy.run_path(script)
    kernel_file(f"{SOURCE}\n{name.partition(',')[0]} = plain")
    with pytest.raises(SystemExit, match=r"^0$") if name != "overruns" else nullcontext():
        runpy.run_path(script)


def test_a_call_that_the_kernel_refuses_does_not_show_that_it_could_fail():
    class MeanOfANorm(torch.nn.LayerNorm):
        """Zero, until its parameters are changed."""

        def forward(self, x):
            return super().forward(x).mean(-1)

    found = check(lambda x: torch.zeros(len(x)), MeanOfANorm(8), lambda: torch.randn(4, 8))
    assert found.exit_status == 2
