"""Models, data and gradients."""
