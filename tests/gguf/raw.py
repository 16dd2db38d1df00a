"""GGUF containers byte by byte, for what no writer would write."""

import struct


def string(text):
    return struct.pack("<Q", len(text)) + text


def key(name, kind, value):
    return string(name) + struct.pack("<I", kind) + value


def array_key(kind, count, items=b""):
    return key(b"list", 9, struct.pack("<IQ", kind, count) + items)


def tensor(name=b"a", sizes=(32,), kind=0, offset=0):
    return string(name) + struct.pack(f"<I{len(sizes)}QIQ", len(sizes), *sizes, kind, offset)


def container(keys=(), tensors=(), version=3, counts=None):
    start = b"GGUF" + struct.pack("<IQQ", version, *(counts or (len(tensors), len(keys))))
    return b"".join([start, *keys, *tensors, bytes(1024)])
