"""The bodies of the cases, other than `body.json` itself."""

import json
import random
import uuid
from pathlib import Path
from xml.etree import ElementTree

PRODUCTS = [
    "Cotton crew T-shirt",
    "Wool hiking socks",
    "Steel water bottle",
    "Canvas tote bag",
    "Rain jacket",
]
COLOURS = ["black", "navy", "olive", "sand", "red", "grey"]


def write_all() -> None:
    payment = as_xml("payment", json.loads(Path("body.json").read_text()))
    Path("body.xml").write_bytes(ElementTree.tostring(payment))
    Path("order.json").write_text(order(20_000))


def as_xml(name: str, value: object) -> ElementTree.Element:
    element = ElementTree.Element(name)
    if isinstance(value, dict):
        element.extend([as_xml(*member) for member in value.items()])
    elif isinstance(value, list):
        element.extend([as_xml("item", item) for item in value])
    elif value is not None:
        element.text = str(value)
    return element


def order(size: int) -> str:
    """An order of at least `size` bytes. Each line has a random UUID, SKU, price and time."""
    dice = random.Random(1)
    lines: list[object] = []
    while len(text := json.dumps({"id": "ord_48213", "lines": lines}, separators=(",", ":"))) < size:
        quantity, price = dice.randint(1, 5), dice.randint(100, 20_000)
        lines.append(
            {
                "id": str(uuid.UUID(int=dice.getrandbits(128), version=4)),
                "sku": f"SKU-{dice.randint(1000, 9999)}",
                "name": f"{dice.choice(PRODUCTS)}, {dice.choice(COLOURS)}",
                "quantity": quantity,
                "unit_amount": price,
                "total": quantity * price,
                "currency": "usd",
                "status": dice.choice(["reserved", "packed", "shipped"]),
                "updated_at": f"2026-12-{dice.randint(1, 28):02}T{dice.randint(0, 23):02}:{dice.randint(0, 59):02}:00Z",
            }
        )
    return text
