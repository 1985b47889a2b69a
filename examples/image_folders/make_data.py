"""Save scikit-learn's handwritten digits as PNG files for three cameras. None sees every digit."""

from pathlib import Path

from PIL import Image
from sklearn.datasets import load_digits

SEES = {"door": range(0, 7), "gate": range(3, 10), "yard": (0, 1, 2, 7, 8, 9)}

digits = load_digits()
for number, (pixels, label) in enumerate(zip(digits.images, digits.target, strict=True)):
    cameras = [camera for camera, seen in SEES.items() if label in seen]
    owner = "test" if number % 5 == 0 else cameras[number % len(cameras)]
    path = Path(__file__).parent / "data" / owner / str(label) / f"{number}.png"
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray((pixels * 255 / 16).round().astype("uint8")).save(path)
