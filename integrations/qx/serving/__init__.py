"""What the vLLM and SGLang plugins share. Nothing here imports an engine.

An engine is shown a dense model (staging.py, dense_view.py) and loads it with its own code, while qx watches which
part of which weight goes where (tracing.py) and then builds each layer from the packed weights, cut the same way
(layers.py).
"""
