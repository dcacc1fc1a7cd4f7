"""A cable with a delay, for kernels without netem: `delay_line.py NEAR FAR MILLISECONDS`.

Makes two tap devices. Frames sent into NEAR come out of FAR after the delay; the way back is immediate.
The taps accept unsegmented 64 KiB frames, as a network card would, which is what lets Python carry 1 Gbit/s.
"""

from __future__ import annotations

import collections
import contextlib
import fcntl
import os
import select
import struct
import sys
import time

# From linux/if_tun.h.
TUNSETIFF, TUNSETOFFLOAD = 0x400454CA, 0x400454D0
IFF_TAP, IFF_NO_PI, IFF_VNET_HDR = 0x2, 0x1000, 0x4000
TUN_F_CSUM, TUN_F_TSO4 = 0x1, 0x2

LARGEST_FRAME = 1 << 17


def open_tap(name: str) -> int:
    tap = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(tap, TUNSETIFF, struct.pack("16sH22x", name.encode(), IFF_TAP | IFF_NO_PI | IFF_VNET_HDR))
    fcntl.ioctl(tap, TUNSETOFFLOAD, TUN_F_CSUM | TUN_F_TSO4)
    return tap


def deliver(tap: int, frame: bytes) -> None:
    with contextlib.suppress(OSError):  # An interface that is down loses the frame.
        os.write(tap, frame)


def carry(near: int, far: int, delay: float) -> None:
    in_flight: collections.deque[tuple[float, bytes]] = collections.deque()
    while True:
        timeout = max(0, in_flight[0][0] - time.monotonic()) if in_flight else None
        ready, _, _ = select.select([near, far], [], [], timeout)
        if near in ready:
            in_flight.append((time.monotonic() + delay, os.read(near, LARGEST_FRAME)))
        if far in ready:
            deliver(near, os.read(far, LARGEST_FRAME))
        while in_flight and in_flight[0][0] <= time.monotonic():
            deliver(far, in_flight.popleft()[1])


if __name__ == "__main__":
    taps = open_tap(sys.argv[1]), open_tap(sys.argv[2])
    with contextlib.suppress(PermissionError):  # A cable does not wait for a core that ranks spin on.
        os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
    print("ready", flush=True)
    carry(*taps, delay=float(sys.argv[3]) / 1000)
