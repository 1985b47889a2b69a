# This is topology.yaml with one more camera. docs/cameras.md adds it to a running network.
peers:
  - {id: hub, address: "127.0.0.1:50051", data: none}
  - {id: door, listen: false, data: {path: data/door}}
  - {id: gate, listen: false, data: {path: data/gate}}
  - {id: yard, listen: false, data: {path: data/yard}}
graph: star
model: cnn
data: {name: image-folder, test: data/test, channels: 1}
training: {epochs: 1000}
network: {traffic: low}
privacy: trusted
