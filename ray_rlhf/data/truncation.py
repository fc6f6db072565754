"""Truncating to a number of tokens. Only the user's text is cut: no template's, and no image."""

from bisect import bisect_left
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

import transformers as hf

from ray_rlhf.core.errors import Dropped
from ray_rlhf.core.records import Messages
from ray_rlhf.data.encoding import HIDDEN_TOOLS, Encoder
from ray_rlhf.data.items import Item, as_messages
from ray_rlhf.text.detokenizer import Detokenizer
from ray_rlhf.text.image_marks import MARKS
from ray_rlhf.text.masks import HIDDEN_REASONING

IMAGES_TOO_LONG = "the row's images do not fit the limits on tokens"
FEWER_IMAGE_TOKENS = "allow more tokens, or give an image fewer with model.processor"
Measure = Callable[[Item], int]


def check_omissions(omissions: Collection[str], encoder: Encoder) -> None:
    """A template that hides these parts cuts the row too, which only the user may ask for."""
    for omission in HIDDEN_REASONING, HIDDEN_TOOLS:
        if omission in omissions and not encoder.settings.truncates:
            advice = "choose another model.chat_template, or set data.truncate=left to accept that"
            raise Dropped(omission, advice)


def shorten(
    tokenizer: hf.PreTrainedTokenizerBase,
    pieces: Sequence[str],
    measure: Callable[[Sequence[str]], int],
    limit: int,
    from_left: bool,
) -> list[str] | None:
    """Cut the pieces one after another until `measure` is `limit`. None if no text is left."""
    pieces = list(pieces)
    length = measure(pieces)
    for index, piece in enumerate(pieces):
        if length <= limit:
            return pieces
        tokens = tokenizer.encode(piece, add_special_tokens=False)
        while tokens and (excess := length - limit) > 0:
            tokens = tokens[excess:] if from_left else tokens[:-excess]
            text = Detokenizer(tokenizer).decode(tokens)
            pieces[index] = text.strip("\ufffd")  # half a character, where the cut fell inside one
            length = measure(pieces)
    return pieces if length <= limit and any(pieces) else None


def with_contents(messages: Messages, contents: Sequence[str]) -> Messages:
    return [turn | {"content": text} for turn, text in zip(messages, contents, strict=True)]


def shorten_prompt(item: Item, encoder: Encoder, measure: Measure, limit: int) -> Item | None:
    """A conversation first loses its oldest exchanges, and only then is text cut."""
    template, from_left = encoder.settings.prompt_template, encoder.settings.truncate != "right"
    if not item.fields and (text := encoder.written.prompt(item.prompt)):
        start, end = encoder.written.question(text)

        def asking(words: Sequence[str]) -> Item:
            return replace(item, prompt=text[:start] + words[0] + text[end:])

        question = [text[start:end]]
        cut = shorten(encoder.tokenizer, question, lambda p: measure(asking(p)), limit, from_left)
        return None if cut is None else asking(cut)
    if isinstance(item.prompt, list):
        item = _latest_turns(item, item.prompt, measure, limit)
    if item.images:
        return _around_images(item, encoder, measure, limit, from_left)
    prompt = item.prompt
    turns = [] if isinstance(prompt, str) else [t for t in prompt if t["role"] != "system"]
    names = sorted(item.fields, key=lambda name: -len(item.fields[name]))

    def rebuilt(pieces: Sequence[str]) -> Item:
        if template and names:
            pieces = [template.format_map(dict(zip(names, pieces, strict=True)))]
        if isinstance(prompt, str):
            return replace(item, prompt=pieces[0])
        texts = iter(pieces)
        contents = [t["content"] if t["role"] == "system" else next(texts) for t in prompt]
        return replace(item, prompt=with_contents(prompt, contents))

    pieces = [item.fields[name] for name in names] or [t["content"] for t in turns] or [str(prompt)]
    cut = shorten(encoder.tokenizer, pieces, lambda p: measure(rebuilt(p)), limit, from_left)
    return None if cut is None else rebuilt(cut)


def _around_images(
    item: Item, encoder: Encoder, measure: Measure, limit: int, from_left: bool
) -> Item | None:
    """Cut the pieces of text between the images, from the first or from the last."""
    turns = as_messages(item.prompt)
    texts = [turn["content"] for turn in turns if turn["role"] != "system"]
    order = slice(None, None, 1 if from_left else -1)

    def rebuilt(pieces: Sequence[str]) -> Item:
        following = iter(pieces[order])
        contents = [
            turn["content"]
            if turn["role"] == "system"
            else next(following)
            + "".join(found[0] + next(following) for found in MARKS.finditer(turn["content"]))
            for turn in turns
        ]
        return replace(item, prompt=with_contents(turns, contents))

    pieces = [piece for text in texts for piece in MARKS.split(text)[::2]][order]
    cut = shorten(encoder.tokenizer, pieces, lambda p: measure(rebuilt(p)), limit, from_left)
    return None if cut is None else rebuilt(cut)


def _latest_turns(item: Item, messages: Messages, measure: Measure, limit: int) -> Item:
    def from_turn(start: int) -> Item:
        system = [turn for turn in messages[:start] if turn["role"] == "system"]
        return replace(item, prompt=system + messages[start:])

    starts = [index for index, turn in enumerate(messages) if turn["role"] == "user"] or [0]
    shown = [at for at, turn in enumerate(messages) if MARKS.search(turn["content"])]
    if shown := [at for at in shown if messages[at]["role"] != "system"]:  # those must stay
        starts = [start for start in starts if start <= shown[0]] or [0]
    fitting = bisect_left(starts, True, key=lambda start: measure(from_turn(start)) <= limit)
    return from_turn(starts[min(fitting, len(starts) - 1)])
