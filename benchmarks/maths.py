"""Score GSM8K's own solutions with the `math` reward, and compare it with plain Math-Verify."""

import argparse
import json
from pathlib import Path
from time import perf_counter

import math_verify

import ray_rlhf
from ray_rlhf.core.records import Prompt, Response, Sample
from ray_rlhf.rewards.scorer import Scorer


def scores(texts, golds):
    scorer = Scorer(ray_rlhf.load_config("grpo_gsm8k", ["rewards=[{type: math}]"]))
    samples = [
        Sample(Prompt("", [], {"answer": gold}, False), Response([], [], text, ended=True))
        for text, gold in zip(texts, golds, strict=True)
    ]
    chunks = (samples[at : at + 64] for at in range(0, len(samples), 64))
    return [score for chunk in chunks for score in scorer.score(chunk, 1, False).total]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="GSM8K's JSON Lines files")
    lines = (line for path in parser.parse_args().files for line in path.read_bytes().splitlines())
    solutions = [json.loads(line)["answer"] for line in lines]
    texts = (solutions * 10)[:10_000]
    began = perf_counter()
    right = scores(texts, texts)[: len(solutions)]
    print(f"{len(texts):,} responses in {perf_counter() - began:.1f} s")
    print(f"{sum(right):,.0f} of {len(right):,} solutions match their own answer")

    # Without the mark, and against the previous row's answer in every second row.
    golds = [text.rpartition("#### ")[2] for text in texts]
    golds = [golds[at - at % 2] for at in range(len(golds))]
    for mark, end in ("So it is ", ""), ("\\boxed{", "}"):
        unmarked = [text.replace("#### ", mark) + end for text in texts]
        began = perf_counter()
        ours, seconds = scores(unmarked, golds), perf_counter() - began
        theirs = (
            math_verify.verify(math_verify.parse(gold), math_verify.parse(text))
            for gold, text in zip(golds, unmarked, strict=True)
        )
        agree = sum(one == other for one, other in zip(ours, theirs, strict=True))
        print(f"after {mark!r}: {agree:,} of {len(ours):,} agree with Math-Verify; {seconds:.1f} s")


if __name__ == "__main__":
    main()
