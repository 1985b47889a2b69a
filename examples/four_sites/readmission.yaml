# Run `python make_data.py` first. docs/four-sites.md explains this file.
peers:
  - {id: north, data: {path: data/north.csv, test: data/north_test.csv}}
  - {id: east, data: {path: data/east.csv, test: data/east_test.csv}}
  - {id: south, data: {path: data/south.csv, test: data/south_test.csv}}
  - {id: west, data: {path: data/west.csv, test: data/west_test.csv}}
graph: ring
model: linear
data:
  name: csv
  target: readmitted
  columns: [age, creatinine, smoker, stage]
training: {batch_size: full, train_alone: true}
privacy: trusted
