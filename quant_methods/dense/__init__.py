"""Any checkpoint as the dense tensors that stock transformers reads, with or without an adapter merged in."""
