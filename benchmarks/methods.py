"""Do the methods learn? `python benchmarks/methods.py demo|distill OUT [key=value ...]`.

`demo` trains the demo's task by GRPO, DAPO, Dr. GRPO and GSPO, and then distils the GRPO run into
a fresh adapter. `distill` runs the distill_gsm8k recipe.
"""

import sys
import time
from pathlib import Path

from running import metrics, ray_rlhf

TARGET = 0.8


def train(recipe, run, *overrides):
    began = time.monotonic()
    ray_rlhf("train", recipe, f"output_dir={run}", *overrides, *sys.argv[3:])
    return metrics(run), time.monotonic() - began


def demo(out):
    # The student sees the reward only in its evaluations, and never learns from it.
    student = f"algorithm={{name: distill, teacher: {out / 'grpo'}}}", "rewards.0.eval_only=true"
    runs = {
        "grpo": ("demo", "eval.every=2"),
        "distill": ("demo", "eval.every=2", *student),
        **{name: (f"{name}_sentiment",) for name in ("dapo", "dr_grpo", "gspo")},
    }
    for name, (recipe, *overrides) in runs.items():
        lines, seconds = train(recipe, out / name, *overrides)
        held_out = [line for line in lines if "eval/sentiment" in line]
        reached = [line["step"] for line in held_out if line["eval/sentiment"] >= TARGET]
        first, last = held_out[0], held_out[-1]
        print(
            f"{name}: held-out reward {first['eval/sentiment']:.3f} -> {last['eval/sentiment']:.3f}"
            f" ± {last['eval/sentiment_stderr']:.3f}, KL {last['eval/kl']:.1f}; {TARGET} first at "
            f"step {reached[0] if reached else None}; {seconds:.0f} s",
            flush=True,
        )


def distill(out):
    lines, seconds = train("distill_gsm8k", out / "gsm8k")
    for line in lines:
        if "eval/teacher_kl" in line:
            figure = f"{line['eval/teacher_kl']:.4f} ± {line['eval/teacher_kl_stderr']:.4f}"
            print(f"step {line['step']}: held-out reverse KL {figure} for a token")
    print(f"{seconds:.0f} s")


if __name__ == "__main__":
    {"demo": demo, "distill": distill}[sys.argv[1]](Path(sys.argv[2]).absolute())
