"""A client with Google's protobuf and a plain socket, which can also say what no library would."""

import array
import functools
import socket
import struct
import subprocess
import tempfile

import numpy as np
from google.protobuf import descriptor_pb2, message_factory
from harness import ROOT

HEADER = struct.Struct("<III")
# As in proto/lane.h.
LANE_LAYOUT, LANE_BYTES = 5, 20480
DESCRIPTOR, DOORBELL, FAREWELL = 1, 2, 4
DTYPES = [None, "?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", None, "f4", "f8"]


@functools.cache
def messages():
    with tempfile.NamedTemporaryFile() as compiled:
        command = ["protoc", f"-I{ROOT / 'proto'}", f"-o{compiled.name}", "gpuops.proto"]
        subprocess.run(command, check=True)
        files = descriptor_pb2.FileDescriptorSet.FromString(compiled.read()).file
    return message_factory.GetMessages(files)


def status_name(reply):
    return reply.DESCRIPTOR.fields_by_name["status"].enum_type.values_by_number[reply.status].name


def inline(values, name=""):
    values = np.asarray(values)
    dtype = next(i for i, code in enumerate(DTYPES) if code and np.dtype(code) == values.dtype)
    return {"name": name, "dtype": dtype, "shape": values.shape, "data": values.tobytes()}


def to_numpy(value):
    return np.frombuffer(value.data, DTYPES[value.dtype]).reshape(tuple(value.shape))


class Wire:
    def __init__(self, path, hello=True):
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.connect(path)
        self.socket.settimeout(60)
        self.reader = self.socket.makefile("rb")
        self.last_id = 0
        if hello:
            self.call(hello={"protocol": 1, "label": "wire"})

    def send_bytes(self, message, fd=None):
        self.last_id += 1
        frame = HEADER.pack(len(message), self.last_id, 0 if fd is None else DESCRIPTOR) + message
        if fd is None:
            self.socket.sendall(frame)
        else:
            rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [fd]))
            self.socket.sendmsg([frame], [rights])
        return self.last_id

    def send(self, fd=None, **request):
        return self.send_bytes(messages()["gpuops.Request"](**request).SerializeToString(), fd)

    def receive(self):
        """Gives the next request number and reply, or None once the daemon has hung up."""
        while header := self.reader.read(HEADER.size):
            size, number, flags = HEADER.unpack(header)
            if not flags & DOORBELL:
                return number, messages()["gpuops.Reply"].FromString(self.reader.read(size))
        return None

    def ask(self, **request):
        sent = self.send(**request)
        number, reply = self.receive()
        assert number == sent, reply
        return reply

    def call(self, **request):
        reply = self.ask(**request)
        assert reply.status == 0, reply.message
        return reply

    def eval(self, expression, **arrays):
        args = [inline(values, name) for name, values in arrays.items()]
        values = self.call(run={"expression": expression, "args": args}).values
        results = [to_numpy(value) for value in values]
        return results[0] if len(results) == 1 else results

    def close(self):
        self.reader.close()
        self.socket.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
