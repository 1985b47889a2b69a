"""What our own training shows about made-up rows. `python -m scripts.privacy_audit` runs it."""
