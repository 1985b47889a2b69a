"""Algorithm 1 and its presets, over flat vectors. Knows neither models nor sockets."""
