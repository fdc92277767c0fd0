"""Where the server listens, and whose requests it takes."""

import errno
import hmac
import ipaddress
import re
import socket
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.types import Scope

from ft_recipes.errors import InputError
from ft_recipes.serving.errors import ApiError

_HOST_HEADER = re.compile(r"(?:\[(?P<ipv6>[\da-f:.]+)\]|(?P<name>[\w.-]+))(?::\d+)?")


class Listener:
    """A socket that is bound at once, and closed by `with`. Port 0 takes a free one. Raises InputError.

    `names` are further names by which clients may reach it.
    """

    def __init__(self, host: str, port: int, key: str | None = None, names: Collection[str] = ()) -> None:
        if key is not None and not re.fullmatch("[!-~]+", key):
            raise InputError(
                "The API key is empty, or has a space or a character outside ASCII. Choose another."
            )
        self._key, self._names = key, {"localhost", host.lower()}
        for name in names:
            if (bare := _name_in(name)) is None:
                raise InputError(
                    f"--allow-host {name} is not a host's name. Write it without http:// or a path."
                )
            self._names.add(bare)
        try:
            found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError):
            raise InputError(f"--host {host} is no known address. Give one of this machine's.") from None
        family, *_, address = min(found, key=lambda each: each[0] != socket.AF_INET)
        if key is None and not _is_loopback(str(address[0])):
            raise InputError(
                f"--host {host} lets other machines in, so it needs a key. Set FT_API_KEY, or give --api-key."
            )
        try:
            self.socket = socket.create_server(address, family=family)
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                raise InputError(f"Port {port} is in use on {host}. Choose another with --port.") from None
            raise InputError(
                f"ft cannot listen on {host}, port {port}: {error.strerror}. Change --host or --port."
            ) from None
        # Connections inherit this. Without it, a streamed token may wait 40 ms for the next.
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self.socket.getsockname()[1]}/v1"

    def __enter__(self) -> "Listener":
        return self

    def __exit__(self, *_: object) -> None:
        self.socket.close()

    def check(self, scope: Scope) -> None:
        """Raises ApiError. Any web page can have a browser call loopback, also under the page's own name."""
        headers = Headers(scope=scope)
        host, (own_address, _) = headers.get("host", "").lower(), scope["server"]
        name = _name_in(host)
        if name is None or not (name in self._names or name == own_address or _is_loopback(name)):
            raise ApiError(
                "The Host header names another server. If that name is this one's, start it with --allow-host.",
                status=403,
            )
        if any(
            each.lower() not in (f"http://{host}", f"https://{host}") for each in headers.getlist("origin")
        ):
            raise ApiError("The Origin header names another site, and web pages may not call.", status=403)
        scheme, _, given = headers.get("authorization", "").partition(" ")
        if self._key and not (
            scheme.lower() == "bearer" and hmac.compare_digest(given.strip().encode(), self._key.encode())
        ):
            raise ApiError(
                "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`.",
                status=401,
                code="invalid_api_key",
            )


def _name_in(host: str) -> str | None:
    found = _HOST_HEADER.fullmatch(host.lower())
    return (found["ipv6"] or found["name"]) if found else None


def _is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return False
