output_dir: pipeline
model: {name: ./base, dtype: float32, quantize_experts: true}
lora: {rank: 2}
cluster: {inline: true}
stages:
  sft:
    data: {train: rows.jsonl, max_prompt_tokens: 1024, truncate: left}
    algorithm: {name: sft}
    train: {steps: 1}
