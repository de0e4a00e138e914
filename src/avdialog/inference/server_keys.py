"""Which key a server is sent. What the environment holds for OpenAI goes to no other."""

import ipaddress
import os
from urllib.parse import urlsplit

from avdialog.errors import UserError

OPENAI_KEY = "OPENAI_API_KEY"


def key_for(url: str, variable: str | None) -> tuple[str, str]:
    """The environment variable that holds the server's key, and that key, which may be empty."""
    if variable:
        if not os.environ.get(variable, "").strip():  # the name is not quoted, as a user may have put the key there
            raise UserError("pretrained.key_variable must name an environment variable that is set.")
        return variable, os.environ[variable].strip()
    return OPENAI_KEY, os.environ.get(OPENAI_KEY, "").strip() if may_get_openai_key(url) else ""


def may_get_openai_key(url: str) -> bool:
    """Whether the server is OpenAI's, the one that `OPENAI_BASE_URL` names, or on this machine."""
    scheme, host, port = _server(url)
    is_openai = scheme == "https" and (host == "api.openai.com" or host.endswith(".api.openai.com"))
    is_named = (scheme, host, port) == _server(os.environ.get("OPENAI_BASE_URL", ""))
    return is_openai or is_named or _is_this_machine(host)


def openai_headers() -> list[str]:
    """The headers that OpenAI's library fills from the environment."""
    custom = [line.partition(":")[0].strip() for line in os.environ.get("OPENAI_CUSTOM_HEADERS", "").splitlines()]
    return ["OpenAI-Organization", "OpenAI-Project", *(name for name in custom if name.lower() != "authorization")]


def _server(url: str) -> tuple[str, str, int]:
    try:
        parts = urlsplit(url.strip())
        return parts.scheme, parts.hostname or "", parts.port or (443 if parts.scheme == "https" else 80)
    except ValueError as error:
        raise UserError(f"A server's URL cannot be read: {error}.") from error


def _is_this_machine(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return address.is_loopback or address.is_unspecified  # servers print 0.0.0.0 as their address
