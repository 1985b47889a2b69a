"""Where samples come from, and how peers agree on what they mean."""
