# Three peers, each with its own pictures in one subfolder a class.
# Paths start from this file's folder.
peers:
  - {id: north, data: {path: data/north}}
  - {id: south, data: {path: data/south}}
  - {id: east, data: {path: data/east}}

data:
  name: image-folder
  augment: standard           # random crops and flips; or crop, flip, none
  # image_size: 96            # by default the pictures' own, up to 64 for this model
  # test: data/test           # by default each peer holds out some of its own pictures

model: cnn                    # it sizes itself to the data
# For photographs, train only the last layer of a pretrained network:
# model: {name: resnet18, pretrained: true, freeze: backbone}
