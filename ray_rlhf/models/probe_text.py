"""The text that probes run on. Trained models amplify rounding far more on nonsense."""

from itertools import cycle, islice

import transformers as hf

SENTENCES = (
    "The river rose in the night, and by morning the lower road was under water.",
    "She opened the letter, read it twice, and put it back on the kitchen table.",
    "If a train travels sixty miles in one hour, how far does it go in three?",
)


def probe_rows(
    tokenizer: hf.PreTrainedTokenizerBase, vocabulary: int, length: int
) -> list[list[int]]:
    """The first tokens of each sentence, all below `vocabulary`.

    A tokenizer that cannot spell them gives its first ordinary tokens instead.
    """
    try:
        rows = [tokenizer(sentence)["input_ids"][:length] for sentence in SENTENCES]
    except Exception:  # the tokenizers library raises a bare one for an unknown word
        rows = [[]]
    if all(
        len(row) == length and max(row) < vocabulary and len(set(row)) > length // 2 for row in rows
    ):
        return rows
    special = set(tokenizer.all_special_ids)
    ordinary = [token for token in range(min(vocabulary, 1024)) if token not in special]
    # Each row starts one token further on, so that they differ even in a vocabulary of a few.
    tokens = ordinary or range(vocabulary)
    starts = range(0, len(SENTENCES) * (length + 1), length + 1)
    return [list(islice(cycle(tokens), start, start + length)) for start in starts]
