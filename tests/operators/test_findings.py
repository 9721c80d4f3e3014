"""Programs on which the fuzzer or `lab.check` once found a fault."""

import pytest
import torch

import compiler_lab as lab
from tests.operators.compare import assert_matches, attempt, outcome_of


def scan_of_one_element(x):
    count = x.count_nonzero()
    return count.masked_scatter(count > 0, count + 1)


def length_alone(x):
    return x * x.long().unique().numel(), x + x.nonzero().shape[0]


def empty_view_with_an_offset(x):
    empty = x.view(2, -1)[2:4:3, 1]
    return empty.scatter_reduce(0, empty.long(), empty, "amax"), x + 1


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("program", [scan_of_one_element, length_alone, empty_view_with_an_offset])
def test_it_matches_eager(program, dynamic):
    fast, x = lab.compile(program, dynamic=dynamic), torch.arange(40.0)
    torch.testing.assert_close(fast(x), program(x))
    assert outcome_of(fast)[0] in ("generated", "library", "fallback")


def test_a_view_that_strides_cannot_describe_raises_at_symbolic_sizes():
    fast = lab.compile(lambda x: x.mT.unsqueeze(-2).view(-1) + 1, dynamic=True)
    assert fast(torch.ones(2, 12).mT).tolist() == [2] * 24
    assert outcome_of(fast)[0] == "generated"
    with pytest.raises(RuntimeError, match="view size is not compatible"):
        fast(torch.ones(12, 2))


def test_padding_that_trims_more_than_there_is_raises_at_symbolic_sizes():
    fast = lab.compile(lambda x: torch.nn.functional.pad(x, (4, -5), value=2), dynamic=True)
    assert fast(torch.ones(6)).tolist() == [2, 2, 2, 2, 1]
    assert outcome_of(fast)[0] == "generated"
    with pytest.raises(RuntimeError):
        fast(torch.ones(4))


@pytest.mark.parametrize("dynamic", [False, True])
def test_nothing_is_written_to_an_empty_result_with_a_stride_of_zero(dynamic):
    fast = lab.compile(lambda x: (torch.empty_strided((len(x) - 3,), (0,)).fill_(2), x + 1), dynamic=dynamic)
    assert fast(torch.ones(3))[0].tolist() == []
    assert outcome_of(fast)[0] == "generated"


def test_an_unused_empty_output_gives_no_gradient():
    x, empty = torch.ones(3, requires_grad=True), torch.ones(0, requires_grad=True)
    fast = lab.compile(lambda x, empty: (x * 2, empty * 2))
    for used in (0, 1):
        gradients = torch.autograd.grad(fast(x, empty)[used].sum(), (x, empty), allow_unused=True)
        assert [gradient is not None for gradient in gradients] == [used == 0, used == 1]
    assert outcome_of(fast)[0] == "generated"


def test_a_gradient_from_an_empty_output_alone_is_zero():
    def program(x, empty):
        doubled = x * 2
        return doubled, doubled * empty

    x, fast = torch.tensor(1.0, requires_grad=True), lab.compile(program)
    assert torch.autograd.grad(fast(x, torch.ones(0))[1].sum(), x) == (0,)
    assert outcome_of(fast)[0] == "generated"


# GCC 12 holds a vector of bools as -1 and 0, and in places forgets that true is 1.


@pytest.mark.parametrize("length", [3, 19, 70])
@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.float32, torch.float64], ids=str)
def test_short_reductions_of_bools(dtype, length):
    def program(x):
        mask = x != 0
        return x.any(-1), x.all(-1), mask.amax(-1), mask.amin(-1), mask.sum(-1), mask.prod(-1), mask.int().argmax(-1)

    x = (torch.arange(length)[:, None] * 5 % 16 >> torch.arange(4) & 1).to(dtype)
    for position, want in enumerate(program(x)):
        fast = lab.compile(lambda x, position=position: program(x)[position])
        torch.testing.assert_close(fast(x), want)
        assert outcome_of(fast)[0] == "generated"


@pytest.mark.parametrize("source", [torch.bool, torch.float32], ids=str)
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    "program",
    [
        lambda table, x: table[(x > 0).long()],
        lambda table, x: table[torch.where(x > 0, 1, 0)],
        lambda table, x: table.expand(len(x), 2).scatter(1, (x > 0).long()[:, None], 7),
    ],
)
def test_a_bool_as_an_index(program, dtype, source):
    table, x = torch.tensor([9, 2, 5], dtype=dtype)[1:], (torch.arange(100) % 3).to(source)
    fast = lab.compile(program)
    torch.testing.assert_close(fast(table, x), program(table, x))
    assert outcome_of(fast)[0] == "generated"


@pytest.mark.parametrize(
    "program",
    [
        lambda x, out: torch.multinomial(x, 1, out=out),
        lambda x, out: torch.sum(x[None] + torch.tensor([2.0**24, 0]), 1, out=out),
        lambda x, out: torch.add(x[:1], 2.0**24, out=out),
    ],
)
def test_an_out_of_another_dtype(program):
    """It may be refused, or be what the operator computes in."""
    x, fast = torch.tensor([2.0, 1.0]), lab.compile(program)
    got, want = (attempt(fn, x, torch.zeros(1).double()) for fn in (fast, program))
    assert type(got) is type(want) and (isinstance(want, RuntimeError) or torch.equal(got, want))
    report = lab.report_of(fast)
    assert not report.errors and (report.kernels or any("out= of another dtype" in note for note in report.notes))


@pytest.mark.parametrize("offset", [None, 0, 2])
def test_a_strided_copy_reads_memory_as_it_lies(offset):
    def program(x):
        return torch.as_strided_copy(x, (3,), (2,), offset) + 1

    fast, memory = lab.compile(program), torch.arange(24.0)
    for x in (memory[:12], memory[4:16], memory[1::2], memory[:12].view(3, 4).T):
        torch.testing.assert_close(fast(x), program(x))
    assert lab.report_of(fast).kernels and not lab.report_of(fast).errors


def test_drawing_no_samples_is_refused():
    fast = lab.compile(lambda x, n: torch.multinomial(x * 2, n))
    assert fast(torch.ones(4), 1).shape == (1,)
    with pytest.raises(RuntimeError, match="cannot sample"):
        fast(torch.ones(4), 0)
    assert lab.report_of(fast).kernels and not lab.report_of(fast).errors


def add_to_a_row(x):
    x[1].add_(10)
    return x * 2


def add_to_a_row_of_its_own(x):
    y = torch.empty_strided((3, 4), (1, 1))
    y[0].copy_(x[0])
    y[2].copy_(x[2])
    return add_to_a_row(y)


def add_to_the_first_row(x):
    x.unbind()[0].add_(10)
    return x * 2


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("program", [add_to_a_row, add_to_the_first_row, add_to_a_row_of_its_own])
@pytest.mark.parametrize("strides", [(0, 1), (1, 1), (2, 1), (3, 2)])
def test_a_write_to_one_row_reaches_the_rows_that_share_its_memory(program, strides, dynamic):
    fast, ours, eagers = lab.compile(program, dynamic=dynamic), torch.arange(16.0), torch.arange(16.0)
    assert torch.equal(fast(ours.as_strided((3, 4), strides)), program(eagers.as_strided((3, 4), strides)))
    assert torch.equal(ours, eagers)
    outcome, why = outcome_of(fast)
    assert outcome == "eager" and "share memory" in why


def test_a_write_compiled_for_rows_that_lie_apart_is_not_used_for_rows_that_overlap():
    fast = lab.compile(add_to_a_row, dynamic=True)
    for stride, outcome, graphs in [(9, "generated", 1), (7, "generated", 1), (2, "eager", 2)]:
        ours, eagers = torch.arange(40.0), torch.arange(40.0)
        rows = ((3, 5), (stride, 1))
        assert torch.equal(fast(ours.as_strided(*rows)), add_to_a_row(eagers.as_strided(*rows)))
        assert torch.equal(ours, eagers)
        assert (outcome_of(fast)[0], len(lab.report_of(fast).graphs)) == (outcome, graphs)


def add_to_a_window(x, row):
    x.as_strided((3, len(row)), (5, 1))[1].add_(10)
    return x * 2


def fill_windows(x, row):
    y = torch.empty_strided((3, len(row)), (5, 1))
    for n in range(3):
        y[n].copy_(row + n)
    return y * 2


@pytest.mark.parametrize("program", [add_to_a_window, fill_windows])
def test_rows_of_a_fixed_stride_that_grow_until_they_overlap(program):
    fast = lab.compile(program, dynamic=True)
    for length, outcome, graphs in [(3, "generated", 1), (4, "generated", 1), (8, "eager", 2)]:
        ours, eagers, row = torch.arange(40.0), torch.arange(40.0), torch.ones(length)
        assert torch.equal(fast(ours, row), program(eagers, row)) and torch.equal(ours, eagers)
        assert (outcome_of(fast)[0], len(lab.report_of(fast).graphs)) == (outcome, graphs)


@pytest.mark.parametrize("program", [add_to_a_window, fill_windows])
def test_rows_whose_length_depends_on_data_may_come_to_overlap(program):
    def selecting(x, mask):
        return program(x, x[:10][mask])

    fast = lab.compile(selecting)
    for length in (3, 8, 4):
        ours, eagers, mask = torch.arange(40.0), torch.arange(40.0), torch.arange(10) < length
        assert torch.equal(fast(ours, mask), selecting(eagers, mask)) and torch.equal(ours, eagers)
    report = lab.report_of(fast)
    assert report.kernels and not report.errors


@pytest.mark.parametrize("is_older", [False, True])
def test_a_view_that_is_older_than_a_write_gives_no_gradient_to_the_view_that_it_was_made_from(is_older):
    def fn(part):
        older = part[1:] if is_older else None
        part.mul_(3)
        return (older if is_older else part[1:]) * 2

    def observe(each):
        x = torch.ones(6, requires_grad=True)
        part = (x * 2)[:4]
        return torch.autograd.grad(each(part).sum(), [x, part], allow_unused=True)

    assert_matches(found := observe(fast := lab.compile(fn)), observe(fn))
    assert (found[1] is None) == is_older and outcome_of(fast)[0] == ("eager" if is_older else "generated")


def test_a_write_to_a_whole_slice_at_symbolic_sizes_saves_nothing():
    def fn(x):
        y = x.roll(1, 0)
        y[:] = 2
        return y

    y = (fast := lab.compile(fn, dynamic=True))(x := torch.ones(5, requires_grad=True))
    for _ in range(2):
        y.backward(torch.ones(5))
    assert not x.grad.any() and outcome_of(fast)[0] == "generated"


def test_a_view_whose_history_cannot_be_renewed_is_no_fault_of_ours():
    def fn(x):
        (part,) = (x * 2).split(9)
        part.detach().add_(1)
        return part

    found = (fast := lab.compile(fn))(torch.ones(3, requires_grad=True))
    assert found.detach().tolist() == [3, 3, 3] and outcome_of(fast)[0] == "eager"


def test_a_second_derivative_finds_the_sizes_that_the_forward_found_before_its_writes():
    def fn(x, counter):
        counter.add_(1)
        return x[: (counter > 1).sum().item()].sin()

    def observe(each):
        x = torch.ones(6, requires_grad=True)
        (first,) = torch.autograd.grad(each(x, torch.arange(6) - 2).sum(), x, create_graph=True)
        return first, torch.autograd.grad(first.sum(), x)

    assert_matches(observe(fast := lab.compile(fn)), observe(fn))
    assert outcome_of(fast)[0] == "generated"


def test_a_second_derivative_does_not_mind_a_write_to_an_input_that_no_gradient_depends_on():
    def observe(each):
        x, shift = torch.ones(3, requires_grad=True), torch.ones(3)
        y = each(x, shift)
        shift.add_(1)
        (first,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        return first, torch.autograd.grad(first.sum(), x)

    fast = lab.compile(fn := lambda x, shift: x.sin() + shift)
    assert_matches(observe(fast), observe(fn))
    assert outcome_of(fast)[0] == "generated"


def test_a_write_to_one_view_renews_the_history_of_another_beside_it():
    def observe(each):
        whole = torch.ones(6, requires_grad=True) * 2
        result = each(whole[:3], beside := whole[3:])
        _ = beside.grad_fn
        beside.retain_grad()
        result.sum().backward()
        return beside.grad

    fast = lab.compile(fn := lambda written, beside: written.mul_(2) + beside * 3)
    assert_matches(observe(fast), observe(fn))
    assert outcome_of(fast)[0] == "eager"


def test_the_gradient_of_a_mean_loss_over_nothing():
    x = torch.ones(3, 0, dtype=torch.float64, requires_grad=True)
    fast = lab.compile(lambda x: torch.nn.functional.mse_loss(x * 2, x), dynamic=True)
    assert torch.autograd.grad(fast(x), x, allow_unused=True)[0].shape == (3, 0) and outcome_of(fast)[0] != "failed"


def test_a_second_derivative_of_a_product_of_one_element_that_is_returned_with_its_view():
    def fn(a, b):
        flat = (product := a @ b).flatten()
        return product, flat, flat.sin()

    def observe(each):
        a, b = torch.ones(1, 1, 2, requires_grad=True), torch.ones(1, 2, 1, requires_grad=True)
        (first,) = torch.autograd.grad(sum(x.square().sum() for x in each(a, b)), a, create_graph=True)
        return first, torch.autograd.grad(first.sum(), b)

    assert_matches(observe(fast := lab.compile(fn, dynamic=True)), observe(fn))
    assert outcome_of(fast)[0] != "failed" and lab.report_of(fast).kernels


@pytest.mark.parametrize("order", [1, -1])
def test_a_second_derivative_of_a_result_of_linear_that_is_returned_with_its_view(order):
    def fn(x, w):
        y = torch.nn.functional.linear(x, w, w[0])  # Itself a view, of a matrix.
        return (y, y.unsqueeze(2), y.sin())[::order]

    def observe(each):
        x, w = torch.arange(24.0).view(2, 3, 4).sin().requires_grad_(), torch.eye(4).add(1).requires_grad_()
        (first,) = torch.autograd.grad(sum(y.square().sum() for y in each(x, w)), x, create_graph=True)
        return first, torch.autograd.grad(first.square().sum(), (x, w))

    assert_matches(observe(fast := lab.compile(fn)), observe(fn))
    assert outcome_of(fast)[0] != "failed" and lab.report_of(fast).kernels


def test_a_differentiable_gradient_passes_the_hook_of_a_view_that_is_older_than_a_write():
    def fn(x):
        flat = (y := x.sin()).flatten()
        y.mul_(2)
        return flat, y, flat * flat

    def observe(each):
        results = each(x := torch.ones(2, 2, requires_grad=True))
        results[0].register_hook(lambda gradient: gradient * 2)
        (first,) = torch.autograd.grad(sum(y.square().sum() for y in results), x, create_graph=True)
        return first, torch.autograd.grad(first.sum(), x)

    assert_matches(observe(fast := lab.compile(fn)), observe(fn))
    assert outcome_of(fast)[0] == "generated"


def test_a_view_that_was_written_to_retains_all_of_a_differentiable_gradient():
    def fn(x):
        flat = (y := x.sin()).flatten()
        flat.mul_(2)
        return y, flat, flat.exp()

    def observe(each):
        results = each(x := torch.ones(2, 2, requires_grad=True))
        results[1].retain_grad()
        return torch.autograd.grad(sum(y.square().sum() for y in results), x, create_graph=True), results[1].grad

    assert_matches(observe(fast := lab.compile(fn)), observe(fn))
    assert outcome_of(fast)[0] == "generated"


@pytest.mark.parametrize(
    ("write", "outcome"),
    [
        (lambda x: x.mul_(x[:, 1:2]), "eager"),
        (lambda x: x[:, 1:].add_(x[:, :-1]), "eager"),
        (lambda x: x[:, 1::2].add_(x[:, ::2]), "generated"),
        (lambda x: x[:, 2:].mul_(x[:, 2:]), "generated"),
    ],
)
def test_a_write_reads_its_own_half_written_target_as_eager_does(write, outcome):
    def observe(each):
        return each(torch.arange(12.0).view(3, 4))

    def fn(x):
        write(y := x + 1)
        return y

    assert_matches(observe(fast := lab.compile(fn)), observe(fn))
    assert outcome_of(fast)[0] == outcome


@pytest.mark.parametrize("length", [1, 5])
@pytest.mark.parametrize("written", [0, 1], ids=["operand", "result"])
def test_a_write_through_data_reaches_the_gradient_of_a_running_product_as_in_eager(length, written):
    def observe(each):
        x = torch.linspace(0.5, 2, 3 * length).view(3, length).requires_grad_()
        return torch.autograd.grad(each(x).sum(), x)

    def fn(x):
        (x, y := x.cumprod(1))[written].data.mul_(2)
        return y.sin()

    assert_matches(observe(fast := lab.compile(fn)), observe(fn))
    assert outcome_of(fast)[0] == "generated"


def test_a_backward_runs_again_if_eager_saved_nothing_for_it():
    def observe(each):
        for result in each(x := torch.ones(3, 3, requires_grad=True), torch.eye(3)):
            result.sum().backward()
        return x.grad

    def fn(x, fixed):
        return (y := x.addcmul(fixed, fixed).addmm(fixed, fixed)), y.sum(1)

    assert_matches(observe(fast := lab.compile(fn)), observe(fn))
    assert outcome_of(fast)[0] in ("generated", "library")


def test_a_mask_that_hides_nothing_still_spreads_a_nan_on_the_cpu():
    def fn(q, k, v):
        return torch.nn.functional.scaled_dot_product_attention(q * 2, k, v, torch.ones(5, 5, dtype=torch.bool))

    q, k, v = torch.ones(3, 1, 1, 5, 8)
    q[0, 0, 0, 0] = torch.nan
    assert_matches((fast := lab.compile(fn))(q, k, v), fn(q, k, v))
    assert outcome_of(fast)[0] == "library"


def fill_by_mask(x, value):
    return (x + 1).masked_fill(x > 1, value)


def fill_by_index(x, value):
    return (x + 1).index_fill(0, torch.arange(2), value)


def assign_by_mask(x, value):
    y = x + 1
    y[x > 1] = value
    return y


def space_up_to(x, value):
    return x + torch.linspace(0, value, 4, dtype=x.dtype)


@pytest.mark.parametrize("program", [fill_by_mask, fill_by_index, assign_by_mask, space_up_to])
@pytest.mark.parametrize(
    ("dtype", "fitting", "too_large"),
    [(torch.half, [2.5, -torch.inf], -1e9), (torch.uint8, [255, -255], 256), (torch.int64, [-2.5], torch.nan)],
)
def test_a_fill_value_of_another_dtype_must_fit(program, dtype, fitting, too_large):
    x, fast = torch.arange(4).to(dtype), lab.compile(program)
    for value in map(torch.tensor, fitting):
        assert_matches(fast(x, value), program(x, value))
    assert outcome_of(fast)[0] == "generated"
    for each in (program, fast):
        with pytest.raises(RuntimeError, match="without overflow"):
            each(x, torch.tensor(too_large))
