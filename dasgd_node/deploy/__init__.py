"""What a network needs on real devices."""
