# Run `python make_data.py` first.
peers:
  - {id: door, data: {path: data/door}}   # digits 0 to 6
  - {id: gate, data: {path: data/gate}}   # 3 to 9
  - {id: yard, data: {path: data/yard}}   # 0 to 2 and 7 to 9
graph: ring
model: cnn
data: {name: image-folder, test: data/test, channels: 1}
training: {epochs: 8, batch_size: 16}
