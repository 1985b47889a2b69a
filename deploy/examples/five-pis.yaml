# yaml-language-server: $schema=../topology.schema.json
# Five Raspberry Pis on one network. Change the host names, then follow docs/deploy.md.
peers:
  - {id: pi1, address: "pi-1.local:50051"}
  - {id: pi2, address: "pi-2.local:50051"}
  - {id: pi3, address: "pi-3.local:50051"}
  - {id: pi4, address: "pi-4.local:50051"}
  - {id: pi5, address: "pi-5.local:50051"}
graph: ring
model: cnn
data: digits
