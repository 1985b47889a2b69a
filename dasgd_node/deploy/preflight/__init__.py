"""`dasgd check --connect`: whether this device could train, before it has to."""
