"""Adds a small update to weights that lie exactly on their grid, where plain rounding would take it away."""
