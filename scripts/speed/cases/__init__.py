"""One file a case. Each has `run`, which measures, and `table`, which lays its results out."""
