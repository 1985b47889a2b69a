"""The speed benchmark: dasgd beside Flower and NVFlare, on one machine."""
