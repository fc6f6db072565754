"""ILQL on random walks: from aimless paths through a graph, learn the shortest ones to its goal."""

import argparse
import json
import random
from pathlib import Path
from statistics import fmean
from string import ascii_lowercase

import tokenizers
import torch
import transformers as hf
from running import ray_rlhf, write_rows

NODES, GOAL, LONGEST = ascii_lowercase[:21], "a", 10


def draw_graph(rng):
    """Its edges, and the number of nodes on each node's shortest path."""
    while True:
        edges = {a: [b for b in NODES if b != a and rng.random() < 0.1] for a in NODES}
        shortest = {GOAL: 1}
        for length in range(2, LONGEST):
            reached = [a for a in NODES if a not in shortest and shortest.keys() & edges[a]]
            shortest |= dict.fromkeys(reached, length)
        if len(shortest) == len(NODES):
            return edges, shortest


def walk(rng, edges):
    path = rng.choice(NODES[1:])
    while path[-1] != GOAL and len(path) < LONGEST:
        path += rng.choice(edges[path[-1]])
    return path


def optimality(path, edges, shortest):
    length = path.find(GOAL) + 1
    if not length or any(path[at + 1] not in edges[path[at]] for at in range(length - 1)):
        return 0.0
    return (LONGEST - length) / (LONGEST - shortest[path[0]])


def save_fresh_model(folder, seed):
    vocabulary = {token: number for number, token in enumerate([*NODES, "<end>"])}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    core.decoder = tokenizers.decoders.Fuse()
    hf.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>").save_pretrained(folder)
    torch.manual_seed(seed)
    sizes = dict(n_layer=6, n_embd=144, n_positions=16, vocab_size=len(vocabulary))
    ends = dict.fromkeys(("bos_token_id", "eos_token_id"), len(NODES))
    config = hf.GPT2Config(initializer_range=0.2, **sizes, **ends)  # its embeddings stay frozen
    hf.GPT2LMHeadModel(config).save_pretrained(folder)


def trial(out, seed, betas, overrides):
    rng = random.Random(seed)
    edges, shortest = draw_graph(rng)
    paths = [walk(rng, edges) for _ in range(1000)]
    rows = [
        {"prompt": path[0], "response": path[1:], "reward": optimality(path, edges, shortest)}
        for path in paths
    ]
    write_rows(out / "walks.jsonl", rows)
    save_fresh_model(out / "fresh", seed)
    inputs = f"model.name={out}/fresh", f"data.train={out}/walks.jsonl", f"seed={seed}"
    workload = Path(__file__).parent / "workloads/random_walks.yaml"
    ray_rlhf("train", workload, *inputs, f"output_dir={out}/run", *overrides)

    means = [fmean(row["reward"] for row in rows)]
    for beta in betas:
        guidance = f"--set=algorithm.decode_beta={beta}"
        lines = ray_rlhf("generate", out / "run", *NODES[1:], guidance, "--json").splitlines()
        found = [line["prompt"] + line["response"] for line in map(json.loads, lines)]
        means.append(fmean(optimality(path, edges, shortest) for path in found))
    print(f"| {seed} | {' | '.join(f'{mean:.3f}' for mean in means)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--betas", nargs="+", type=float, default=[0, 4, 16], help="of decoding")
    parser.add_argument("--out", type=Path, default="runs/random_walks")
    args = parser.parse_args()
    print(f"| seed | the data | {' | '.join(f'β = {beta:g}' for beta in args.betas)} |")
    print("| --- " * (2 + len(args.betas)) + "|")
    for seed in args.seeds:
        trial(args.out.resolve() / str(seed), seed, args.betas, args.overrides)


if __name__ == "__main__":
    main()
