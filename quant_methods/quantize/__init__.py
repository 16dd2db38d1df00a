"""Quantizes one matrix, merges an update into one, and repacks checkpoints. Nothing here runs a model."""
