# Run `python make_data.py` first. Without a target, the model learns to write such messages.
peers:
  - {id: north, data: {path: data/north.csv}}
  - {id: south, data: {path: data/south.csv}}
  - {id: west, data: {path: data/west.jsonl}}
graph: ring
model: {name: distilbert/distilgpt2, lora: 8}
data: {name: text, text: message}
training: {epochs: 5}
