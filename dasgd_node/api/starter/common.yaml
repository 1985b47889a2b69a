
graph: ring                   # who talks to whom; or list `edges`

# Noise hides each person from the other peers, and from anyone who gets the model. A lower epsilon
# hides more and costs more accuracy: 1 is strict, 3 usual and 8 lax. Each run on the same data
# spends it again, and `dasgd check topology.yaml` shows the plan and the total so far.
# If the peers may read one another's data, `privacy: trusted` adds no noise.
privacy: {epsilon: 3}

# The run plans its own batch, steps and learning rate. To end it sooner:
# training:
#   epochs: 20

# To run on real devices, give each peer an address, as in {id: north, address: "pi-1.local:50051"},
# make keys with `dasgd certs topology.yaml`, and start each device with
# `dasgd node topology.yaml --id north --out runs/first`.
