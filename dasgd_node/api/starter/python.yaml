# Three peers that train the model of task.py on its data.
peers:
  - {id: north}
  - {id: south}
  - {id: east}

data:
  factory: "task:load"
  # workers: 2                # processes that read batches ahead

model:
  factory: "task:build_model"
  # weights: start.safetensors
