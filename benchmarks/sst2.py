"""The offline methods and the pipeline on the Stanford Sentiment Treebank, as Markdown rows."""

import argparse
import json
import random
from pathlib import Path

from running import metrics, ray_rlhf, write_rows


def sentences(path):
    return [line.rsplit("\t", 1) for line in path.read_text().splitlines()]


def pairs(labelled):
    """Each sentence is in one pair at most."""
    sides = [[text for text, label in labelled if label == wanted] for wanted in "10"]
    for seed, side in enumerate(sides):
        random.Random(seed).shuffle(side)
    return [{"chosen": good, "rejected": bad} for good, bad in zip(*sides, strict=False)]


def scored(labelled):
    split = [(text.split(), int(label)) for text, label in labelled]
    return [
        {"prompt": " ".join(words[:4]), "response": " ".join(["", *words[4:]]), "reward": label}
        for words, label in split
        if words[4:]
    ]


def report(trial, run, name, error=None):
    before, *_, after = metrics(run)
    spread = f" ± {after[f'eval/{error}']:.3f}" if error else ""
    figures = f"{before[f'eval/{name}']:z.3f} | {after[f'eval/{name}']:.3f}{spread}"
    print(f"| {trial} | {name} | {figures} |", flush=True)


def on_pairs(out, prefix=""):
    settings = f"data.train={out}/pairs_train.jsonl", f"data.eval={out}/pairs_dev.jsonl"
    return [prefix + one for one in (*settings, "eval.max_rows=1000", "eval.every=0")]


def pipeline(out, overrides):
    ray_rlhf(
        "train",
        "pipeline_sentiment",
        f"output_dir={out}/pipeline",
        *on_pairs(out, "stages.sft."),
        *on_pairs(out, "stages.reward."),
        "stages.sft.train.steps=20",
        "stages.reward.train.steps=100",
        f"stages.ppo.data.train={out}/scored_train.jsonl",
        f"stages.ppo.data.eval={out}/scored_dev.jsonl",
        *overrides,
    )
    report("pipeline: reward model", out / "pipeline/reward", "accuracy", "accuracy_stderr")
    for name in ("learnt", "sentiment", "kl"):
        report("pipeline: PPO", out / "pipeline/ppo", name)


def dpo(out, overrides):
    settings = *on_pairs(out), "train.steps=50", *overrides
    ray_rlhf("train", "dpo_sentiment", f"output_dir={out}/dpo", *settings)
    report("DPO", out / "dpo", "loss")
    report("DPO", out / "dpo", "accuracy", "accuracy_stderr")


def ilql(out, overrides):
    """Against SFT with the same rows, steps and evaluation."""
    data = f"data.train={out}/scored_train.jsonl", f"data.eval={out}/scored_dev.jsonl"
    settings = "ilql_sentiment", *data, "train.steps=100", "eval.every=0", *overrides
    ray_rlhf("train", *settings, f"output_dir={out}/ilql")
    report("ILQL", out / "ilql", "reward", "stderr")
    unguided = json.loads(ray_rlhf("eval", out / "ilql", "algorithm.decode_beta=0", "--json"))
    print(f"| ILQL, unguided | reward | | {unguided['eval/reward']:.3f} |", flush=True)
    ray_rlhf("train", *settings, f"output_dir={out}/sft", "algorithm={name: sft}")
    report("SFT on ILQL's rows", out / "sft", "reward", "stderr")


def main():
    trials = {trial.__name__: trial for trial in (pipeline, dpo, ilql)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="with train.tsv and dev.tsv: text, tab, 0 or 1")
    parser.add_argument("overrides", nargs="*", help="for every run")
    parser.add_argument("--trials", nargs="+", choices=trials, default=list(trials))
    parser.add_argument("--out", type=Path, default="runs/sst2")
    args = parser.parse_args()
    for split in ("train", "dev"):
        labelled = sentences(args.folder / f"{split}.tsv")
        write_rows(args.out / f"pairs_{split}.jsonl", pairs(labelled))
        write_rows(args.out / f"scored_{split}.jsonl", scored(labelled))
    for name in args.trials:
        trials[name](args.out.resolve(), args.overrides)


if __name__ == "__main__":
    main()
