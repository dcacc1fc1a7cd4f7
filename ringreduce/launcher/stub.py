"""What mpiexec starts in place of a rank or of ssh. It hands the request to this host's agent.

    stub.py SOCKET               stands for one rank
    stub.py SOCKET HOST WORD...  stands for `ssh HOST WORD...`

It is run by its path, once for every rank, so it imports nothing that takes time.
"""

import _socket
import os
import sys


def main(path: str, words: list[str]) -> int:
    connection = _socket.socket(_socket.AF_UNIX)
    connection.connect(path)
    inherited = [] if words else os.environ.get("PMI_FD", "").split()
    rights = [
        (_socket.SOL_SOCKET, _socket.SCM_RIGHTS, int(fd).to_bytes(4, sys.byteorder)) for fd in inherited
    ]
    connection.sendmsg([b"."], rights)

    # The agent reads our arguments and environment from /proc. It answers with the rank's process id,
    # and adds a newline once the rank is gone.
    answer = b""
    while data := connection.recv(64):
        answer += data
    if answer.endswith(b"\n"):
        return 0
    if answer:
        os.killpg(int(answer), 9)  # The agent was killed, so nobody else will end the rank.
    return 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], sys.argv[2:]))
