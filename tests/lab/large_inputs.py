"""Builders of inputs with a given size, for the tests of the provider's limits."""

from .stack import Json


def build_metadata_inputs(content: str) -> Json:
    extra_xml = f"<domain><metadata><m:a xmlns:m='urn:m'>{content}</m:a></metadata></domain>"
    return {"running": False, "extraXml": extra_xml}


def build_nested_xml(depth: int) -> str:
    return "<b>" * depth + "</b>" * depth


def build_reservation_inputs(count: int, first_index: int = 0) -> Json:
    hosts = [
        {"mac": f"52:54:00:00:{n >> 8:02x}:{n & 255:02x}", "ip": f"10.17.{1 + (n >> 8)}.{n & 255}"}
        for n in range(first_index, first_index + count)
    ]
    return {"addresses": ["10.17.0.0/16"], "dhcp": {"hosts": hosts}, "running": False}
