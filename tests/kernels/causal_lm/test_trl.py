"""The example in docs/models.md, as it is written there."""

import re
from pathlib import Path

import pytest
import torch

from tests.kernels.causal_lm.models import close, ids, own_logp, tiny
from tests.studies.checkpoints import tokenizer

trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")


def test_the_trainer_scores_as_the_model_does_and_trains(tmp_path):
    page = (Path(__file__).parents[3] / "docs/models.md").read_text(encoding="utf-8")
    exec(re.search(r"```python\n(import torch\nimport trl.*?)```", page, re.DOTALL)[1], example := {})
    settings = {"per_device_train_batch_size": 4, "num_generations": 2, "max_completion_length": 6, "max_steps": 2}
    settings |= {"temperature": 0.7, "num_iterations": 2, "learning_rate": 1e-2, "use_cpu": True, "bf16": False}
    model, input_ids = tiny("granite"), ids()
    expected, before = own_logp(model, input_ids, 0.7)[:, -5:], model.lm_head.weight.clone()
    trainer = example["GRPOTrainer"](
        model,
        lambda completion_ids, **_: [float(sum(each)) for each in completion_ids],
        trl.GRPOConfig(str(tmp_path), report_to="none", save_strategy="no", **settings),
        datasets.Dataset.from_dict({"prompt": ["w5 w6 w7", "w8"] * 4}),
        processing_class=tokenizer(),
    )
    close(trainer._get_per_token_logps_and_entropies(model, input_ids, input_ids > 0, 5, 2)[0], expected)
    trainer.train()
    assert model.lm_head.weight.isfinite().all() and not torch.equal(model.lm_head.weight, before)
