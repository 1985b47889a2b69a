"""The topology file: peers, graph, weights and settings. Loads without torch or gRPC."""
