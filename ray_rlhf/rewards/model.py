"""A sequence classifier as a reward: a label's probability, or its scalar head."""

from collections.abc import Collection, Sequence
from itertools import count

import torch
import transformers as hf

from ray_rlhf import hardware
from ray_rlhf.config.base import chosen, suggest
from ray_rlhf.config.rewards import ModelReward
from ray_rlhf.config.settings import Config
from ray_rlhf.data.encoding import as_messages, shorten
from ray_rlhf.errors import InputError, RewardError
from ray_rlhf.models.batching import pack, pad
from ray_rlhf.models.loading import context_length, load_frozen, read_config
from ray_rlhf.models.tokenizer import read_tokenizer
from ray_rlhf.records import Sample
from ray_rlhf.rewards.base import Batch

_BATCH_TOKENS = {"cpu": 2048, "cuda": 16384}


class Classifier:
    def __init__(self, settings: ModelReward, config: Config) -> None:
        self.settings = settings
        dtype = chosen(config.model.dtype) if hardware.probe().native_bfloat16 else "float32"
        self.model = load_frozen(
            hf.AutoModelForSequenceClassification, settings.name, dtype, settings.trust_remote_code
        ).to(hardware.device())
        self.tokenizer = read_tokenizer(settings.name, settings.trust_remote_code)
        self.label = _label_index(settings, self.model.config)
        self.limit = self.tokenizer.model_max_length
        self.limit = min(self.limit, context_length(self.model.config) or self.limit)
        self.own_pad = self.model.config.get_text_config().pad_token_id

    @staticmethod
    def check(settings: ModelReward, config: Config, columns: Collection[str]) -> None:
        _label_index(settings, read_config(settings.name, settings.trust_remote_code))

    @torch.no_grad()
    def __call__(self, batch: Batch) -> list[float]:
        rows = [self._ids(sample) for sample in batch.samples]
        budget = _BATCH_TOKENS[self.model.device.type]
        scores = torch.empty(len(rows))
        for part in pack(range(len(rows)), [len(row) for row in rows], budget):
            scores[part] = self._score([rows[index] for index in part]).cpu()
        return scores.tolist()

    def _score(self, rows: list[list[int]]) -> torch.Tensor:
        config, fill = self.model.config, self.own_pad
        if fill is None:
            # A decoder is read at its last token that is not the pad, so that must end no row.
            last = {row[-1] for row in rows}
            fill = next(token for token in count() if token not in last)
            config.get_text_config().pad_token_id = fill
        ids, mask = (tensor.to(self.model.device) for tensor in pad(rows, fill=fill))
        logits = self.model(input_ids=ids, attention_mask=mask.long()).logits.float()
        if self.label is None:
            return logits[:, 0]
        independent = config.num_labels == 1 or config.problem_type == "multi_label_classification"
        return (logits.sigmoid() if independent else logits.softmax(1))[:, self.label]

    def _ids(self, sample: Sample) -> list[int]:
        """An overlong sample loses the start of its prompt first, and its response last."""
        prompt, messages = sample.prompt, as_messages(sample.prompt.content)
        turns = [*messages, {"role": "assistant", "content": sample.response.text}]

        def encode(pieces: Sequence[str]) -> list[int]:
            if self.tokenizer.chat_template:
                chat = [turn | {"content": text} for turn, text in zip(turns, pieces, strict=True)]
                rendered = self.tokenizer.apply_chat_template(chat, tokenize=False)
                return self.tokenizer.encode(rendered, add_special_tokens=False)
            before, response = "\n".join(pieces[:-1]), pieces[-1]
            joined = prompt.continued or before[-1:].isspace() or response[:1].isspace()
            return self.tokenizer.encode(before + ("" if joined else " ") + response)

        pieces = [turn["content"] for turn in turns]
        ids = shorten(self.tokenizer, pieces, encode, self.limit, from_left=True)
        if not ids:
            raise RewardError(f"the reward '{self.settings.id}' has no room in {self.limit} tokens")
        return ids


def _label_index(settings: ModelReward, config: hf.PretrainedConfig) -> int | None:
    labels = {str(label): int(index) for index, label in config.id2label.items()}
    if settings.label in labels:
        return labels[settings.label]
    if settings.label:
        hint = suggest(settings.label, labels)
        raise InputError(f"{settings.name} has no label '{settings.label}'; {hint}")
    if len(labels) > 1:
        raise InputError(
            f"{settings.name} has no scalar head, so the reward '{settings.id}' needs a `label`: "
            f"one of {', '.join(labels)}"
        )
    return None
