"""Run a script in coseg.runner.forkserver, and exit with its status.

Usage: forked.py ADDRESS SCRIPT LOG ARGUMENT...
Every job starts this, and `socket` or `pathlib` would take longer to import than Python takes to start.
"""

import _socket
import os
import sys

server = _socket.socket(_socket.AF_UNIX)
server.connect(f"\0{sys.argv[1]}")
server.sendall(os.fsencode("\0".join([os.getcwd(), *sys.argv[2:]])))  # noqa: PTH109
server.shutdown(_socket.SHUT_WR)
sys.exit(server.recv(1) != b"\0")  # a killed job sends no status
