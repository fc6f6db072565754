"""Peak memory with a random model of 2 GB, above that of a tiny model doing the same work.

It covers ZeRO-3 on four ranks, loading into NF4, and `export`.
"""

import argparse
import re
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import torch
import transformers as hf
import yaml
from peak_memory import host_peak
from running import write_rows
from safetensors.torch import load_file
from tiny_runs import ADAPTER, kit, tiny

SHAPES = {  # each of the large ones has 2 GB
    "tiny": dict(hidden_size=64, intermediate_size=128, num_hidden_layers=2, vocab_size=320),
    "float32": dict(hidden_size=1536, intermediate_size=4096, num_hidden_layers=17),
    "bfloat16": dict(hidden_size=2048, intermediate_size=5632, num_hidden_layers=20),
}
FOUR_RANKS = "learner.workers=4", "learner.zero_stage=3"


def prepare(folder, shape, dtype):
    """Returns the size of the weights."""
    weights = folder / "model/model.safetensors"
    if not weights.exists():
        config = hf.LlamaConfig(num_key_value_heads=8, **{"vocab_size": 16000} | shape)
        torch.manual_seed(0)
        hf.AutoModelForCausalLM.from_config(config, dtype=dtype).save_pretrained(weights.parent)
        tiny.tokenizer().save_pretrained(weights.parent)
    write_rows(folder / "rows.jsonl", [{"prompt": p, "completion": " good"} for p in kit.PROMPTS])
    settings = {
        "model": {"name": "model", "dtype": dtype},
        "lora": {"rank": 4},
        "data": {"train": "rows.jsonl"},
        "algorithm": {"name": "sft"},
        # With Adam's usual epsilon, a gradient near zero would turn rounding into a whole step.
        "train": {"steps": 2, "batch_size": 4, "adam_epsilon": 1e-3, "resume": False},
    }
    (folder / "sft.yaml").write_text(yaml.safe_dump(settings))
    return weights.stat().st_size


def peak(folder, *arguments, ranks_of=None):
    """The highest peak of the command's own process or, with `ranks_of`, of that run's ranks."""
    command = [sys.executable, "-m", "ray_rlhf", *arguments]
    driver, peaks = psutil.Popen(command, cwd=folder, stdout=subprocess.DEVNULL), {}
    while driver.poll() is None:
        with suppress(psutil.Error, OSError, TypeError):  # one has ended
            peaks |= {one.pid: host_peak(one) for one in (driver, *driver.children(True))}
        time.sleep(0.2)
    assert driver.returncode == 0
    if not ranks_of:
        return peaks[driver.pid]
    logs = (log.read_text() for log in (folder / ranks_of / "logs").glob("learner-*.log"))
    return max(peaks[int(re.search(r"process (\d+)", log)[1])] for log in logs)


def measure(folder):
    peaks = {}
    for kind in ("none", "nf4"):
        train = "train", "sft.yaml", f"model.quantization={kind}"
        one, four = f"{kind}-1", f"{kind}-4"
        peaks[f"one process, {kind}"] = peak(
            folder, *train, f"output_dir={one}", "cluster.inline=true"
        )
        peaks[f"a rank of four, {kind}"] = peak(
            folder, *train, f"output_dir={four}", *FOUR_RANKS, ranks_of=four
        )
        peaks[f"export, {kind}"] = peak(folder, "export", one, "export")
    return peaks


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default="runs/large_models")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    arguments = parser.parse_args()
    small, large = (arguments.out.resolve() / arguments.dtype / n for n in ("tiny", "large"))
    prepare(small, SHAPES["tiny"], arguments.dtype)
    size = prepare(large, SHAPES[arguments.dtype], arguments.dtype)
    floor = measure(small)
    print(f"The weights have {size / 1e9:.2f} GB")
    for name, most in measure(large).items():
        print(f"{name}: {(most - floor[name]) / size:.2f} of the weights")
    for kind in ("none", "nf4"):
        one, four = (load_file(large / f"{kind}-{ranks}" / ADAPTER) for ranks in (1, 4))
        moved = torch.cat([one[name].flatten() for name in one if "lora_B" in name])
        gaps = torch.cat([(one[name] - four[name]).flatten() for name in one])
        print(f"{kind}: the adapters differ by {gaps.norm() / moved.norm():.1e} of the change in B")


if __name__ == "__main__":
    main()
