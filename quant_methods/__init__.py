"""The engine-independent core of qx. Nothing here is public: programs import `qx`."""

__all__: list[str] = []
