"""GGUF bytes written by hand, for files that no honest writer would make."""

import struct


def text(value):
    data = value if isinstance(value, bytes) else value.encode()
    return struct.pack("<Q", len(data)) + data


def key(name, kind, data):
    return text(name) + struct.pack("<I", kind) + data


def array(kind, count, data=b""):
    return struct.pack("<IQ", kind, count) + data


def tensor(name, extents, kind=0, offset=0):
    return text(name) + struct.pack(f"<I{len(extents)}QIQ", len(extents), *extents, kind, offset)


def file(keys=(), tensors=(), data=0, version=3, counts=None):
    header = b"GGUF" + struct.pack("<IQQ", version, *(counts or (len(tensors), len(keys))))
    header += b"".join((*keys, *tensors))
    return header + bytes(-len(header) % 32 + data)
