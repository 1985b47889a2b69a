# Three peers, each with its own pictures in one subfolder a class.
# Paths start from this file's folder.
peers:
  - {id: north, data: {path: data/north}}
  - {id: south, data: {path: data/south}}
  - {id: east, data: {path: data/east}}

data:
  name: image-folder
  classes: [circle, square, triangle]   # under privacy, rare names are not found unless listed
  # augment: standard         # random crops and flips; or crop, flip
  # image_size: 96            # by default the pictures' own, up to 64 for this model
  # test: data/test           # by default each peer holds out some of its own pictures

model: small-cnn              # it sizes itself to the data, and suits private training
# For photographs, train only the last layer of a pretrained network:
# model: {name: resnet18, pretrained: true, freeze: backbone}
