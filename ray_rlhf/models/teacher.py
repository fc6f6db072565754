"""Distillation's teacher: finding it, checking it against the student, and running it."""

from pathlib import Path

import torch

from ray_rlhf import hardware
from ray_rlhf.config.algorithms import DistillSettings
from ray_rlhf.config.base import not_auto, with_values
from ray_rlhf.config.limits import Limits
from ray_rlhf.config.model import LoraSettings, ModelSettings
from ray_rlhf.config.settings import Config
from ray_rlhf.errors import FLOAT16_ADVICE, InputError, RunError
from ray_rlhf.internals.transformers import has_file
from ray_rlhf.models.base import Base, base_skeleton
from ray_rlhf.models.batching import packed_micro_batches, padded_micro_batches
from ray_rlhf.models.classes import context_length, loading
from ray_rlhf.models.lora import files as lora_files
from ray_rlhf.models.policy import Policy
from ray_rlhf.records import Sample, Tokens
from ray_rlhf.runs.bases import check_result_base
from ray_rlhf.runs.finished import is_run, open_run, quantized_run
from ray_rlhf.storage import local_path


class Teacher:
    """A teacher with weights of its own. Samples go in, and their responses' log-probs come out."""

    def __init__(self, config: Config) -> None:
        dtype = hardware.probe().dtype_for(not_auto(config.model.dtype))
        model = teacher_model(config).model_copy(update={"dtype": dtype, "num_layers_unfrozen": 1})
        # It is the reference of a policy whose own adapter is never used.
        own = config.model_copy(update={"model": model, "lora": LoraSettings(rank=1)})
        self.policy = Policy(own, learning=False, cache_slot="teacher")
        self.budget = not_auto(config.learner.micro_batch_tokens)
        self.last_id = len(self.policy.model.get_input_embeddings().weight) - 1

    @torch.no_grad()
    def __call__(self, samples: list[Sample]) -> list[list[float]]:
        # Models of one family pad their embeddings to different sizes, with ids that are no tokens.
        sequences = [
            Tokens([min(token, self.last_id) for token in one.tokens.ids], one.tokens.spans)
            for one in samples
        ]
        rows, lengths = range(len(samples)), [len(one.ids) for one in sequences]
        batches = padded_micro_batches(rows, lengths, self.budget)
        if self.policy.backbone.packs(max(lengths)):
            prompts = [tuple(one.prompt.ids) for one in samples]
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
            parts = logprobs.cpu().split([samples[row].response.length for row in batch])
            found |= {row: part.tolist() for row, part in zip(batch, parts, strict=True)}
        return [found[row] for row in rows]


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
        base = lora_files.base_of(lora_files.adapter_folder(name, revision)) or config.model.name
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
    }
    return model.model_copy(update=own)


def with_teacher_placed(config: Config, student: Base) -> Config:
    """Check the teacher without its weights, and resolve its place, quantisation and context."""
    settings = config.algorithm
    assert isinstance(settings, DistillSettings)
    model = teacher_model(config)
    teacher, who = base_skeleton(model), f"algorithm.teacher: {settings.teacher}"
    ours, theirs = student.tokenizer.get_vocab(), teacher.tokenizer.get_vocab()
    if differing := [token for token, number in ours.items() if theirs.get(token) != number]:
        raise InputError(
            f"{who} has another vocabulary than {config.model.name}: {len(differing):,} tokens, "
            f"such as {min(differing, key=ours.__getitem__)!r}, are missing or have other ids"
        )
    if teacher.model.config.is_encoder_decoder != student.model.config.is_encoder_decoder:
        raise InputError(f"{who} and the student should both be causal models, or both seq2seq")
    config = _within_context(config, student, context_length(teacher.model.config))
    obstacle = _obstacle_to_sharing(config, student, model, teacher)
    if obstacle and settings.teacher_in == "learner":
        raise InputError(f"{who} cannot run in the learner, as {obstacle}; unset teacher_in")
    place = "scorer" if obstacle or settings.teacher_in == "scorer" else "learner"
    quantization = (model if place == "scorer" else config.model).quantization
    chosen = {"algorithm.teacher_in": place, "algorithm.teacher_quantization": quantization}
    return with_values(config, chosen)


def _within_context(config: Config, student: Base, context: int | None) -> Config:
    """The teacher reads every sample, so none may be longer than its `context`."""
    shape = student.model.config
    limits = Limits.of(config, context_length(shape), shape.is_encoder_decoder)
    longest = limits.longest(limits.prompt)
    if shape.is_encoder_decoder:
        longest = max(limits.prompt, limits.response)
    if not context or longest <= context:
        return config
    return with_values(config, {"rollout.context_tokens": context})


def _obstacle_to_sharing(
    config: Config, student: Base, model: ModelSettings, teacher: Base
) -> str | None:
    """Why the teacher cannot be one more adapter on the learner's base, if it cannot."""
    settings = config.algorithm
    assert isinstance(settings, DistillSettings)
    is_same = Path(model.name).resolve() == Path(config.model.name).resolve()
    if not (model.adapter and is_same and model.revision == config.model.revision):
        return "it is not an adapter on the student's base"
    if not config.lora or config.rewrites_base:
        return "the student changes its base's weights"
    if any(one.start.embeddings or one.start.unties or one.added for one in (student, teacher)):
        return "an adapter changes the embeddings"
    asked = settings.teacher_quantization or model.quantization != "none"
    if asked and model.quantization != config.model.quantization:
        return "it has another quantisation"
    return None


def _is_adapter(name: str, revision: str | None) -> bool:
    with loading("the teacher", name):
        return has_file(local_path(name), lora_files.CONFIG, "", revision)
