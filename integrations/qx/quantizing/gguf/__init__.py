"""Making a GGUF file of any checkpoint."""
