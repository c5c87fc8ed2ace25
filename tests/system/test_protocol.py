"""A client that follows docs/protocol.md, with Google's protobuf and a plain socket."""

import fcntl
import mmap
import os
from pathlib import Path

import numpy as np
import pytest
from google.protobuf.descriptor_pb2 import DescriptorProto
from wire import Wire, messages

I32, LENGTH, PIECE = 4, 25_000_000, 4 << 20
SIZE = 4 * LENGTH


@pytest.fixture
def wire(start_daemon):
    with Wire(start_daemon().socket) as connected:
        yield connected


def test_100_mb_by_the_socket_alone(wire):
    x = np.arange(LENGTH, dtype=np.int32)
    pieces = [(offset, min(PIECE, SIZE - offset)) for offset in range(0, SIZE, PIECE)]
    source = wire.call(new_array={"dtype": I32, "shape": [LENGTH]}).handle
    for offset, size in pieces:
        data = {"data": x.view(np.uint8)[offset : offset + size].tobytes()}
        wire.call(
            copy={"source": data, "target": {"array": source, "offset": offset}, "size": size}
        )

    run = {"expression": "x * 2 + 1", "args": [{"name": "x", "array": source}]}
    (result,) = wire.call(run={**run, "results": [{"new_array": True}]}).values
    assert (result.dtype, list(result.shape)) == (I32, [LENGTH])

    downloaded = b"".join(
        wire.call(copy={"source": {"array": result.array, "offset": offset}, "size": size})
        .values[0]
        .data
        for offset, size in pieces
    )
    wire.call(release={"handles": [source, result.array]})
    assert np.array_equal(np.frombuffer(downloaded, np.int32), x * 2 + 1)


def test_100_mb_in_a_region(wire):
    with open(os.memfd_create("region", os.MFD_ALLOW_SEALING), "r+b") as memfd:
        memfd.truncate(-(-SIZE // 4096) * 4096)
        fcntl.fcntl(memfd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)
        x = np.frombuffer(mmap.mmap(memfd.fileno(), 0), np.int32, LENGTH)
        x[:] = np.arange(LENGTH, dtype=np.int32)
        region = wire.call(add_region={}, fd=memfd.fileno()).handle
    value = {"region": region, "dtype": I32, "shape": [LENGTH]}
    wire.call(run={"expression": "x + 1", "args": [{"name": "x", **value}], "results": [value]})
    assert np.array_equal(x, np.arange(1, LENGTH + 1, dtype=np.int32))


def test_fields_and_enums_are_pinned():
    """A release may add lines to protocol.pins, but never change or remove one."""

    def describe_enums(owner):
        for enum in owner.enum_types_by_name.values():
            yield from (f"{enum.full_name}.{value.name} = {value.number}" for value in enum.values)

    file = messages()["gpuops.Request"].DESCRIPTOR.file
    lines = list(describe_enums(file))
    for message in file.message_types_by_name.values():
        lines += describe_enums(message)
        described = DescriptorProto()
        message.CopyToProto(described)
        for field in described.field:
            kind = field.type_name[1:] or field.Type.Name(field.type)[5:].lower()
            kind += "[]" if field.label == field.LABEL_REPEATED else ""
            lines.append(f"{message.full_name}.{field.name} = {field.number} {kind}")
    pinned = Path(__file__).with_name("protocol.pins").read_text().splitlines()
    assert sorted(line.replace("gpuops.", "") for line in lines) == sorted(pinned)
