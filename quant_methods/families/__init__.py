"""What differs between model families. Nothing here imports torch."""
