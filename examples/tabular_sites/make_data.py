"""Deal scikit-learn's 178 wines out to three cellars, which keep their records differently."""

import csv
import random
from pathlib import Path

from sklearn.datasets import load_wine

GRAPES = ["Barolo", "Grignolino", "Barbera"]

wine = load_wine()
rows = [
    {"bottle id": f"B{number:03}", **dict(zip(wine.feature_names, values, strict=True))}
    | {"grape": GRAPES[label]}
    for number, (values, label) in enumerate(zip(wine.data.tolist(), wine.target, strict=True))
]
random.Random(0).shuffle(rows)
columns = list(rows[0])
folder = Path(__file__).parent / "data"
folder.mkdir(exist_ok=True)


def write(name, rows, columns, separator=",", decimal="."):
    with (folder / name).open("w", newline="") as file:
        writer = csv.writer(file, delimiter=separator)
        writer.writerow(columns)
        writer.writerows([str(row[c]).replace(".", decimal) for c in columns] for row in rows)


test, train = rows[:40], rows[40:]
coast = [row for row in train[:60] if row["grape"] != "Barbera"]
others = [row for row in train if row not in coast]
write("coast.csv", coast, columns)
write("hills.csv", others[::2], columns[::-1])
write("valley.csv", others[1::2], sorted(columns), separator=";", decimal=",")
write("test.csv", test, columns)
write("new.csv", test[:5], columns[:-1])
