"""Make up three help desks' tickets. The test tickets use phrases that no desk has seen."""

import csv
import json
import random
from pathlib import Path

PROBLEMS = {
    "billing": [
        "I was charged twice",
        "the invoice shows the wrong amount",
        "my refund has not been paid",
        "the price went up without notice",
        "my card payment was declined",
        "there is a fee that I never agreed to",
        "you billed me too much money",
        "the cost on my receipt is too high",
    ],
    "delivery": [
        "my parcel has not arrived",
        "the courier went to the wrong address",
        "the box came crushed",
        "tracking has not moved for a week",
        "shipping is taking far too long",
        "the driver left my order in the rain",
        "the package got lost in the post",
        "my shipment is stuck at the depot",
    ],
    "account": [
        "I forgot my password",
        "I cannot log in",
        "my profile is locked",
        "the verification code does not work",
        "someone changed my username",
        "two-factor sign-in keeps failing",
        "the site rejects my login details",
        "I need to reset my credentials",
    ],
}
OPENINGS = ["Hello,", "Hi there,", "Good morning,", "Dear team,", "Sorry to bother you, but"]
CLOSINGS = ["Please help.", "Thanks.", "Can you look into it?", "This is urgent.", "Any news?"]
SEEN = 6

draw = random.Random(0)


def tickets(count: int, phrases: slice) -> list[dict[str, str]]:
    rows = []
    for team in draw.choices(list(PROBLEMS), k=count):
        problem = draw.choice(PROBLEMS[team][phrases])
        message = f"{draw.choice(OPENINGS)} {problem}. {draw.choice(CLOSINGS)}"
        rows.append({"message": message, "team": team})
    return rows


def save(name: str, rows: list[dict[str, str]]) -> None:
    with Path("data", name).open("w", encoding="utf-8", newline="") as file:
        if name.endswith(".jsonl"):
            file.writelines(json.dumps(row) + "\n" for row in rows)
        else:
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            writer.writerows(rows)


Path("data").mkdir(exist_ok=True)
for name in ("north.csv", "south.csv", "west.jsonl"):
    save(name, tickets(80, slice(SEEN)))
save("test.csv", tickets(60, slice(SEEN, None)))
save("new.csv", [{"message": "Why did you take 40 euros?"}, {"message": "Where is my order?"}])
save("prompts.csv", [{"message": "Dear team, my parcel"}, {"message": "Hello, the invoice"}])
