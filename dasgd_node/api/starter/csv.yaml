# Three peers, each with its own CSV file. Paths start from this file's folder.
peers:
  - {id: north, data: {path: data/north.csv}}
  - {id: south, data: {path: data/south.csv}}
  - {id: east, data: {path: data/east.csv}}

data:
  name: csv
  target: harvest             # the column to predict; every other column is an input
  classes: [poor, fair, good] # optional; finding them would spend some of the privacy budget
  # group: farm               # the column that names a person, if one can have several rows
  # task: classification      # or regression, without `classes`; by default the values decide
  # ignore: [field_name]      # columns to leave out
  # categorical: [postcode]   # numbers that stand for categories
  # test: data/test.csv       # by default each peer holds out some of its own rows

model: tabular                # or linear, or mlp; all size themselves to the data
