# Run `python make_data.py` first.
peers:
  - {id: coast, data: {path: data/coast.csv}}     # has no Barbera
  - {id: hills, data: {path: data/hills.csv}}     # columns in reverse order
  - {id: valley, data: {path: data/valley.csv}}   # semicolons and decimal commas
graph: ring
model: linear
data: {name: csv, target: grape, test: data/test.csv}
training: {epochs: 40}
