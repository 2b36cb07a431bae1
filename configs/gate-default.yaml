# This project's own gate, on the default pair:   make gate
#
# 11 built-in prompts share 4 slots, so slots are reused, and the last batches are padded.
limit: 11
max_batch: 4
max_tokens: 96
device: cpu

baseline: gate-default-baseline.json
# The baseline has 2.52, and 1.40 for its lowest request. The floors stop a slow slide over several new baselines.
min_acceptance: 2.4
min_request_acceptance: 1.3
