import pytest
import torch

from packweight import PackweightError
from packweight.formats.feedback import DAMPING, Feedback, Moments, expert_moments


def rounded_with_feedback(weight, moments, starts, width):
    result, groups = torch.empty_like(weight), []

    def round_columns(columns, values):
        result[:, columns] = values.round()
        return result[:, columns]

    def start_group(columns, values):
        groups.append(values.clone())
        return round_columns

    Feedback(moments, torch.arange(len(moments))).round(weight, starts, start_group, width)
    return result, groups


@pytest.mark.parametrize("width", [1, 2])
def test_it_equals_solving_for_the_remaining_columns_at_every_step(width):
    x = torch.randn(200, 22) @ torch.randn(22, 22)
    weight, moments, starts = torch.randn(5, 22) * 3, x.T @ x, [0, 8, 12]
    got, groups = rounded_with_feedback(weight, moments, starts, width)

    hessian = (moments + DAMPING * moments.diagonal().mean() * torch.eye(22)).double()
    expected = weight.double()
    for start in range(0, 22, width):
        if start in starts:
            seen = groups[starts.index(start)]
            torch.testing.assert_close(seen, expected[:, start : start + seen.shape[1]].float(), atol=1e-3, rtol=0)
        stop = start + width
        expected[:, start:stop] = expected[:, start:stop].round()
        pull = (weight - expected)[:, :stop] @ hessian[:stop, stop:]
        expected[:, stop:] = weight[:, stop:] + torch.linalg.solve(hessian[stop:, stop:], pull.T).T
    assert torch.equal(got, expected.float())


@pytest.mark.parametrize("unit", [1, 50, 128])
def test_spans_act_as_the_whole_matrix_with_zeros_between_them(unit):
    x = torch.randn(900, 300) @ torch.randn(300, 300) * torch.rand(300)
    spans = [part.T @ part for part in x.split(128, dim=1)]
    weight, seen = torch.randn(3, 300), []

    def shrink(columns, values):
        seen.append(values.clone())
        return values / 2

    feedback = Moments(spans).feedback(unit)
    feedback.round(weight, range(0, 300, 50), lambda *_: shrink)
    weight = weight[:, feedback.order]
    whole = torch.block_diag(*spans)[feedback.order][:, feedback.order].double()
    hessian = whole + DAMPING * whole.diagonal().mean() * torch.eye(300)
    seen = torch.cat(seen, dim=1).double()
    for stop in (1, 149, 150, 299):
        pull = (weight - seen / 2)[:, :stop] @ hessian[:stop, stop:]
        expected = weight[:, stop] + torch.linalg.solve(hessian[stop:, stop:], pull.T)[0]
        torch.testing.assert_close(seen[:, stop], expected, atol=1e-3, rtol=1e-3)


def test_the_largest_runs_of_inputs_go_first_and_an_incomplete_one_last():
    assert Moments(torch.tensor([1.0, 2, 9, 0, 3, 3, 99]).diag()).feedback(2).order.tolist() == [2, 3, 4, 5, 0, 1, 6]


@pytest.mark.parametrize("moments", [torch.zeros(8, 8), torch.eye(8) * 1e-20], ids=["silent", "faint"])
def test_unrelated_inputs_leave_plain_rounding(moments):
    weight = torch.randn(3, 8) * 3
    assert torch.equal(rounded_with_feedback(weight, moments, [0], 1)[0], weight.round())


def test_impossible_statistics_are_refused():
    with pytest.raises(PackweightError, match="not those of any inputs"):
        Feedback(torch.tensor([[1.0, 1e3], [1e3, 1.0]]), torch.arange(2))


def test_inputs_and_their_moments_are_interchangeable():
    x = torch.randn(2, 9, 4)
    flat = x.flatten(0, 1)
    per_expert = expert_moments([x, Moments(flat.T @ flat), None], (3, 5, 4))
    torch.testing.assert_close(per_expert(0).matrix, per_expert(1).matrix)
    assert per_expert(2) is None
