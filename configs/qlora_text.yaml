# QLoRA on your own text: add data.train='books/*.txt'.
# It needs a GPU, but has never run on one.
model:
  name: Qwen/Qwen2.5-7B
  quantization: nf4
  double_quantization: true
data:
  format: raw_text
  chunk_chars: 2000
  chunk_overlap: 200
  eval_fraction: 0.01
algorithm:
  name: sft
train:
  batch_size: 16
  learning_rate: 2.0e-4
eval:
  every: 200
learner:
  activations: recompute
