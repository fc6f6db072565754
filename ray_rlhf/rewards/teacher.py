"""Distillation's teacher: finding it, and running it in the scorer."""

from collections.abc import Iterable
from functools import cached_property
from itertools import islice

import torch

from ray_rlhf.config.algorithms import DistillSettings
from ray_rlhf.config.base import not_auto
from ray_rlhf.config.model import LoraSettings, ModelSettings
from ray_rlhf.config.settings import Config
from ray_rlhf.config.to_specs import model_spec
from ray_rlhf.core import hardware
from ray_rlhf.core.errors import FLOAT16_ADVICE, InputError, RunError
from ray_rlhf.core.images import Image
from ray_rlhf.core.internals.transformers import has_file
from ray_rlhf.core.records import Sample, Tokens
from ray_rlhf.core.storage import local_path
from ray_rlhf.models.batching import packed_micro_batches, padded_micro_batches
from ray_rlhf.models.lora import files as lora_files
from ray_rlhf.models.policy import Policy
from ray_rlhf.store.bases import check_result_base
from ray_rlhf.store.finished import is_run, open_run, quantized_run
from ray_rlhf.store.pretrained import adapter_folder, loading
from ray_rlhf.text.processor import Processor, load_processor


class Teacher:
    """A teacher with weights of its own. Samples go in, and their responses' log-probs come out."""

    def __init__(self, config: Config) -> None:
        dtype = hardware.probe().dtype_for(not_auto(config.model.dtype))
        model = teacher_model(config).model_copy(update={"dtype": dtype, "num_layers_unfrozen": 1})
        # It is the reference of a policy whose own adapter is never used.
        own = config.model_copy(update={"model": model, "lora": LoraSettings(rank=1)})
        self.policy = Policy(model_spec(own), learning=False, cache_slot="teacher")
        self.budget = not_auto(config.learner.micro_batch_tokens)
        self.last_id = len(self.policy.model.get_input_embeddings().weight) - 1
        self.reading = ImageReading(config)

    @torch.no_grad()
    def __call__(self, samples: list[Sample]) -> list[list[float]]:
        # Models of one family pad their embeddings to different sizes, with ids that are no tokens.
        sequences = [
            Tokens(
                [min(token, self.last_id) for token in sequence.ids],
                sequence.spans,
                images=sequence.images,
            )
            for sample in samples
            for sequence in sample.sequences
        ]
        self.reading.check(image for sequence in sequences for image in sequence.images)
        rows, lengths = range(len(sequences)), [len(sequence.ids) for sequence in sequences]
        batches = padded_micro_batches(rows, lengths, self.budget)
        if self.policy.backbone.packs(max(lengths)):
            prompts = [self.policy.shared_prefix(sequence) for sequence in sequences]
            batches = packed_micro_batches(rows, lengths, self.budget, prompts)
        found: dict[int, list[float]] = {}
        for batch in batches:
            try:
                logprobs = self.policy([sequences[row] for row in batch], reference=True).logprobs
            except torch.OutOfMemoryError:
                raise RunError(
                    "the teacher ran out of GPU memory; set algorithm.teacher_quantization=nf4, or "
                    "lower learner.micro_batch_tokens"
                ) from None
            if self.policy.model.dtype == torch.float16 and not logprobs.isfinite().all():
                raise RunError(f"the teacher's activations overflow; {FLOAT16_ADVICE}")
            parts = logprobs.cpu().split([len(sequences[row].scored) for row in batch])
            found |= {row: part.tolist() for row, part in zip(batch, parts, strict=True)}
        in_order = (logprob for row in rows for logprob in found[row])
        return [list(islice(in_order, sample.response.length)) for sample in samples]


class ImageReading:
    """The teacher gets the student's ids, so its processor must give an image the same tokens."""

    def __init__(self, config: Config) -> None:
        self.config = config

    @cached_property
    def processors(self) -> list[Processor]:
        return [load_processor(model) for model in (self.config.model, teacher_model(self.config))]

    def check(self, images: Iterable[Image]) -> None:
        for image in images:
            try:
                if len({processor.expansion(image) for processor in self.processors}) > 1:
                    raise InputError("it gives an image other tokens than the student does")
            except InputError as error:
                raise InputError(f"algorithm.teacher cannot read the images: {error}") from None


def teacher_model(config: Config) -> ModelSettings:
    """The base and the adapter, if any, that `algorithm.teacher` names."""
    settings = config.algorithm
    assert isinstance(settings, DistillSettings)
    name, revision = settings.teacher, settings.teacher_revision
    if run := open_run(name) if is_run(name) else quantized_run(name):
        if run.config.classifies:
            raise InputError(f"algorithm.teacher: {name} is a reward model, which writes no text")
        check_result_base(run)
        model = run.model
    elif _is_adapter(name, revision):
        base = lora_files.base_of(adapter_folder(name, revision)) or config.model.name
        own_revisions = {"revision": settings.teacher_base_revision, "adapter_revision": revision}
        model = ModelSettings(name=base, adapter=name).model_copy(update=own_revisions)
    else:
        model = ModelSettings(name=name, revision=revision)
    same = model.name == config.model.name
    own = {
        "quantization": settings.teacher_quantization or model.quantization,
        "trust_remote_code": settings.teacher_trust_remote_code
        or (config.model.trust_remote_code and same),
        "revision": model.revision or (config.model.revision if same else None),
        "processor": config.model.processor,
    }
    return model.model_copy(update=own)


def _is_adapter(name: str, revision: str | None) -> bool:
    with loading("the teacher", name):
        return has_file(local_path(name), lora_files.CONFIG, "", revision)
