peers:
  - {id: a, data: {path: a.csv}}
  - {id: b, data: {path: b.csv}}
graph: ring
model: {name: linear}
data: {name: csv, target: kind}
training: {iterations: 200}
