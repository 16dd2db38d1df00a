"""Making ggml's block types, and choosing among them."""
