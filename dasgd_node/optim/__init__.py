"""Update rules on flat vectors, and when they stop. No models and no sockets."""
