# The recipe of the default drafter, for one H200. docs/train.md says how to make the prompt file.
#   dflash train --config configs/train-default.yaml --prompts prompts.jsonl --out drafter
model: HuggingFaceTB/SmolLM2-135M-Instruct

# The second answers are written only as far as the time allows.
max_tokens: 256
answers_per_prompt: 2
answer_seconds: 160
answer_workers: 6
max_batch: 1024

# 12.45M parameters, which is just under 25 MB in bfloat16.
block_size: 16
layers: 5
intermediate_size: 736
taps: [1, 8, 14, 21, 27]
rope_theta: 1e5

loss: dpace
seconds: 390
batch_tokens: 10240
batch_anchors: 2560
learning_rate: 2e-3
weight_decay: 0.1
warmup: 0.02
long_share: 0.08
held_out: 192
checkpoint_seconds: 60
