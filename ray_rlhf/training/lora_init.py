"""`lora.init: loftq` and `calibrated`. The driver computes them once, and the workers load them."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
import transformers as hf
from torch import Tensor

from ray_rlhf import hardware
from ray_rlhf.config.base import not_auto
from ray_rlhf.data.shuffling import drawn
from ray_rlhf.models.base import kind_of, load_base
from ray_rlhf.models.loading import load_frozen, save_model
from ray_rlhf.models.lora.files import write_adapter
from ray_rlhf.models.lora.layers import LoraWeights
from ray_rlhf.models.modules import branch_blocks, matrix_of, quantizable, set_matrix, target_layers
from ray_rlhf.models.quantization import correction
from ray_rlhf.models.quantization.calibration import for_each_gram
from ray_rlhf.models.tokenizer import read_tokenizer
from ray_rlhf.records import Tokens
from ray_rlhf.runs.finished import BASE, INITIAL, with_init_from
from ray_rlhf.storage import join_path
from ray_rlhf.training.plan import Plan


def with_stored_init(plan: Plan, folder: Path, uri: str) -> Plan:
    """The plan for the workers, once `write_init` has filled the run's folder."""
    base_name = join_path(uri, BASE) if plan.config.rewrites_base else plan.base_name
    return replace(plan, config=with_init_from(plan.config, str(folder)), base_name=base_name)


@torch.no_grad()
def write_init(plan: Plan, folder: Path) -> None:
    config, settings = plan.config, plan.config.model
    assert config.lora
    if config.lora.init == "loftq":
        model, missing = load_frozen(
            settings.name,
            not_auto(settings.dtype),
            settings.trust_remote_code,
            kind_of(config.classifies),
        )
        lora_weights = dict(_loftq(plan, model))
    else:
        plain = settings.model_copy(update={"quantization": "none"})
        model = load_base(plain, config.classifies, config.seed).model
        lora_weights = _calibrated(plan, model)
    (folder / INITIAL).mkdir()
    write_adapter(folder / INITIAL, model, config.lora, [lora_weights], {}, plan.base_name)
    if config.rewrites_base:
        known = {name: one for name, one in model.state_dict().items() if name not in missing}
        save_model(model, folder / BASE, state_dict=known)
        read_tokenizer(settings.name, settings.trust_remote_code).save_pretrained(folder / BASE)
    del model
    torch.cuda.empty_cache()


def _loftq(plan: Plan, model: hf.PreTrainedModel) -> Iterator[tuple[str, LoraWeights]]:
    """Yield each adapted layer's LoRA weights, and leave the model as training will see it."""
    config, adapted = plan.config, _adapted(plan, model)
    assert config.lora
    for path, layer in quantizable(model).items():
        matrix = matrix_of(layer).to(hardware.device())
        if path in adapted and not correction.on_grid(matrix, config.model):
            matrix, lora_weights = correction.loftq(matrix, config.model, config.lora)
            yield path, lora_weights.cpu()
        elif config.rewrites_base:
            matrix = correction.rounded(matrix, config.model)
        if config.rewrites_base:
            set_matrix(layer, matrix.cpu())


def _calibrated(plan: Plan, model: hf.PreTrainedModel) -> dict[str, LoraWeights]:
    config, lora, lora_weights = plan.config, plan.config.lora, {}
    assert lora

    def fit(path: str, gram: Tensor | None) -> None:
        matrix = matrix_of(model.get_submodule(path))
        if correction.on_grid(matrix, config.model):
            return
        if gram is None:  # no row reached it
            gram = torch.eye(matrix.shape[1], device=matrix.device)
        lora_weights[path] = correction.calibrated(matrix, gram, config.model, lora).cpu()

    train = plan.data.train
    rows = train.take(sorted(drawn(len(train), lora.calibration_rows, config.seed)))
    sequences = [Tokens(row.ids, []) if config.online else row.sequences[0] for row in rows]
    for_each_gram(model, _adapted(plan, model), sequences, fit)
    return lora_weights


def _adapted(plan: Plan, model: hf.PreTrainedModel) -> list[str]:
    assert plan.config.lora
    branch = branch_blocks(model, plan.config.model.num_layers_unfrozen)
    quantized = quantizable(model)
    return [path for path in target_layers(branch, plan.config.lora.targets) if path in quantized]
