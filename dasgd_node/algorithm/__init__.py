"""Algorithm 1 and the other methods, over flat vectors. Knows neither models nor sockets."""
