"""Decoding on a CPU in one native call a token.

Each decoder layer is recorded on its first single token and checked against what its own code gave. From then on a call
of the layer only queues its recording, and the queue runs when the last layer is called. Embeddings, masks and rotary
tables are still made by the model's own code, so whatever depends on the position stays right.
"""
