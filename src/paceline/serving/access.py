"""Who may reach a server, and how: its socket, its token and TLS."""

import ipaddress
import socket
import ssl
from typing import NamedTuple, NoReturn

from paceline.errors import InputError, describe_os_error

_BACKLOG = 2048


class Access(NamedTuple):
    token: str | None = None
    certificate: str | None = None  # The paths of PEM files. The certificate's may hold the key too.
    key: str | None = None

    def tls(self) -> ssl.SSLContext | None:
        if self.certificate is None:
            if self.key is not None:
                raise InputError("--tls-key needs its certificate. Add --tls-cert.")
            return None
        for flag, path in (("--tls-cert", self.certificate), ("--tls-key", self.key or self.certificate)):
            try:
                open(path, "rb").close()  # The ssl module's error would not say which file it is.
            except OSError as error:
                raise InputError(f"Cannot read {flag} {describe_os_error(error)} Check the path.") from None
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        context.set_alpn_protocols(["http/1.1"])
        try:
            context.load_cert_chain(self.certificate, self.key, self._refuse_password)
        except ssl.SSLError as error:
            reason = error.reason.replace("_", " ").lower() if error.reason else "one is missing or is not PEM"
            raise InputError(
                f"TLS cannot use the certificate in {self.certificate} with the key in {self.key or 'the same file'}: "
                f"{reason}. Give --tls-cert a PEM certificate, and --tls-key its private key."
            ) from None
        return context

    def address(self, listener: socket.socket) -> str:
        host, port = listener.getsockname()[:2]
        return f"http{'s' if self.certificate else ''}://{f'[{host}]' if ':' in host else host}:{port}"

    def _refuse_password(self) -> NoReturn:
        """OpenSSL would ask for it on the terminal."""
        raise InputError(f"The key in {self.key or self.certificate} has a password. Remove it with `openssl pkey`.")


def bound(host: str, port: int, has_token: bool) -> socket.socket:
    try:
        family, kind, protocol, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))  # IPv4 first
    except (OSError, UnicodeError):
        raise InputError(f"--host {host!r} has no address. Check it, or give a number.") from None
    if not has_token and not ipaddress.ip_address(address[0]).is_loopback:
        raise InputError(
            f"--host {host} can be reached from other machines, so it needs a token. Put one in PACELINE_TOKEN, or in "
            "a file that --token-file names. `openssl rand -hex 32` makes one."
        )
    listener = socket.socket(family, kind, protocol)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        listener.listen(_BACKLOG)
    except OSError as error:
        listener.close()
        raise InputError(f"Cannot listen on {host}:{port}: {error.strerror}. Change --host or --port.") from None
    return listener
