"""The paper's experiments. `scripts/reproduce` runs them."""
