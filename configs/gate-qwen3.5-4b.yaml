# A CI gate for Qwen3.5-4B:   dflash check --config configs/gate-qwen3.5-4b.yaml
#
# The thresholds derive from published figures, and have not been run on these weights.
# Run the gate once on your hardware, then tighten them, and add a baseline (docs/gate.md).
model: Qwen/Qwen3.5-4B
draft: z-lab/Qwen3.5-4B-DFlash
prompts: math500
max_tokens: 1024

# Whenever a slot changes hands, 7 requests decode and are padded to 8. Each slot is used several times.
limit: 35
max_batch: 8

# The DFlash paper gives 7.1 on MATH-500, taken here as a mean of requests; its thinking mode is not known.
# One public run pooled to 0.87 of its mean of requests. The floor leaves another 15% for 35 prompts and short answers.
min_acceptance: 5.2
# TensorRT-LLM's test fails a mean under 2.5 with a block of 5. With a block of 16, each request should clear that.
min_request_acceptance: 2.5
