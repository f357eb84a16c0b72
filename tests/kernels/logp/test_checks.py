import numpy as np
import pytest
import torch

import workbench as wb
from tests.kernels.logp.oracle import leaves
from tests.kernels.paths import each_path

GOOD = {"hidden": torch.randn(2, 3, 8), "weight": torch.randn(10, 8), "target": torch.ones(2, 3, dtype=torch.int64)}


@pytest.mark.parametrize(
    ("name", "value", "error", "came"),
    [
        ("hidden", [[1.0]], TypeError, "list"),
        ("hidden", torch.ones(2, 3, 8).double(), TypeError, "float64"),
        ("hidden", torch.ones(()), ValueError, r"\(\)"),
        ("hidden", torch.ones(2, 3, 8).to_sparse(), TypeError, "sparse"),
        ("weight", None, TypeError, "NoneType"),
        ("weight", torch.ones(10, 8).bfloat16(), TypeError, "bfloat16"),
        ("weight", torch.ones(8, 10), ValueError, r"\(8, 10\)"),
        ("weight", torch.ones(0, 8), ValueError, r"\(0, 8\)"),
        ("weight", torch.ones(10, 8, device="meta"), ValueError, "meta"),
        ("bias", torch.ones(9), ValueError, r"\(9,\)"),
        ("bias", torch.ones(10).half(), TypeError, "float16"),
        ("target", torch.ones(2, 3), TypeError, "float32"),
        ("target", torch.ones(6).long(), ValueError, r"\(6,\)"),
        ("temperature", -1, ValueError, "-1"),
        ("temperature", float("nan"), ValueError, "nan"),
        ("temperature", "0.7", TypeError, "'0.7'"),
        ("temperature", torch.ones(3), ValueError, r"\(3,\)"),
        ("temperature", torch.ones(2, 3, requires_grad=True), ValueError, "detach"),
        ("softcap", 0, ValueError, "0"),
        ("softcap", float("inf"), ValueError, "inf"),
        ("ignore_index", None, TypeError, "None"),
        ("entropy", "false", TypeError, "'false'"),
        ("workspace", -1, ValueError, "-1"),
        ("workspace", "1GiB", TypeError, "1GiB"),
        ("backend", "cuda", ValueError, "'cuda'"),
        ("backend", "hopper", ValueError, "cpu"),
    ],
)
def test_an_error_names_the_argument_and_what_came(name, value, error, came):
    with pytest.raises(error, match=f"^{name} .*{came}"):
        wb.linear_logp(**GOOD | {name: value})


def test_numbers_come_in_many_types():
    expected = wb.linear_logp(**GOOD, temperature=2.0)
    for temperature in 2, np.float32(2), torch.tensor(2.0), torch.full((2, 3), 2, dtype=torch.float64):
        assert torch.equal(wb.linear_logp(**GOOD, temperature=temperature, workspace=2e9), expected)
    assert torch.equal(wb.linear_logp(**GOOD, temperature=0, ignore_index=np.int64(-1)), wb.linear_logp(**GOOD))


@each_path
@pytest.mark.parametrize("linear", [True, False], ids=["linear_logp", "logp"])
@pytest.mark.parametrize(
    ("name", "value"),
    [("target", 1100), ("target", -1), ("target", 2**32 + 5), ("temperature", -0.5), ("temperature", torch.nan)],
)
def test_a_bad_value_raises_or_makes_its_row_nan(path, linear, name, value):
    hidden, weight, target = path.head(rows=6)
    function, inputs = (wb.linear_logp, leaves(hidden, weight)) if linear else (wb.logp, leaves(hidden @ weight.T))
    inputs = [torch.nn.Parameter(tensor) for tensor in inputs]
    rows = {"target": target, "temperature": torch.ones(6, device=path.device)}
    good = function(*inputs, **rows, backend=path.backend)
    rows[name] = rows[name].clone()
    rows[name][4] = value
    with pytest.raises(ValueError, match=rf"^{name} .*got {value} at \[4\]"):
        function(*inputs, **rows, backend=path.backend)
    logp = function(*inputs, **rows, check=False, backend=path.backend)
    assert logp[4].isnan() and torch.equal(logp[:4], good[:4])
    logp.sum().backward()
    assert not inputs[0].grad[4].any() and all(tensor.grad.isfinite().all() for tensor in inputs)
