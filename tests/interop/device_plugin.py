"""A Kubernetes device plugin that offers rxe0, to any number of pods, as rdma/hca."""

import threading
from concurrent.futures import ThreadPoolExecutor

import grpc

FOLDER = "unix:///var/lib/kubelet/device-plugins"
NODES = ("/dev/infiniband/uverbs0", "/dev/infiniband/rdma_cm")


def field(number, value):
    """A protobuf string or message of fewer than 128 bytes."""
    data = value.encode() if isinstance(value, str) else value
    return bytes([number << 3 | 2, len(data)]) + data


def list_and_watch(request, context):
    yield b"".join(field(1, field(1, f"share{n}") + field(2, "Healthy")) for n in range(20))
    threading.Event().wait()


def allocate(request, context):
    return field(1, b"".join(field(3, field(1, node) + field(2, node) + field(3, "rw"))
                             for node in NODES))


server = grpc.server(ThreadPoolExecutor(4), handlers=[
    grpc.method_handlers_generic_handler("v1beta1.DevicePlugin", {
        "GetDevicePluginOptions": grpc.unary_unary_rpc_method_handler(lambda *_: b""),
        "ListAndWatch": grpc.unary_stream_rpc_method_handler(list_and_watch),
        "Allocate": grpc.unary_unary_rpc_method_handler(allocate)})])
server.add_insecure_port(f"{FOLDER}/rdma.sock")
server.start()
grpc.insecure_channel(f"{FOLDER}/kubelet.sock").unary_unary("/v1beta1.Registration/Register")(
    field(1, "v1beta1") + field(2, "rdma.sock") + field(3, "rdma/hca"), wait_for_ready=True)
server.wait_for_termination()
