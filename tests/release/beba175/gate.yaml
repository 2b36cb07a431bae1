model: ./target
draft: ./drafter
prompts: prompts.jsonl
limit: 8
device: cpu
max_tokens: 32
max_batch: 3
stop: ["007"]
kv_cache:
  page_size: 8
  pool_ratio: [0.7, 0.3]
baseline: run.json
tolerance: 1%
min_acceptance: 1.5
