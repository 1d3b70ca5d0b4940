extends: base.yaml
model: {mixing: 3}
objective: {training_loss: cross-entropy}
train: {betas: [0.9, 0.99], weight_decay: 0.05, optimizer: {kind: muon, scale: 0.05}, schedule: wsd}
