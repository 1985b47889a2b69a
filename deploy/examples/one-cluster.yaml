# yaml-language-server: $schema=../topology.schema.json
# With no addresses, `dasgd deploy kubernetes` gives each peer a Service in one namespace.
peers: [n0, n1, n2]
graph: ring
model: cnn
data: digits
