"""What `plan` estimates for the large recipes, against the bytes that the meta device holds."""

import json
import sys
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

from running import ray_rlhf

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from tests import meta

ROWS = "data={train: long.jsonl, eval: eval_long.jsonl, max_prompt_tokens: 320}"
CASES = [  # the recipe, its model's shapes, and the number and GB of its GPUs
    ("grpo_70b", "70B", 8, 80),
    ("grpo_32b", "32B", 8, 80),
    ("grpo_30b_moe", "30B-A3B", 1, 24),
    ("grpo_qwen3_5", "Qwen3.5-4B", 1, 24),
]


def main():
    print("| recipe | GPUs | fits | fullest GPU | learner, estimated / counted |")
    print("| --- " * 5 + "|")
    for recipe, model, gpus, gb in CASES:
        with TemporaryDirectory() as folder, chdir(folder):
            meta.write_model(model)
            meta.write_prompts("long.jsonl", 256, 320)
            own = [f"model.name={model}", ROWS]
            gib = gb * 1e9 / 2**30
            found = json.loads(
                ray_rlhf("plan", recipe, *own, f"--gpus={gpus}", f"--memory={gib}", "--json")
            )
            counted = meta.counted(meta.planned(recipe, own, gpus, gib))["learner"]
        learner = f"{found['workers'][0]['memory_gb']:.1f} / {counted:.1f}"
        print(f"| {recipe} | {gpus} × {gb} GB | {found['fits']} | {found['peak_gb']} | {learner} |")


if __name__ == "__main__":
    main()
