# The demo's data and budget, given to a new process on a new network.
extends: demo
name: hybrid
plugins: [llama.py, gidd.py]

objective: {kind: gidd, uniform_share: 0.2}
model: {kind: llama}
