"""`dasgd check --connect`: whether this device could train, before it has to."""

from dataclasses import dataclass

from dasgd_node.errors import DasgdError


@dataclass(frozen=True)
class Finding:
    """With a `failure`, the error that a node would meet. With a `mend` alone, a warning."""

    subject: str
    text: str
    mend: str = ""
    failure: type[DasgdError] | None = None

    @property
    def verdict(self) -> str:
        return "FAIL" if self.failure else "warn" if self.mend else "ok"

    @classmethod
    def of(cls, subject: str, error: DasgdError) -> "Finding":
        """An error's text includes its mend."""
        return cls(subject, str(error), failure=type(error))
