"""One file for each maker of models. Every `Family` that a file here defines is in the table."""
