
graph: ring                   # who talks to whom; or list `edges`

# With no budget, a run goes on until it converges. There is no learning rate to set.
# training:
#   epochs: 20
#   batch_size: 32

# To run on real devices, give each peer an address, as in {id: north, address: "pi-1.local:50051"},
# add `privacy: trusted` if the peers may read one another's data,
# make keys with `dasgd certs topology.yaml`, and start each device with
# `dasgd node topology.yaml --id north --out runs/first`.
