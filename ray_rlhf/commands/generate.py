"""`generate`: sampling from a run or an untrained model, in this process."""

import json
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

from ray_rlhf.commands.local_run import on_this_machine
from ray_rlhf.commands.model_source import as_at_step_0
from ray_rlhf.config.settings import Config
from ray_rlhf.config.syntax import Raw
from ray_rlhf.core.errors import InputError
from ray_rlhf.core.importing import import_libraries
from ray_rlhf.core.input_limits import check_structure
from ray_rlhf.core.records import Messages, Sample
from ray_rlhf.core.waiting import waiting
from ray_rlhf.data.files import SourceRow
from ray_rlhf.data.formats import lacks_prompt, read_item, template_fields
from ray_rlhf.data.items import Item, as_messages
from ray_rlhf.data.shuffling import Purpose
from ray_rlhf.driver.inputs import check_inputs
from ray_rlhf.store.bases import check_result_base
from ray_rlhf.store.finished import Run
from ray_rlhf.text.literals import parse_json
from ray_rlhf.text.replies import turn_text


def generate(
    source: Run | Config, prompts: list[str], images: Sequence[Any] = ()
) -> tuple[list[Sample], list[str]]:
    """A sample for each prompt, and lines about any that were shortened. Each gets `images`."""
    run, config = _checked(source)
    items = [_item(text, number, config, images) for number, text in enumerate(prompts, 1)]
    import_libraries()

    from ray_rlhf.cluster.inline import InlineWorkers
    from ray_rlhf.commands.restoring import restore_policy
    from ray_rlhf.config.to_specs import model_spec
    from ray_rlhf.core.errors import Dropped
    from ray_rlhf.data.prompts import PromptEncoder
    from ray_rlhf.data.row_counts import RowCounts
    from ray_rlhf.driver.rollouts import Draw, Rollouts
    from ray_rlhf.models.policy import Policy
    from ray_rlhf.planning.plan import encoder_of, with_headers, with_longest_prompt
    from ray_rlhf.planning.special_tokens import check_embedded
    from ray_rlhf.text.processor import load_processor

    with on_this_machine(config) as config, waiting("Sampling the responses"):
        if any(item.images for item in items):
            load_processor(config.model)  # to refuse a model of text before its weights load
        if run:
            policy = restore_policy(replace(run, config=config), with_reference=False)
        else:
            chats = bool(config.data.system_prompt or config.env)
            config = with_headers(config, chats or any(item.conversational for item in items))
            policy = Policy(model_spec(config), learning=False)
        counts = RowCounts()
        encode = PromptEncoder(config, encoder_of(policy.base, config))
        encoded = []
        for item in items:
            try:
                encoded.append(encode(item, counts))
            except Dropped as error:
                raise InputError(f"{item.origin}: {error}; {error.advice}".rstrip("; ")) from None
        config = with_longest_prompt(config, max(len(prompt.ids) for prompt in encoded))
        check_embedded(policy.base, encoded)
        seed = config.seed, Purpose.EVALUATE
        draw = replace(Draw.for_evaluation(config, encoded, 0), group_size=1, seed=seed)
        with closing(InlineWorkers.of_model(config, policy)) as workers:
            samples = Rollouts(config, workers).sample(draw).samples
    return samples, counts.lines()


def _checked(source: Run | Config) -> tuple[Run | None, Config]:
    run, config = (source, source.config) if isinstance(source, Run) else (None, source)
    if config.classifies:
        subject = f"{run.uri} is" if run else "these settings are for"
        raise InputError(f"{subject} a reward model, which scores text and writes none")
    if run:
        check_result_base(run)
        check_inputs(run, used="env")
        return run, config
    # Sampling needs no rows, so they need not be at hand.
    no_rows: Raw = {"train": None, "eval": None, "eval_fraction": None, "eval_sets": {}}
    data = config.data.model_copy(update=no_rows)
    return None, as_at_step_0(config.model_copy(update={"data": data}))


def conversations(sample: Sample) -> list[Messages]:
    """An episode's messages: one list, or one for each of an agent's sequences."""
    episode = sample.response.episode
    assert episode
    whole = as_messages(sample.prompt.content) + episode.messages
    return [sequence.messages for sequence in episode.sequences] or [whole]


def transcript(sample: Sample) -> str:
    """An episode's turns, for a terminal."""
    lines, parts, episode = [], conversations(sample), sample.response.episode
    for number, messages in enumerate(parts, 1):
        if parts[1:]:
            lines.append(f"-- sequence {number} of {len(parts)}")
        lines += [f"[{turn.get('name', turn['role'])}] {turn_text(turn)}" for turn in messages]
    if episode and episode.sequences and episode.messages[-1] != parts[-1][-1]:
        lines.append(f"[returned] {episode.answer}")
    return "\n".join(lines)


def _item(text: str, number: int, config: Config, images: Sequence[Any]) -> Item:
    """A prompt is a JSON list of messages, or an object with `messages` and perhaps `tools`.

    Any other fills the run's prompt template. If that has several columns, it is a JSON object.
    For an environment, a JSON object is the row that `reset` gets.
    """
    settings = config.data
    origin, fields = f"prompt {number}", template_fields(settings.prompt_template or "{prompt}")
    plain = settings.model_copy(update={"format": "prompts", "columns": {}})
    row = {"prompt": text}

    def source(values: dict[str, Any]) -> SourceRow:
        return SourceRow(origin, values | {"images": list(images)} if images else values)

    with suppress(ValueError):
        check_structure(parse_json(text, origin), origin)
    with suppress(ValueError):
        if config.has_environment and isinstance(given := json.loads(text), dict):
            own = SourceRow(origin, given)
            if "messages" not in given:
                blank = {"prompt": ""} if lacks_prompt(own, settings) else {}
                return read_item(source(given | blank), settings, "prompts")
    with suppress(ValueError, TypeError, KeyError):
        row = (request := json.loads(text)) | {"prompt": request["messages"]}
    untemplated = plain.model_copy(update={"prompt_template": None})
    if isinstance((item := read_item(source(row), untemplated, "prompts")).prompt, list):
        return item
    values = {fields[0]: text}
    if len(fields) > 1:
        try:
            values = dict(json.loads(text))
        except (TypeError, ValueError):
            example = json.dumps(dict.fromkeys(fields, "..."))
            raise InputError(f"{origin}: data.prompt_template needs one like {example}") from None
    return read_item(source(values), plain, "prompts")
