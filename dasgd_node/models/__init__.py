"""Building a model, loading weights into it, and predicting with a finished one."""
