"""Captures the RoCE v2 packets that cross the guests' cable."""

import base64
import collections
import contextlib
import gzip
import ipaddress
import struct
from typing import NamedTuple

ACKNOWLEDGE = 0x11  # an opcode of the base transport header
CM_REJ = b"\x00\x12"


class Packet(NamedTuple):
    source: str
    traffic_class: int
    is_acknowledgement: bool
    is_rejection: bool


def parse(frame):
    ip = frame[14:]
    if ip[0] >> 4 == 4:
        source, traffic_class, transport = ip[12:16], ip[1], ip[28:]
    else:
        source, traffic_class, transport = ip[8:24], int.from_bytes(ip[:2]) >> 4 & 0xff, ip[48:]
    # A management datagram goes to QP 1, and has its attribute's id here.
    is_rejection = int.from_bytes(transport[5:8]) == 1 and transport[36:38] == CM_REJ
    return Packet(str(ipaddress.ip_address(source)), traffic_class, transport[0] == ACKNOWLEDGE,
                  is_rejection)


@contextlib.contextmanager
def capture(node):
    """Gives a Counter, which has each Packet once the block has ended. None may be dropped."""
    node.run(": >/run/log/tcpdump; daemon tcpdump tcpdump -i rd0 -Z root -s 96 -B 32768 "
             "--immediate-mode -w /run/capture udp dst port 4791")
    node.wait_for("grep listening /run/log/tcpdump")
    packets = collections.Counter()
    try:
        yield packets
    finally:
        node.run("sleep 1; pkill -INT -x tcpdump")
        ending = node.wait_for("grep 'dropped by kernel' /run/log/tcpdump")
    assert ending.startswith("0 "), ending
    data = gzip.decompress(base64.b64decode(node.run("gzip -1 </run/capture | base64 -w0")))
    at = 24
    while at < len(data):
        size, = struct.unpack_from("<I", data, at + 8)
        packets[parse(data[at + 16:at + 16 + size])] += 1
        at += 16 + size
