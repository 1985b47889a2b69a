"""Programs that run in the environment of requirements.txt."""
