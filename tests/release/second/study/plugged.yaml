extends: base.yaml
plugins: [idea.py, tracker.py]
objective: {kind: cross-entropy, clean_weight: 0.2}
model: {kind: conv, width: 8, blocks: 1}
train: {optimizer: {kind: signum, beta: 0.8}}
cadence:
  callbacks: [{kind: tracker, api_key: a-made-up-key}]
