"""Moves bytes between neighbours, over gRPC or in memory, and knows who can be reached."""
