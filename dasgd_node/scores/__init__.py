r"""Counts that add up over sites, and the scores that follow from them. It needs no torch.

counts = ClassCounts.of(labels, probabilities)      # at each site, or for each chunk
card = counts.merged(others).scorecard(["benign", "malignant"])
print("\n".join(wording.lines(card)), card.as_json())
"""
