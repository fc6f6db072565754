"""Sequence classifiers: scoring a batch, and the reward model that a run trains."""

from collections.abc import Sequence
from itertools import count

import transformers as hf
from torch import Tensor, nn

from ray_rlhf.config.specs import ModelSpec
from ray_rlhf.core import hardware
from ray_rlhf.core.records import Tokens
from ray_rlhf.models import rope
from ray_rlhf.models.adapter_model import AdapterModel
from ray_rlhf.models.batching import pad
from ray_rlhf.models.loading.base import run_base


def classify(model: hf.PreTrainedModel, rows: Sequence[list[int]]) -> Tensor:
    """[rows, labels]: the logits that each row would get on its own."""
    config = model.config.get_text_config()
    own = fill = config.pad_token_id
    if own is None:
        # A decoder is scored at its last non-pad token, so pad with a token that ends no row.
        last = {row[-1] for row in rows}
        fill = next(token for token in count() if token not in last)
    ids, mask = (tensor.to(model.device) for tensor in pad(rows, fill=fill))
    config.pad_token_id = fill
    try:
        with rope.sequence_lengths(model, mask.sum(1, keepdim=True)):
            return model(input_ids=ids, attention_mask=mask.long()).logits.float()
    finally:
        config.pad_token_id = own


class RewardModel(AdapterModel):
    """Token sequences go in, and one score for each comes out."""

    spec: ModelSpec

    def __init__(self, spec: ModelSpec, *, learning: bool) -> None:
        base = run_base(spec, learning)
        super().__init__(base, spec, learning)
        self.model.config.use_cache = False
        for name in base.untrained:
            tensor = self.model.get_parameter(name)
            if len(tensor) == 1:  # every score starts at zero, so no seed prefers either response
                nn.init.zeros_(tensor)
        self.to(hardware.device())
        for parameter in self.trained():
            parameter.requires_grad_(learning)

    def forward(self, sequences: Sequence[Tokens]) -> Tensor:
        """[sequences]: their scores."""
        with self.saving_activation_memory(self.spec.activations):
            return classify(self.model, [sequence.ids for sequence in sequences])[:, 0]
