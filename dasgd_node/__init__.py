"""Train one PyTorch model across devices that keep their own data, with no server."""
