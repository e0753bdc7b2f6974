"""Settings for Prometheus metrics."""

from urllib.parse import urlsplit

from pydantic import Field, field_validator

from cdnet.config.section import Section


class MonitoringSettings(Section):
    pushgateway: str | None = None
    """The Prometheus Pushgateway to send metrics to, such as http://cdnet-pushgateway:9091."""
    every_hours: float | None = Field(None, gt=0)
    """The longest expected gap between runs, for an alert when they stop. `cdnet schedule` sets it."""

    @field_validator("pushgateway")
    @classmethod
    def _is_an_address(cls, address: str | None) -> str | None:
        if address is None:
            return None
        url = urlsplit(address if "://" in address else f"http://{address}")
        if url.scheme not in ("http", "https") or not url.hostname or url.port == 0:
            raise ValueError("it must be an address such as http://cdnet-pushgateway:9091")
        if url.username is not None:
            raise ValueError("settings are stored with the run, so the address must hold no user or password")
        return url.geturl().rstrip("/").removesuffix("/metrics")
