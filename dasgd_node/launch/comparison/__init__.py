"""Several cases of one topology, times seeds. Only a simulated run imports torch."""
