peers:
  - {id: a, data: {path: a.csv}}
  - {id: b, data: {path: b.csv}}
graph: ring
model: linear
data: {name: csv, target: kind}
training: {iterations: 200}
