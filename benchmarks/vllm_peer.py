"""Time vLLM on the job that gpu.py wrote, and add its `speed` to that file. It needs only vLLM."""

import json
import sys
import time
from pathlib import Path

import vllm
from vllm.lora.request import LoRARequest


def main(file):
    job = json.loads(file.read_text())
    engine = vllm.LLM(
        job["model"],
        dtype=job["dtype"],
        enable_lora=True,
        max_lora_rank=job["rank"],
        max_model_len=len(job["prompts"][0]) + job["tokens"],
        gpu_memory_utilization=0.7,
    )
    options = vllm.SamplingParams(n=job["group"], max_tokens=job["tokens"], logprobs=0)
    prompts = [{"prompt_token_ids": ids} for ids in job["prompts"]]
    for _ in range(2):  # the first warms up
        engine.reset_prefix_cache()  # as a new adapter would
        began = time.perf_counter()
        groups = engine.generate(prompts, options, lora_request=LoRARequest("a", 1, job["adapter"]))
        tokens = sum(len(one.token_ids) for group in groups for one in group.outputs)
        job["speed"] = tokens / (time.perf_counter() - began)
    file.write_text(json.dumps(job))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
