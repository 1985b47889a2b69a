# yaml-language-server: $schema=topology.schema.json
# The paper's network: five peers on a ring with w_ij = 0.3, training its CNN on MNIST.
#   dasgd launch deploy/paper-ring.yaml --out runs/mnist
peers:
  - {id: n0}
  - {id: n1}
  - {id: n2}
  - {id: n3}
  - {id: n4}
edges:
  - {between: [n0, n1], weight: 0.3}
  - {between: [n1, n2], weight: 0.3}
  - {between: [n2, n3], weight: 0.3}
  - {between: [n3, n4], weight: 0.3}
  - {between: [n4, n0], weight: 0.3}
model: {name: mnist-cnn}
# Downloaded into this folder, unless the four IDX files are already there.
data: {name: mnist, path: data/mnist, partition: paper}
# `name: paper` runs Algorithm 1 as printed.
algorithm: {name: auto}
# The paper takes batches of 128. Left out, the size is chosen from the data.
training: {epochs: 10, seed: 42}
