"""The Python interface. Import its functions from `dasgd_node`."""
