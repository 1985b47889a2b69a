# Run `python make_data.py` first. docs/offices.md explains this file.
peers:
  - {id: north, data: {path: data/north.csv}}
  - {id: south, data: {path: data/south.csv}}
  - {id: west, data: {path: data/west.jsonl}}
graph: ring
model: {name: sentence-transformers/all-MiniLM-L6-v2, lora: 8}
data: {name: text, text: message, target: team, test: data/test.csv}
training: {epochs: 2}
privacy: trusted
