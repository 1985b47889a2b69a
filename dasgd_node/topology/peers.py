"""The `peers` section: who takes part and where they listen."""

import ipaddress
import re
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import Field, field_validator

from dasgd_node.topology.data import DataOptions
from dasgd_node.topology.fields import AnyCase, Section

RESERVED_IDS = ("ca", "operator")


def split_address(address: str) -> tuple[str, int]:
    """The host and port of `host:port` or `[v6]:port`."""
    try:
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port and re.fullmatch(r"[\w.:%\[\]-]+", address, re.ASCII):
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise ValueError(
        f"'{address}' is not host:port; write it like pi-1.local:50051 or \"[::1]:50051\""
    )


def ip_of(address: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    """The host as an IP address, unless it is a name."""
    try:
        return ipaddress.ip_address(split_address(address)[0])
    except ValueError:
        return None


def is_loopback(address: str) -> bool:
    ip = ip_of(address)
    return ip.is_loopback if ip else split_address(address)[0] == "localhost"


class Peer(Section):
    """One device."""

    id: str = Field(description="Names the peer's folder and certificate.")
    address: str | None = Field(None, description="host:port that neighbours dial.")
    bind: str | None = Field(None, description="host:port to listen on, if not the address.")
    listen: bool = Field(True, description="False for a device that can only dial out.")
    device: Annotated[str, AnyCase] = Field("auto", description="auto, cpu, mps, cuda or cuda:N.")
    data: DataOptions | Literal["none"] | None = Field(
        None, description="Overrides keys of `data` for this peer. `none` makes it a relay."
    )

    @property
    def is_relay(self) -> bool:
        return self.data == "none"

    @classmethod
    def shorthand(cls) -> str:
        return "id"

    @field_validator("id")
    @classmethod
    def _usable_as_a_name(cls, given: str) -> str:
        if not re.fullmatch(r"[A-Za-z0-9_-]{1,40}", given):
            raise ValueError(f"'{given}' must be 1 to 40 of the letters A to Z, digits, '-' or '_'")
        if not given[0].isalnum():
            raise ValueError(f"'{given}' must begin with a letter or a digit")
        if given.lower() in RESERVED_IDS:
            raise ValueError(f"'{given}' names a certificate of its own; choose another id")
        return given

    @field_validator("data", mode="wrap")
    @classmethod
    def _options_or_none(cls, given: Any, check: Any) -> Any:
        """A union's errors would name both forms."""
        if isinstance(given, str) and given.strip().lower() == "none":
            return check("none")
        return DataOptions.model_validate(given)

    @field_validator("address", "bind")
    @classmethod
    def _host_and_port(cls, given: str) -> str:
        split_address(given)
        return given

    @field_validator("address")
    @classmethod
    def _can_be_dialled(cls, given: str) -> str:
        if (ip := ip_of(given)) and ip.is_unspecified:
            raise ValueError(
                f"neighbours cannot dial '{given}'; give this device's name or IP address here. "
                "A node listens on every interface unless `bind` says otherwise"
            )
        return given

    @field_validator("device")
    @classmethod
    def _known_device(cls, given: str) -> str:
        if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", given):
            raise ValueError(f"'{given}' is not auto, cpu, mps, cuda or cuda:N")
        return given
