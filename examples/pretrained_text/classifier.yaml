# Run `python make_data.py` first.
peers:
  - {id: north, data: {path: data/north.csv}}
  - {id: south, data: {path: data/south.csv}}
  - {id: west, data: {path: data/west.jsonl}}
graph: ring
model: sentence-transformers/all-MiniLM-L6-v2
data: {name: text, text: message, target: team, test: data/test.csv}
training: {epochs: 3}
