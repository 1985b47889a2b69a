"""Fine-tune a pretrained ResNet-18 on one image folder a peer.

The backbone is frozen, so peers train and exchange only the last layer.
"""

import argparse

import dasgd_node

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folders", nargs="+", help="each has one subfolder a class")
parser.add_argument("--weights", help="a ResNet-18 state_dict, in place of torchvision's download")
parser.add_argument("--size", type=int, default=224, help="the side that images are scaled to")
parser.add_argument("--epochs", type=float, default=5)
parser.add_argument("--out", default="runs/first")
arguments = parser.parse_args()

start = {"weights": arguments.weights} if arguments.weights else {"pretrained": True}
images = {"name": "image-folder", "image_size": arguments.size}
dasgd_node.simulate(
    {"name": "resnet18", "freeze": "backbone", **start},
    [{**images, "path": folder} for folder in arguments.folders],
    epochs=arguments.epochs,
    out=arguments.out,
    on_finish=lambda summary: print(f"held-out accuracy {summary['test_accuracy']:.1%}"),
)
print(f"Now try: dasgd predict {arguments.out}/n0 IMAGE")
