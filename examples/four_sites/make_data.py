"""Make up the patients of five hospitals, which differ in size, in age and in baseline risk."""

import csv
from pathlib import Path

import numpy as np

# Each site's patients, their mean age, and what the site itself adds to the log of the risk.
SITES = {
    "north": (1500, 62, 0.0),
    "east": (900, 70, 0.4),
    "south": (500, 58, -0.3),
    "west": (150, 66, 0.2),
    "outside": (600, 64, 0.1),
}

random = np.random.default_rng(1)
folder = Path(__file__).parent / "data"
folder.mkdir(exist_ok=True)


def patients(site, count, mean_age, baseline):
    age = random.normal(mean_age, 10, count).round()
    creatinine = random.lognormal(0, 0.3, count).round(2)
    smoker, stage = random.random(count) < 0.3, random.choice(3, count, p=[0.5, 0.3, 0.2])
    risk = 0.04 * (age - 65) + 0.8 * (creatinine - 1) + 0.5 * smoker + 0.6 * stage
    death, followed = (
        random.exponential(2500 / np.exp(risk + baseline)),
        365 + 1000 * random.random(count),
    )
    readmitted = random.random(count) < 1 / (1 + np.exp(3.2 - 1.5 * risk))
    return {
        "patient_id": [f"{site[0].upper()}{number:05}" for number in range(count)],
        "admitted": np.datetime64("2020-01-01") + random.integers(0, 1000, count),
        "age": age.astype(int),
        "creatinine": creatinine,
        "smoker": np.where(smoker, "yes", "no"),
        "stage": np.array(["I", "II", "III"])[stage],
        "readmitted": np.where(readmitted, "yes", "no"),
        "days": np.ceil(np.minimum(death, followed)).astype(int),
        "died": (death < followed).astype(int),
        "stay": (7 + 2 * risk + random.normal(0, 1.2, count)).clip(1).round(1),
        "cost": (9000 + 4000 * stage + 60 * age + random.normal(0, 1500, count)).astype(int),
    }


def write(name, columns, rows):
    with (folder / f"{name}.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(columns)
        writer.writerows(list(zip(*columns.values(), strict=True))[rows])


for site, (count, *rest) in SITES.items():
    columns = patients(site, count, *rest)
    if site == "outside":
        write(site, columns, slice(None))
    else:
        write(site, columns, slice(count // 4, None))
        write(f"{site}_test", columns, slice(count // 4))
