# MDLM on a new network, with a new distiller and a new sampler.
extends: demo
name: blocks
plugins: [llama.py, blockwise.py, critic.py]

objective: mdlm
model: {kind: llama}
distill: {kind: critic, filled: 0.5}
evaluate:
  samplers: [{kind: blockwise, block: 8}]
