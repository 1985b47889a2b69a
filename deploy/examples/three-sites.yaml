# yaml-language-server: $schema=../topology.schema.json
# Three servers at three sites, each with its own table.
peers:
  # Its router forwards port 443 to port 50051 of the server.
  - {id: north, address: "north.example.org:443", bind: "0.0.0.0:50051", data: {path: /data/north.csv}}
  - {id: south, address: "[2001:db8::2]:50051", device: cuda, data: {path: /data/south.csv}}
  # Behind NAT with no open port: it dials the other two.
  - {id: clinic, listen: false, data: {path: /data/clinic.csv}}
graph: complete
privacy: {epsilon: 3}    # no site can read another's rows
model: mlp
data: {name: csv, target: outcome}
