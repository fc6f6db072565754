"""The model card of an export. It may be published, so it names no local folder."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from ray_rlhf.config.algorithms import ILQLSettings
from ray_rlhf.core import notices
from ray_rlhf.core.errors import InputError
from ray_rlhf.core.storage import is_uri
from ray_rlhf.store.bases import lineage
from ray_rlhf.store.finished import Run
from ray_rlhf.store.hub import is_hub_id
from ray_rlhf.store.journal import Journal
from ray_rlhf.store.model_files import ModelFiles

UNGUIDED = (
    "This model lacks ILQL's guidance, which is what prefers high rewards: it only imitates the "
    "training data. `ray-rlhf generate` on the run decodes with the guidance."
)
_LICENCE_KEYS = ("license", "license_name", "license_link")
_FRONT_MATTER = re.compile(r"\s*---\s*\n(.*?)\n---", re.DOTALL)


def public_name(base: str) -> str:
    """A hub id as it is, and of a folder or a URI only the last part."""
    return Path(base.partition("?")[0]).name if Path(base).is_absolute() or is_uri(base) else base


def model_card(
    run: Run,
    seq2seq: bool,
    usage: str,
    adapter: bool,
    has_modelfile: bool,
    image_usage: str | None = None,
) -> str:
    """The usages are Python programs. With `adapter`, the export leaves the base out."""
    config, base, licence = run.config, run.config.model.name, _licence(run)
    about = licence | {
        "library_name": "peft" if adapter else "transformers",
        "tags": ["ray-rlhf", config.algorithm.name],
    }
    if image_usage:
        about["pipeline_tag"] = "image-text-to-text"
    elif not seq2seq:
        about["pipeline_tag"] = "text-classification" if config.classifies else "text-generation"
    if public_name(base) == base:
        about["base_model"] = base
    trained = "its own top blocks"
    if config.lora:
        trained = "this LoRA adapter" if adapter else "a LoRA adapter, merged into these weights"
    journal = Journal(run.path)
    steps = config.train.steps if journal.last_step is None else journal.last_step
    paragraphs = [
        f"---\n{yaml.safe_dump(about)}---",
        f"# {_code(public_name(base))}, trained with {config.algorithm.name}",
        f"ray-rlhf trained {trained}, for {steps} steps"
        + (", starting from an earlier adapter." if config.model.adapter else "."),
    ]
    if isinstance(config.algorithm, ILQLSettings):
        paragraphs.append(f"**{UNGUIDED}** The figures below were measured with it.")
    if config.classifies:
        paragraphs.append("Its one logit is the score of a prompt and its response, read together.")
    for setting in ("prompt_template", "system_prompt"):
        if text := getattr(config.data, setting):
            paragraphs.append(f"It was trained with the {setting.replace('_', ' ')} {_code(text)}.")
    if config.data.system_prompt:
        paragraphs.append("The chat template adds that system prompt unless you give another.")
    if adapter and config.model.quantization != "none":
        paragraphs.append(
            f"The base was quantised to {config.model.quantization} in training. On other weights "
            "the adapter may do much worse."
        )
    paragraphs += [*_figures(run, journal), "## Usage", _block(usage, "python")]
    if image_usage:
        paragraphs += ["Then, with an image:", _block(image_usage, "python")]
    if has_modelfile:
        commands = "ollama create my-model -f Modelfile\nollama run my-model"
        paragraphs += ["With Ollama, in the model's folder:", _block(commands, "sh")]
    terms = "The base model's licence applies"
    if name := licence.get("license_name") or licence.get("license"):
        terms += f": {_code(', '.join(map(str, name)) if isinstance(name, list) else str(name))}"
    return "\n\n".join([*paragraphs, "## Licence", f"{terms}."]) + "\n"


def _licence(run: Run) -> dict[str, Any]:
    """From the base's card. If that base is another run's model, it is from that run's base."""
    with suppress(InputError, ValueError, yaml.YAMLError):  # the base is gone, or its card broken
        for base in lineage(run.location, None):
            if card := ModelFiles(base.name, base.revision).find("README.md"):
                about = _metadata(card.read_text(encoding="utf-8-sig"))
                return {key: about[key] for key in _LICENCE_KEYS if about.get(key)}
            if is_hub_id(base.name):
                notices.post(f"The model card names no licence, as {base.name}'s is not at hand")
    return {}


def _metadata(card: str) -> dict[str, Any]:
    about = yaml.safe_load(found[1]) if (found := _FRONT_MATTER.match(card)) else None
    return about if isinstance(about, dict) else {}


def _figures(run: Run, journal: Journal) -> list[str]:
    if not journal.last_step:
        return []
    (first, before), (last, after) = (
        next(journal.each_step()),
        next(journal.each_step(journal.last_step)),
    )
    if first == last:
        return []
    names = ["loss", "accuracy", "reward", "kl"]
    if run.config.distills:
        names.append("teacher_kl")
    names += [str(reward.id) for reward in run.config.rewards]
    rows = [
        f"| {_code(name).replace('|', '/')} | {before[key]:z.3f} | {after[key]:z.3f} |"
        for name in names
        if None not in (before.get(key := f"eval/{name}"), after.get(key))
    ]
    return (
        ["\n".join(["| held out | before | after |", "| --- | --- | --- |", *rows])] if rows else []
    )


def _block(code: str, language: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return f"{fence}{language}\n{code}\n{fence}"


def _code(text: str) -> str:
    """The text as Markdown inline code on one line, whatever backticks it has."""
    text = text.replace("\n", "\\n").replace("\r", "\\r")
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"
