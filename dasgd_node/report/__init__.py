"""What happened in a run or a comparison, in words and pictures. Nothing here imports torch."""
