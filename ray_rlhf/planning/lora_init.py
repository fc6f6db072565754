"""`lora.init: loftq` and `calibrated`. The driver computes them once, and the workers load them."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
import transformers as hf
from torch import Tensor

from ray_rlhf.core import hardware
from ray_rlhf.core.records import Tokens
from ray_rlhf.core.storage import join_path
from ray_rlhf.data.shuffling import drawn
from ray_rlhf.models.loading.base import kind_of, open_base
from ray_rlhf.models.loading.base_files import save_like_base
from ray_rlhf.models.loading.lazy import read, transformed
from ray_rlhf.models.loading.pretrained import load_frozen
from ray_rlhf.models.lora.files import write_adapter
from ray_rlhf.models.lora.layers import LoraWeights
from ray_rlhf.models.modules import branch_blocks, matrix_of, quantizable, set_matrix, target_layers
from ray_rlhf.models.quantization import correction
from ray_rlhf.models.quantization.calibration import for_each_gram
from ray_rlhf.models.quantization.weights import round_weights
from ray_rlhf.planning.plan import Plan
from ray_rlhf.store.finished import BASE, INITIAL, with_init_from
from ray_rlhf.text.tokenizer import read_tokenizer


def with_stored_init(plan: Plan, folder: Path, uri: str) -> Plan:
    """The plan for the workers, once `write_init` has filled the run's folder."""
    base_name = join_path(uri, BASE) if plan.config.rewrites_base else plan.base_name
    return replace(plan, config=with_init_from(plan.config, str(folder)), base_name=base_name)


@torch.no_grad()
def write_init(plan: Plan, folder: Path) -> None:
    config, settings = plan.config, plan.config.model
    assert config.lora
    if config.lora.init == "loftq":
        model, missing = load_frozen(settings, kind_of(config.classifies), lazy=True)
        lora_weights = _loftq(plan, model, missing, folder)
    else:
        model = open_base(settings, config.classifies, config.seed).model
        lora_weights = _calibrated(plan, model)
    (folder / INITIAL).mkdir()
    write_adapter(folder / INITIAL, model, config.lora, [lora_weights], {}, plan.base_name)
    del model
    torch.cuda.empty_cache()


def _loftq(
    plan: Plan, model: hf.PreTrainedModel, missing: list[str], folder: Path
) -> dict[str, LoraWeights]:
    """Each adapted layer's LoRA weights. Several rounds change the base too, which is saved."""
    config, settings, adapted = plan.config, plan.config.model, _adapted(plan, model)
    lora, lora_weights = config.lora, {}
    assert lora

    def corrected(path: str, matrix: Tensor) -> Tensor:
        matrix = matrix.to(hardware.device())
        if correction.on_grid(matrix, settings):
            return correction.rounded(matrix, settings)
        matrix, found = correction.loftq(matrix, settings, lora)
        lora_weights[path] = found.cpu()
        return matrix

    if config.rewrites_base:  # each layer is corrected as it is written
        round_weights(model, settings.model_copy(update={"double_quantization": False}), adapted)
        for path in adapted:
            matrix = matrix_of(layer := model.get_submodule(path))
            set_matrix(layer, transformed(matrix, partial(corrected, path), matrix.dtype))
        tokenizer = read_tokenizer(settings.name, settings.trust_remote_code, settings.revision)
        save_like_base(model, tokenizer, settings, folder / BASE, leave_out=missing)
    else:
        for path in adapted:
            corrected(path, read(matrix_of(model.get_submodule(path))))
    return {path: lora_weights[path] for path in adapted if path in lora_weights}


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
