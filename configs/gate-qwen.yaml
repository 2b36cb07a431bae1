# The regression gate for padded batches on Qwen3.5-4B:   make gate-qwen
#
# The floors derive from published figures, and have not been run on these weights.
# Run the gate once on your hardware, then tighten them, and add a baseline (docs/gate.md).
model: Qwen/Qwen3.5-4B
draft: z-lab/Qwen3.5-4B-DFlash

# As in TensorRT-LLM's test of this pair: 3 short raw prompts padded to 4, a block of 5, greedy, 256 tokens.
# The prompts are this project's own, and model-written.
prompts: ./gate-qwen-prompts.txt
raw: true
max_batch: 4
block_size: 5
max_tokens: 256

# That test expects 2.77 and fails under 2.5.
min_acceptance: 2.5
# A request that padding had corrupted scored 1.55 there, and the mean still passed. This is about halfway to 2.5.
min_request_acceptance: 2.0
