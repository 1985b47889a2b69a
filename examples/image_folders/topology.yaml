# Run `python make_data.py` first. docs/cameras.md explains this file.
peers:
  - {id: hub, address: "127.0.0.1:50051", data: none}
  - {id: door, listen: false, data: {path: data/door}}
  - {id: gate, listen: false, data: {path: data/gate}}
graph: star
model: cnn
data: {name: image-folder, test: data/test, channels: 1}
training: {epochs: 1000}
network: {traffic: low}
privacy: trusted
