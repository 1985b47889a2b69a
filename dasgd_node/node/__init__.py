"""One device's life: meet, train, checkpoint, recover, finish."""
