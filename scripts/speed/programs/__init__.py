"""Code that imports torch, kept out of the process that times and weighs the others."""
