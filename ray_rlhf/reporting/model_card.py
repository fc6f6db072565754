"""The model card of an export. It may be published, so it names no local folder."""

import re
from pathlib import Path

import yaml

from ray_rlhf.config.algorithms import ILQLSettings
from ray_rlhf.core.storage import is_uri
from ray_rlhf.store.finished import Run
from ray_rlhf.store.journal import Journal

UNGUIDED = (
    "This model lacks ILQL's guidance, which is what prefers high rewards: it only imitates the "
    "training data. `ray-rlhf generate` on the run decodes with the guidance."
)


def model_card(run: Run, seq2seq: bool) -> str:
    config, base = run.config, run.config.model.name
    local = Path(base).is_absolute() or is_uri(base)
    about = {"library_name": "transformers", "tags": ["ray-rlhf", config.algorithm.name]}
    if not seq2seq:
        about["pipeline_tag"] = "text-classification" if config.classifies else "text-generation"
    if not local:
        about["base_model"] = base
    trained = "its own top blocks"
    if config.lora:
        trained = "a LoRA adapter, which is merged into these weights"
    journal = Journal(run.path)
    steps = config.train.steps if journal.last_step is None else journal.last_step
    paragraphs = [
        f"---\n{yaml.safe_dump(about)}---",
        f"# {_code(Path(base).name if local else base)}, trained with {config.algorithm.name}",
        f"ray-rlhf trained {trained}, for {steps} steps"
        + (", starting from an earlier adapter." if config.model.adapter else "."),
    ]
    if isinstance(config.algorithm, ILQLSettings):
        paragraphs.append(f"**{UNGUIDED}** The figures below were measured with it.")
    if config.classifies:
        paragraphs.append("Its one logit is the score of a prompt and its response, read together.")
    for name in ("system_prompt", "prompt_template"):
        if text := getattr(config.data, name):
            paragraphs.append(f"It was trained with the {name.replace('_', ' ')} {_code(text)}.")
    return "\n\n".join(paragraphs + _figures(run, journal)) + "\n"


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


def _code(text: str) -> str:
    """The text as Markdown inline code on one line, whatever backticks it has."""
    text = text.replace("\n", "\\n").replace("\r", "\\r")
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"
