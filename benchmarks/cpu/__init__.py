"""CPU speed beside each format's home runtime: `make bench`. docs/performance.md has the method."""
