"""Benchmarks of training under differential privacy."""
