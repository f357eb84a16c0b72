import time

import pytest
import torch

from tests.races import each_device, quick, softmax
from workbench.measure.race import race
from workbench.measure.study import Settings, Study, Unavailable


def statuses(rows):
    return {name: row["status"] for name, row in rows.items()}


@each_device
def test_a_wrong_result_has_its_error_and_limit_and_no_speedup(device):
    def one_element_off(x):
        y = softmax(x)
        y[-1, -1] += 1e-5
        return y

    contenders = {
        "torch": softmax,
        "another order": lambda x: softmax(x.double()).float(),
        "rounded": lambda x: softmax(x.half()).float(),
        "one element": one_element_off,
        "nan": lambda x: softmax(x) * torch.nan,
        "shape": lambda x: softmax(x)[:1],
        "nothing": lambda x: None,
        "unwritten": torch.empty_like,
    }
    rows = quick(contenders, (torch.randn(64, 512, device=device),))
    assert statuses(rows) == dict.fromkeys(contenders, "wrong") | {"torch": "ok", "another order": "ok"}
    assert rows["one element"]["error"] > rows["one element"]["limit"] > 0
    assert [name for name, row in rows.items() if "speedup" in row] == ["another order"]


@pytest.mark.parametrize(("factor", "status"), [(2.5, "ok"), (3.5, "wrong")])
def test_the_limit_is_three_times_plain_pytorchs_error(factor, status):
    def plain(x):
        return x + (1e-3 if x.dtype == torch.float32 else 0)

    assert quick({"plain": plain, "mine": lambda x: x + factor * 1e-3}, reference=plain)["mine"]["status"] == status


def test_a_study_of_errors_alone_is_checked_and_takes_no_rounds():
    calls = []

    def slow(x):
        calls.append(time.sleep(0.02))
        return softmax(x)

    study = Study("s", [{}], lambda case, device: (torch.randn(4, 9),), softmax, "slow", timed=False)
    rows, conditions = race(study, {}, {"slow": slow, "fast": softmax, "off": torch.exp}, Settings("cpu"), {})
    assert [row["status"] for row in rows] == ["ok", "ok", "wrong"] and conditions["timed"] is False
    assert len(calls) == 3 and rows[0]["ms"] >= 20 and not any("speedup" in row for row in rows)


def test_tolerances_replace_that_limit():
    contenders = {"torch": softmax, "mine": lambda x: softmax(x) * 1.001}
    assert quick(contenders, rtol=2e-3)["mine"]["status"] == "ok"
    assert quick(contenders, rtol=5e-4)["mine"]["status"] == "wrong"
    assert quick(contenders, atol=1e-3)["mine"]["status"] == "ok"


def test_a_reference_that_cannot_take_fp64_judges_by_itself():
    weight = torch.randn(512, 8)
    rows = quick(
        {"same": lambda x: (weight.T @ x.T).T, "off": lambda x: x @ weight * 1.001}, reference=lambda x: x @ weight
    )
    assert statuses(rows) == {"same": "ok", "off": "wrong"}


def test_integers_must_be_equal_and_infinities_in_place():
    def masked(x):
        return x.masked_fill(x < 0, -torch.inf), x.argmax(-1) + 2**60

    contenders = {
        "same": masked,
        "finite": lambda x: (masked(x)[0].clamp(min=-1e30), masked(x)[1]),
        "index": lambda x: (masked(x)[0], masked(x)[1] + 1),
    }
    assert statuses(quick(contenders, reference=masked)) == {"same": "ok", "finite": "wrong", "index": "wrong"}


def test_state_that_spoils_the_second_call_is_found():
    total = torch.zeros(64, 512)
    assert quick({"torch": softmax, "mine": lambda x: total.add_(softmax(x))})["mine"]["status"] == "wrong"


@each_device
def test_gradients_are_checked(device):
    contenders = {
        "torch": softmax,
        "detached": lambda x: softmax(x).detach(),
        "doubled": lambda x: 2 * softmax(x) - softmax(x).detach(),
    }
    x = (torch.randn(64, 512, device=device),)
    assert set(statuses(quick(contenders, x)).values()) == {"ok"}
    rows = quick(contenders, x, backward=True)
    assert statuses(rows) == {"torch": "ok", "detached": "wrong", "doubled": "wrong"}
    assert "gradient of argument 0" in rows["doubled"]["reason"]


@each_device
@pytest.mark.parametrize("after", [0, 5], ids=["at once", "while timed"])
def test_an_unannounced_write_costs_one_row(device, after):
    calls = iter(range(10**9))

    def vandal(x):
        y = softmax(x)
        if next(calls) >= after:
            x.data[0, 0] += 1
        return y

    x = torch.randn(64, 512, device=device)
    copy, rows = x.clone(), quick({"vandal": vandal, "torch": softmax, "other": softmax}, (x,))
    assert statuses(rows) == {"vandal": "wrong", "torch": "ok", "other": "ok"}
    assert "wrote into its input" in rows["vandal"]["reason"] and torch.equal(x, copy)


def test_an_announced_write_is_checked_and_restored():
    seen = set()

    def add(x, out):
        seen.add(out[0].item())
        out.add_(x)

    contenders = {"add": add, "returns it": lambda x, out: out.add_(x), "forgets": lambda x, out: None}
    inputs = torch.randn(100), torch.ones(100)
    assert statuses(quick(contenders, inputs, reference=add, writes=1)) == {
        "add": "ok",
        "returns it": "ok",
        "forgets": "wrong",
    }
    assert seen == {1.0} and inputs[1].eq(1).all()
    with pytest.raises(ValueError, match="writes"):
        quick(contenders, inputs, reference=contenders["returns it"])


@each_device
def test_failures_are_rows(device):
    def unavailable(x):
        raise Unavailable("it needs a teapot: get one")

    contenders = {
        "torch": softmax,
        "greedy": lambda x: x.new_empty(1 << 46),
        "broken": lambda x: 1 / 0,
        "absent": lambda x: __import__("no_such_kernel"),
        "teapot": unavailable,
    }
    rows = quick(contenders, (torch.randn(64, 512, device=device),))
    assert list(statuses(rows).values()) == ["ok", "oom", "crashed", "unavailable", "unavailable"]
    assert "ZeroDivisionError" in rows["broken"]["reason"] and "get one" in rows["teapot"]["reason"]
    assert all(row["ms"] is None and row["mib"] is None for row in rows.values() if row["status"] != "ok")


@each_device
def test_peak_memory_is_above_the_inputs(device):
    contenders = {"torch": softmax, "wasteful": lambda x: softmax(x.repeat(8, 1)[: len(x)])}
    rows = quick(contenders, (torch.randn(512, 512, device=device),))
    assert (rows["torch"]["mib"], rows["wasteful"]["mib"]) == (1, 9)


def test_contenders_take_turns_in_a_changing_order():
    calls = []

    def logged(name, seconds):
        return lambda x: (calls.append(name), time.sleep(seconds), softmax(x))[-1]

    rows = quick({"a": logged("a", 0.01), "b": logged("b", 0.1), "c": logged("c", 0.01)}, seconds=0.2)
    timed = calls[-8 - len(rows["c"]["samples_ms"]) - 2 * len(rows["a"]["samples_ms"]) :]
    rounds = [timed[i : i + 4] for i in range(0, 32, 4)]
    assert all(sorted(each) == ["a", "a", "b", "c"] for each in rounds) and len(set(map(tuple, rounds))) > 1
    assert len(rows["b"]["samples_ms"]) == 8 < len(rows["a"]["samples_ms"])  # far behind, b leaves after the fewest
    assert rows["b"]["ms"] >= 100
    assert rows["b"]["speedup_low"] <= rows["b"]["speedup"] <= rows["b"]["speedup_high"]


def test_torch_compile_starts_afresh_for_each_case():
    shapes = []

    def backend(graph, inputs):
        shapes.append(tuple(inputs[-1].shape))
        return graph

    cases = {rows: (torch.randn(rows, 8),) for rows in range(2, 13)}  # more than torch's limit on recompiles
    quick({"compiled": torch.compile(softmax, backend=backend)}, cases)
    assert shapes == [(rows, 8) for rows in cases]


@pytest.mark.gpu
def test_work_on_another_stream_counts_only_if_it_is_joined():
    side = torch.cuda.Stream()

    def on_side(waits, joins):
        def contender(x):
            main, out = torch.cuda.current_stream(), torch.empty_like(x)
            if waits:
                side.wait_stream(main)
            with torch.cuda.stream(side):
                torch.cuda._sleep(20_000_000 * waits)
                torch.neg(x, out=out)
            if joins:
                main.wait_stream(side)
            return out

        return contender

    contenders = {"joined": on_side(True, True), "late": on_side(True, False), "early": on_side(False, True)}
    rows = quick(contenders, (torch.randn(1024, 1024, device="cuda"),), reference=torch.neg)
    assert statuses(rows) == {"joined": "ok", "late": "wrong", "early": "wrong"}


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options", [{"timer": "graph"}, {"timer": "cupti"}, {"load": "burst"}, {"cold": False}], ids=str
)
@pytest.mark.parametrize("backward", [False, True])
def test_every_way_of_timing(options, backward):
    rows = quick({"torch": softmax}, (torch.randn(8192, 4096, device="cuda"),), backward=backward, **options)
    assert rows["torch"]["status"] == "ok" and len(rows["torch"]["samples_ms"]) >= 8
