# This project's own gate, on the default pair:   make gate
#
# 11 built-in prompts share 4 slots, so slots are reused, and the last batches are padded.
limit: 11
max_batch: 4
max_tokens: 96
device: cpu

baseline: gate-default-baseline.json
