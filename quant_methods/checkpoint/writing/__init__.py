"""Writes a safetensors checkpoint and the files beside it. Unlike the opening of one, this needs torch."""
