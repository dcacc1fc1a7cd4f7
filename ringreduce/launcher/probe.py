"""The test traffic with which two agents prove that they reach each other.

Each side sends a fixed-size token that only this job can make, for one address. So a stranger learns nothing
and changes nothing, and another machine that happens to have the address is not taken for the host.
"""

from __future__ import annotations

import asyncio
import contextlib
import hmac
import os

_PADDING = bytes(1 << 15)  # Full-size frames too: with unequal MTUs, only small ones get through.
_PATIENCE = 10.0


def _token(secret: str, role: str, address: str) -> bytes:
    return hmac.digest(secret.encode(), f"{role} {address}".encode(), "sha256")


async def _expect(reader: asyncio.StreamReader, token: bytes) -> None:
    if not hmac.compare_digest(await reader.readexactly(len(token)), token):
        raise EOFError
    await reader.readexactly(len(_PADDING))


async def listen(secret: str) -> asyncio.Server:
    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        address = writer.get_extra_info("sockname")[0]
        with contextlib.closing(writer), contextlib.suppress(OSError, EOFError, asyncio.TimeoutError):
            await asyncio.wait_for(_expect(reader, _token(secret, "ask", address)), _PATIENCE)
            writer.write(_token(secret, "answer", address) + _PADDING)

    return await asyncio.start_server(answer, "0.0.0.0", 0, backlog=1024)


async def attempt(secret: str, source: str, address: str, port: int, timeout: float) -> str | None:
    """None if the agent at `address` answered, otherwise what happened."""
    silence = "no answer"

    async def exchange() -> None:
        nonlocal silence
        reader, writer = await asyncio.open_connection(address, port, local_addr=(source, 0))
        silence = "it connects, but full-size packets are lost (unequal MTUs?)"
        with contextlib.closing(writer):
            writer.write(_token(secret, "ask", address) + _PADDING)
            await _expect(reader, _token(secret, "answer", address))

    try:
        await asyncio.wait_for(exchange(), timeout)
    except asyncio.TimeoutError:
        return silence
    except EOFError:
        return "something else answered"
    except OSError as error:
        return os.strerror(error.errno or 0).lower()
    return None
