"""Three shops train one classifier of reviews. Each sells, and so writes about, other things.

Words are hashed, so the shops need no common vocabulary and none is sent.
"""

import random
import zlib

import torch
from torch import nn
from torch.utils.data import DataLoader

import dasgd_node

BUCKETS = 1024
SHOPS = [["kettle", "toaster"], ["novel", "atlas"], ["tent", "rucksack"]]
PRAISE = ["great", "lovely", "sturdy", "excellent", "delightful", "perfect"]
BLAME = ["awful", "flimsy", "useless", "dreadful", "poor", "broken"]
FORMS = ["the {} is {}", "this {} turned out {} in the end", "my new {} looks {} to me"]


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.EmbeddingBag(BUCKETS, 16, padding_idx=0)
        self.head = nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 2))

    def forward(self, tokens):
        return self.head(self.words(tokens))


def reviews(shop, count):
    """Made-up (text, liked) pairs. Each shop's customers use only some of the adjectives."""
    draw = random.Random(shop)
    for _ in range(count):
        liked = draw.randrange(2)
        adjective = draw.choice((PRAISE if liked else BLAME)[2 * shop : 2 * shop + 2])
        yield draw.choice(FORMS).format(draw.choice(SHOPS[shop]), adjective), liked


def tokens_of(texts):
    hashed = [[1 + zlib.crc32(w.encode()) % (BUCKETS - 1) for w in t.split()] for t in texts]
    return nn.utils.rnn.pad_sequence(list(map(torch.tensor, hashed)), batch_first=True)


def collate(pairs):
    texts, liked = zip(*pairs, strict=True)
    return {"tokens": tokens_of(texts), "labels": torch.tensor(liked)}


def confidence(logits, labels):
    return logits.softmax(1).gather(1, labels[:, None]).mean()


def show(summary):
    print(f"accuracy {summary['test_accuracy']:.1%}, confidence {summary['test_metric']:.2f}")


torch.manual_seed(0)
loaders = [DataLoader(list(reviews(shop, 400)), collate_fn=collate) for shop in range(3)]
model = dasgd_node.simulate(Classifier(), loaders, epochs=5, metric=confidence, on_finish=show)

# No shop has seen these words together.
texts = ["the tent is lovely", "the kettle is broken"]
for text, liked in zip(texts, model(tokens_of(texts)).argmax(1), strict=True):
    print(f"{text}: {'liked' if liked else 'disliked'}")
