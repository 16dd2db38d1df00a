"""The code that runs on the GPU. Arguments in capitals are compile-time constants."""
