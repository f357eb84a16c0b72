"""`token_logp` through what trainers wrap a model in. Each `on_*` function runs on every rank."""

import copy
import sys

import accelerate
import peft
import pytest
import torch
import torch.distributed as dist
from torch._dynamo.testing import CompileCounter
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import workbench as wb
from tests import ranks
from tests.kernels.causal_lm.models import assert_same, close, ids, own_logp, tiny


def lora(*more, **options):
    return peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", *more], init_lora_weights=False, **options)


@pytest.mark.parametrize(
    "config",
    [lora(), lora(modules_to_save=["lm_head"]), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)],
    ids=["LoRA", "a trained copy of the head", "a learned prompt"],
)
def test_peft(config):
    model, input_ids = peft.get_peft_model(tiny("granite"), config).eval(), ids()
    for trained in (p for p in model.parameters() if p.requires_grad):
        trained.data.mul_(1.5)
    assert_same(model, wb.token_logp(model, input_ids), own_logp(model, input_ids))
    with model.disable_adapter():
        close(wb.token_logp(model, input_ids), own_logp(tiny("granite"), input_ids))


@pytest.mark.parametrize("entropy", [False, True])
@pytest.mark.parametrize(
    "config", [lora("lm_head"), lora("lm_head", use_dora=True), peft.IA3Config(target_modules=["lm_head"])]
)
def test_an_adapter_on_the_head_is_refused(config, entropy):
    model = peft.get_peft_model(tiny("llama"), config)
    with pytest.raises(ValueError, match="an adapter such as LoRA on the head"):
        wb.token_logp(model, ids(), entropy=entropy)


@pytest.mark.parametrize("family", ["gemma2", "phi"])
@pytest.mark.parametrize("body", ["cpu", pytest.param(0, marks=pytest.mark.gpu)])
def test_a_device_map_with_the_head_on_disk(family, body, tmp_path):
    model, input_ids = tiny(family, tie_word_embeddings=False), ids()
    expected = own_logp(model, input_ids)
    model = accelerate.dispatch_model(model, {"model": body, "lm_head": "disk"}, offload_dir=tmp_path)
    assert model.lm_head.weight.is_meta
    close(wb.token_logp(model, input_ids), expected)
    assert model.lm_head.weight.is_meta


def test_autocast_outside_the_call_or_inside_the_models_forward():
    model, input_ids = tiny("phi"), ids()
    with torch.autocast("cpu", torch.bfloat16):
        outside, own = wb.token_logp(model, input_ids), own_logp(model, input_ids)
    close(outside, own, 0.01)
    model.forward = accelerate.utils.convert_outputs_to_fp32(torch.autocast("cpu", torch.bfloat16)(model.forward))
    assert torch.equal(wb.token_logp(model, input_ids), outside)


def test_gradient_checkpointing():
    model, input_ids = tiny().train(), ids()
    model.gradient_checkpointing_enable()
    assert_same(model, wb.token_logp(model, input_ids), own_logp(model, input_ids))


def test_a_compiled_model_is_compiled_once():
    torch.compiler.reset()
    model, counter, counts = tiny("gemma2"), CompileCounter(), []
    compiled = torch.compile(model, backend=counter)
    for input_ids in ids(), ids(), ids():
        assert_same(model, wb.token_logp(compiled, input_ids), own_logp(model, input_ids))
        counts.append(counter.frame_count)
    assert counts[0] == counts[2] and counter.op_count > 50
    close(own_logp(compiled, input_ids), own_logp(model, input_ids))


def test_on_two_ranks():
    ranks.torchrun(2, __name__)


def steps(wrapped, whole, tolerance=3e-5):
    """Each rank has its own batch, and the gradients are their mean."""
    rank = dist.get_rank()
    for _ in range(2):
        batches = [ids(2, 9 + each) for each in range(dist.get_world_size())]
        expected = [own_logp(whole, batch) for batch in batches]
        (sum(each.sum() for each in expected) / len(batches)).backward()
        logp, _ = wb.token_logp(wrapped, batches[rank], entropy=True)
        logp.sum().backward()
        close(logp, expected[rank], tolerance)
        for ours, theirs in zip(wrapped.parameters(), whole.parameters(), strict=True):
            if theirs.requires_grad:
                gradient = ours.grad.full_tensor() if hasattr(ours.grad, "full_tensor") else ours.grad
                close(gradient, theirs.grad, tolerance)
                ours.grad = theirs.grad = None
    return logp


def on_ddp():
    for options in {}, {"find_unused_parameters": True}, {"static_graph": True}:
        for model in tiny("gemma2"), peft.get_peft_model(tiny("phi"), lora()).eval():
            steps(DistributedDataParallel(copy.deepcopy(model), **options), model)


def sharded(model, last, **options):
    model, options = copy.deepcopy(model), options | {"mesh": init_device_mesh("cpu", (dist.get_world_size(),))}
    for unit in *model.model.layers, *last(model):
        fully_shard(unit, reshard_after_forward=True, **options)
    return fully_shard(model, reshard_after_forward=True, **options)


def on_fsdp2():
    steps(sharded(model := tiny("gemma2"), lambda _: []), model)
    steps(sharded(model := tiny("phi"), lambda m: [m.lm_head]), model)
    steps(sharded(model := tiny("granite"), lambda m: [[m.model.norm, m.lm_head]]), model)


def on_fsdp2_in_mixed_precision():
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32, output_dtype=torch.bfloat16)
    logp = steps(sharded(model := tiny("llama"), lambda m: [m.lm_head], mp_policy=policy), model, 0.1)
    assert not torch.equal(logp, logp.bfloat16().float())


if __name__ == "__main__":
    ranks.main(globals(), *sys.argv[1:])
