extends: base.yaml
data:
  length: 16
  train:
    - {url: text.txt, weight: 3}
    - {url: pairs.jsonl, weight: 1, hold_out: 10}
