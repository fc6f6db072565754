"""From a row's tokens to a response, whichever engine sampled it."""

from dataclasses import replace

from ray_rlhf.core.records import Response
from ray_rlhf.rollout.rows import Row, StopCriteria
from ray_rlhf.text.replies import opens_reasoning

_TAG_TOKENS = 24  # the end of a prompt that may hold a tag such as `<think>`


def last_turn(row: Row, stop_criteria: StopCriteria) -> Response:
    """Its log-probs are those of all the row's turns."""
    ids, before = row.ids[row.turn_start :], row.context + row.ids[: row.turn_start]
    content = ids[:-1] if ids[-1] in stop_criteria.end_tokens else ids
    detokenizer = stop_criteria.detokenizer
    # In an episode a stop string may close a call or an action, so it stays in the text.
    stop = () if row.multi_turn else row.sampling.stop
    text, raw = detokenizer.response(content, before, stop)
    opened = opens_reasoning(detokenizer.decode(before[-_TAG_TOKENS:]))
    with_specials = raw if raw != text else None
    response = Response(ids, row.logprobs, text, row.ended, None, with_specials, opened)
    return replace(response, fast_path=not row.padded, preemptions=row.preemptions, kept=row.kept)
