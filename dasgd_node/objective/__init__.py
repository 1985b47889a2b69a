"""A model and one peer's data, as a function from a flat vector to a gradient."""
