"""A sequence classifier as a reward: a label's probability, or its scalar head."""

from collections.abc import Collection, Sequence
from pathlib import Path

import torch
import transformers as hf

from ray_rlhf.config.base import not_auto, suggest
from ray_rlhf.config.data import DataSettings
from ray_rlhf.config.model import ModelSettings
from ray_rlhf.config.rewards import ModelReward
from ray_rlhf.config.secrets import expanded
from ray_rlhf.config.settings import Config
from ray_rlhf.core import hardware, notices
from ray_rlhf.core.errors import FLOAT16_ADVICE, InputError, RewardError
from ray_rlhf.core.records import Failed, Sample
from ray_rlhf.data.cells import Cells
from ray_rlhf.data.encoding import Encoder
from ray_rlhf.data.files import SourceRow
from ray_rlhf.data.items import as_messages, assistant_turn
from ray_rlhf.data.truncation import shorten, with_contents
from ray_rlhf.models.batching import padded_micro_batches
from ray_rlhf.models.classifier import classify
from ray_rlhf.models.loading.base import load_base
from ray_rlhf.models.loading.cache import load_cached
from ray_rlhf.models.loading.classes import config_and_class, context_length, read_config
from ray_rlhf.models.loading.pretrained import load_frozen, load_skeleton, refuse_incomplete
from ray_rlhf.models.loading.streaming import is_streamed, load_weights
from ray_rlhf.models.lora import files as lora_files
from ray_rlhf.models.lora import layers as lora_layers
from ray_rlhf.rewards.base import Batch
from ray_rlhf.store.bases import check_result_base
from ray_rlhf.store.finished import HEADS, is_run, open_run, quantized_run
from ray_rlhf.store.pretrained import adapter_folder
from ray_rlhf.text.tokenizer import read_tokenizer

_BATCH_TOKENS = {"cpu": 768, "cuda": 16384}
# The run ends once this many responses, and more than this share of all, were too long to score.
_COMMON_COUNT, _COMMON_SHARE = 8, 0.25


class Classifier:
    def __init__(self, settings: ModelReward, config: Config) -> None:
        self.settings, (source, data) = settings, _source(settings)
        dtype = hardware.probe().dtype_for(not_auto(config.model.dtype))
        source = source.model_copy(update={"dtype": dtype})
        model, tokenizer = load_cached(
            f"reward {settings.id}", source, lambda: _load(settings, source)
        )
        self.model, self.encoder = model, Encoder(tokenizer, data)
        self.budget = _BATCH_TOKENS[hardware.device().type]
        self.label = _label_index(settings, model.config)
        self.limit = tokenizer.model_max_length
        self.limit = min(self.limit, context_length(model.config) or self.limit)
        self.seen = self.too_long = 0
        added = tokenizer.added_tokens_decoder.values()
        self.specials = [token.content for token in added if token.special and token.content[1:]]

    @staticmethod
    def check(settings: ModelReward, config: Config, columns: Collection[str]) -> None:
        source, _ = _source(settings)
        if not source.adapter:
            stored, _ = config_and_class(
                source.name, source.trust_remote_code, "classifier", source.revision
            )
            _label_index(settings, stored)
        elif settings.label:
            raise InputError(
                f"{settings.name} is an adapter, which is scored by a head of one output and takes "
                "no `label`; merge a classifier's adapter into its base with PEFT"
            )

    def __call__(self, batch: Batch) -> list[float | Failed]:
        """A response that does not fit fails, since it could hide anything beyond a cut."""
        if any(sample.prompt.images for sample in batch.samples):
            self.settings.check_may_ignore_images()
        found = [self._ids(sample, batch) for sample in batch.samples]
        rows = [ids for ids in found if ids is not None]
        batch.measures["too_long"] += [float(ids is None) for ids in found]
        self.seen, self.too_long = self.seen + len(found), self.too_long + len(found) - len(rows)
        cause = f"too long for its context of {self.limit} tokens"
        if self.too_long >= _COMMON_COUNT and self.too_long > _COMMON_SHARE * self.seen:
            raise RewardError(
                f"the reward '{self.settings.id}' cannot score {self.too_long} of {self.seen} "
                f"responses, which are {cause}; lower rollout.max_new_tokens, or use a reward "
                "model with a longer context"
            )
        scores = iter(self._scores(rows))
        return [
            Failed(f"the response is {cause}") if ids is None else next(scores) for ids in found
        ]

    @torch.no_grad()
    def _scores(self, rows: list[list[int]]) -> list[float]:
        lengths, scores = [len(row) for row in rows], torch.empty(len(rows))
        while True:
            try:
                for part in padded_micro_batches(range(len(rows)), lengths, self.budget):
                    scores[part] = self._score([rows[index] for index in part]).cpu()
                return scores.tolist()
            except torch.OutOfMemoryError:
                if len(part) == 1:
                    raise RewardError(
                        f"the reward '{self.settings.id}' ran out of GPU memory on one sample; set "
                        "its `quantization` to nf4, or scorer.gpus=0 to score on the CPU"
                    ) from None
            self.budget = len(part) * lengths[part[0]] // 2
            notices.post(
                f"The reward '{self.settings.id}' ran out of GPU memory, and goes on with "
                f"{self.budget} tokens at once"
            )

    def _score(self, rows: list[list[int]]) -> torch.Tensor:
        config, logits = self.model.config, classify(self.model, rows)
        if self.model.dtype == torch.float16 and not logits.isfinite().all():
            raise RewardError(f"the reward '{self.settings.id}' overflows; {FLOAT16_ADVICE}")
        if self.label is None:
            return logits[:, 0]
        independent = config.num_labels == 1 or config.problem_type == "multi_label_classification"
        return (logits.sigmoid() if independent else logits.softmax(1))[:, self.label]

    def _as_text(self, response: str) -> str:
        """Break up special tokens that a response spells, so that it cannot forge other turns."""
        for token in self.specials:
            response = response.replace(token, f"{token[0]} {token[1:]}")
        return response

    def _ids(self, sample: Sample, batch: Batch) -> list[int] | None:
        """None if the response is too long. The prompt may lose its start, to half the context."""
        prompt = as_messages(sample.prompt.content)
        arguments = Cells(SourceRow("a sample", sample.prompt.columns), {}).template_arguments()

        text = self._as_text(sample.response.text)

        def encode(contents: Sequence[str], response: str = text) -> list[int]:
            before, reply = with_contents(prompt, contents), assistant_turn(response)
            return self.encoder.whole(before, reply, arguments, sample.prompt.continued)

        contents = [turn["content"] for turn in prompt]
        ids = encode(contents)
        overflows = len(ids) > self.limit
        too_long = overflows and len(ids) - len(encode(contents, "")) > self.limit // 2
        batch.measures["cut_prompt"].append(float(overflows and not too_long))
        if too_long:
            return None
        if not overflows:
            return ids
        tokenizer = self.encoder.tokenizer
        if cut := shorten(
            tokenizer, contents, lambda p: len(encode(p)), self.limit, from_left=True
        ):
            return encode(cut)
        raise RewardError(f"the reward '{self.settings.id}' has no room in {self.limit} tokens")


def reward_skeleton(settings: ModelReward) -> tuple[hf.PreTrainedModel, ModelSettings]:
    source, _ = _source(expanded(settings, "rewards.0"))
    return load_skeleton(source, "classifier"), source


def _load(
    settings: ModelReward, source: ModelSettings
) -> tuple[hf.PreTrainedModel, hf.PreTrainedTokenizerBase]:
    if source.adapter or is_run(settings.name):
        base = load_base(source, classifier=True)
        if source.adapter and not (adapter_folder(source.adapter) / HEADS).exists():
            # Another tool trained it, so it is read before any final pad tokens, even if they are
            # the end token.
            stored = read_config(source.name, source.trust_remote_code, source.revision)
            base.model.config.get_text_config().pad_token_id = stored.get_text_config().pad_token_id
        lora_layers.add_lora(
            base.model, lora_layers.AdapterSwitch(("own",)), "own", base.start.lora_weights
        )
        return base.model.to(hardware.device()), base.tokenizer
    model, missing = load_frozen(source, "classifier", is_streamed(source))
    refuse_incomplete(source.name, model, missing)
    load_weights(model, source)
    return model, read_tokenizer(source.name, source.trust_remote_code, source.revision)


def _source(settings: ModelReward) -> tuple[ModelSettings, DataSettings]:
    """The model that `name` refers to, and the data settings that it was trained with."""
    name, data, folder = settings.name, DataSettings(), Path(settings.name)
    source = ModelSettings(name=name, revision=settings.revision)
    if run := open_run(name) if is_run(name) else quantized_run(name):
        if not run.config.classifies:
            raise InputError(
                f"the reward '{settings.id}' needs a reward model, but {name} is a run of "
                f"{run.config.algorithm.name}, which has no head to score with"
            )
        check_result_base(run)
        source, data = run.model, run.config.data
    elif (folder / lora_files.CONFIG).is_file():
        source = ModelSettings(
            name=lora_files.base_of(folder), revision=settings.base_revision, adapter=name
        )
    own = {
        "trust_remote_code": settings.trust_remote_code,
        "quantization": settings.quantization or source.quantization,
    }
    return source.model_copy(update=own), data


def _label_index(settings: ModelReward, config: hf.PretrainedConfig) -> int | None:
    labels = {str(label): int(index) for index, label in config.id2label.items()}
    if settings.label in labels:
        return labels[settings.label]
    if settings.label:
        hint = suggest(settings.label, labels)
        raise InputError(f"{settings.name} has no label '{settings.label}'; {hint}")
    if len(labels) > 1:
        raise InputError(
            f"{settings.name} has no `score` head of one output, and its config has {len(labels)} "
            f"labels, so the reward '{settings.id}' needs a `label`: one of {', '.join(labels)}"
        )
    return None
