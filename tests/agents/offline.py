"""Runs a command in the new network namespace that `unshare --net` has made, with loopback up."""

import fcntl
import os
import socket
import struct
import sys

SET_FLAGS, UP = 0x8914, 1  # These are SIOCSIFFLAGS and IFF_UP.

if __name__ == "__main__":
    with socket.socket() as handle:
        fcntl.ioctl(handle, SET_FLAGS, struct.pack("16sH22x", b"lo", UP))
    os.execve(sys.argv[1], sys.argv[1:], os.environ | {"HF_HUB_OFFLINE": "1"})
