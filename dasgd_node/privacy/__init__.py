"""What may leave a device about its data, and in what form."""
