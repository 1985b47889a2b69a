algorithm:
  initial_stepsize: 0.01
  name: dsgd
data:
  factory: tests.problems:line_data
graph: ring
model:
  factory: tests.problems:line_model
peers:
- id: n0
- id: n1
training:
  batch_size: 8
  dtype: float64
  iterations: 12
  l2: 0.1
  loss: mse
