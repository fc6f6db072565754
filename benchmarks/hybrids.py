"""Time GRPO steps on a random Qwen3.5 of about 100M parameters, through `ray-rlhf train`.

python benchmarks/hybrids.py [--steps N] [key=value ...]

Prompts have 512 tokens and come in groups of 8. The end token has the same chance at every
position, so the responses' lengths are long-tailed.
"""

import argparse
import json
import math
import random
import tempfile
from pathlib import Path
from statistics import mean, median

import torch
import transformers as hf
from running import metrics, ray_rlhf, write_rows

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT_TOKENS, MEAN_RESPONSE, LONGEST_RESPONSE, GROUP, PROMPTS = 512, 64, 256, 8, 4
SIZES = dict(hidden_size=640, intermediate_size=1920, num_hidden_layers=12)
SIZES |= dict(num_attention_heads=4, num_key_value_heads=2, head_dim=128)
SIZES |= dict(linear_num_key_heads=6, linear_num_value_heads=6)  # each 128 wide, as in every size
REWARD = "def length(completions, **_):\n    return [len(text) % 7 for text in completions]\n"


def save_model(folder, tokenizer):
    """One channel of every embedding is constant, and only the end token's logit reads it."""
    torch.manual_seed(0)
    end = tokenizer.eos_token_id
    config = hf.Qwen3_5TextConfig(vocab_size=len(tokenizer), eos_token_id=end, **SIZES)
    model = hf.Qwen3_5ForCausalLM(config).requires_grad_(False)
    embeddings, head = model.get_input_embeddings().weight, model.lm_head.weight
    embeddings[:, 0], head[:, 0], head[end] = 5.0, 0.0, 0.0
    hidden = model.model(torch.randint(len(tokenizer), (1, 128))).last_hidden_state[0]
    others = model.lm_head(hidden).logsumexp(1).mean()
    head[end, 0] = (others - math.log(MEAN_RESPONSE - 1)) / hidden[:, 0].mean()
    model.save_pretrained(folder)
    tokenizer.chat_template = None
    tokenizer.save_pretrained(folder)
    return model.num_parameters() - embeddings.numel()


def prompts(tokenizer, count):
    """Each word is one token."""
    rng, words = random.Random(0), sorted(word[1:] for word in tokenizer.vocab if word[0] == "Ġ")
    words = [word for word in words if word.isascii() and word.isalpha()]
    words = [word for word in words if len(tokenizer.encode(f" {word}")) == 1]
    texts = ("The " + " ".join(rng.choices(words, k=PROMPT_TOKENS - 1)) for _ in range(count))
    return [{"prompt": text} for text in texts]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("overrides", nargs="*")
    args = parser.parse_args()
    tokenizer = hf.AutoTokenizer.from_pretrained(TOKENIZER)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        size = save_model(folder / "model", tokenizer)
        (folder / "reward.py").write_text(REWARD)
        rows = write_rows(folder / "rows.jsonl", prompts(tokenizer, PROMPTS * args.steps))
        settings = {
            "model": {"name": str(folder / "model")},
            "algorithm": {"name": "grpo"},
            "data": {"train": str(rows), "eval": None},
            "rewards": [{"type": "function", "path": "reward.py:length"}],
            "rollout": {"samples_per_prompt": GROUP, "max_new_tokens": LONGEST_RESPONSE},
            "train": {"steps": args.steps, "batch_size": PROMPTS * GROUP, "log_samples": 32}
            | {"learning_rate": 1e-9},  # or learning would change the lengths
            "output_dir": str(folder / "run"),
        }
        (folder / "run.yaml").write_text(json.dumps(settings))
        ray_rlhf("train", folder / "run.yaml", *args.overrides)
        steps = [line for line in metrics(folder / "run") if "time/step" in line]
        logged = (folder / "run/samples.jsonl").read_text().splitlines()
    lengths = [len(json.loads(line)["response_ids"]) for line in logged]
    print(f"{size / 1e6:.0f}M parameters, without the input embeddings")
    print(f"responses: median {median(lengths)}, mean {mean(lengths):.0f}, longest {max(lengths)}")
    for name in "time/step", "time/rollout", "time/learn", "rollout/fast_path":
        print(name, *(f"{line[name]:.1f}" for line in steps))


if __name__ == "__main__":
    main()
