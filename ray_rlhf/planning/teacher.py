"""Checking distillation's teacher against the student, and choosing the role that runs it."""

from pathlib import Path

from ray_rlhf.config.algorithms import DistillSettings
from ray_rlhf.config.base import with_values
from ray_rlhf.config.limits import Limits
from ray_rlhf.config.model import ModelSettings
from ray_rlhf.config.settings import Config
from ray_rlhf.config.to_specs import length_spec
from ray_rlhf.core.errors import InputError
from ray_rlhf.models.loading.base import Base, base_skeleton
from ray_rlhf.models.loading.classes import context_length
from ray_rlhf.rewards.teacher import teacher_model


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
    limits = Limits.of(length_spec(config), context_length(shape), shape.is_encoder_decoder)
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
    if any(base.start.embeddings or base.start.unties or base.added for base in (student, teacher)):
        return "an adapter changes the embeddings"
    asked = settings.teacher_quantization or model.quantization != "none"
    if asked and model.quantization != config.model.quantization:
        return "it has another quantisation"
    return None
