"""`dasgd deploy`: one folder a device, with only what that device may hold."""
