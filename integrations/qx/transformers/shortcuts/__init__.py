"""qx's CPU kernels in place of parts of a model that qx loaded.

A module qualifies by what it computes on random input, whatever its architecture. Each shortcut serves only 16-bit
inference on a CPU. Otherwise it calls the module's own code, as it does when an adapter or a patch is in the way.
"""
