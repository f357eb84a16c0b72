import pytest

from workbench.studies import parameters
from workbench.studies.linear_logp import PARAMETERS, TARGET_SHAPES, Plan

H100, CPU = {"type": "cuda", "memory_mib": 81_079}, {"type": "cpu", "memory_mib": 16_000}


def read(**given):
    return parameters.read(given, PARAMETERS)


@pytest.mark.parametrize(
    ("name", "typed", "meant"),
    [
        ("tokens", 4096, [4096]),
        ("tokens", 1e3, [1000]),
        ("tokens", " 4,096 ", [4096]),
        ("tokens", "128_256", [128_256]),
        ("tokens", "1024,2048", [1024, 2048]),
        ("tokens", "128, 256", [128, 256]),
        ("tokens", "[128,256]", [128, 256]),
        ("tokens", "(1, 2,)", [1, 2]),
        ("tokens", "8 8 16", [8, 16]),
        ("tokens", [1, "2"], [1, 2]),
        ("tokens", "none", None),
        ("isolate", "false", False),
        ("isolate", "No", False),
        ("isolate", 0, False),
        ("isolate", "TRUE", True),
        ("dtype", "BF16", "bfloat16"),
        ("dtype", "torch.float16", "float16"),
        ("extra", "a.b:f, ./kernels/mine.py:g", ["a.b:f", "kernels.mine:g"]),
    ],
)
def test_values_as_people_type_them(name, typed, meant):
    assert read(**{name: typed})[name] == meant


@pytest.mark.parametrize(
    ("name", "typed", "cause"),
    [
        ("vocab", "128,256", r"128256 if it is one number, or \[128,256\]"),
        ("vocab", "[4,096, 8,192]", "thousands"),
        ("vocab", 1.5, "whole number"),
        ("vocab", 0, "whole number"),
        ("vocab", True, "whole number"),
        ("vocab", "128k", "whole number"),
        ("vocab", 1e30, "16,777,216"),
        ("vocab", "[]", "1 to 64"),
        ("isolate", "maybe", "true"),
        ("dtype", "fp8", "bfloat16"),
        ("seconds", "nan", "seconds"),
        ("extra", "kernel", "module:function"),
        ("extra", "/home/me/kernel.py:f", "module:function"),
    ],
)
def test_values_that_are_refused(name, typed, cause):
    with pytest.raises(ValueError, match=f"parameter {name} must be .*{cause}"):
        read(**{name: typed})


def test_vocab_replaces_every_vocabulary():
    plan = Plan(read(vocab=1000), H100)
    studies = plan.from_logits(None), plan.head("forward", None), plan.half_ignored(None), plan.token_sweep(None)
    assert {case["vocab"] for study in studies for case in study.cases} == {1000}
    assert len(plan.heads) == 3


def test_the_default_plan_has_the_target_shapes_and_outgrows_eager():
    plan = Plan(read(), H100)
    assert set(TARGET_SHAPES) < {(head["tokens"], head["hidden"], head["vocab"]) for head in plan.heads}
    assert len(plan.logits) == 12 and plan.sweep == [4096, 8192, 16_384, 32_768, 65_536]


def test_the_cpu_preset_shrinks_only_what_is_unset():
    plan = Plan(read(tokens=5000, dtype="bf16"), CPU)
    assert plan.heads == [{"tokens": 5000, "hidden": 64, "vocab": 4096, "dtype": "bfloat16"}]
    assert plan.compiled(abs) == {}
