"""What the OME-XML of an OME-TIFF says about one of its images."""

import math
from dataclasses import dataclass
from xml.etree import ElementTree

_UNITS = {"pm": 1e-6, "Å": 1e-4, "nm": 1e-3, "µm": 1, "μm": 1, "um": 1, "mm": 1e3, "cm": 1e4, "m": 1e6, "in": 25_400}
"""The µm in each unit of length. Others, such as `pixel`, give no scale."""
_COLOUR_NAMES = {"r": 0, "red": 0, "g": 1, "green": 1, "b": 2, "blue": 2}
_COLOUR_VALUES = {0xFF0000: 0, 0x00FF00: 1, 0x0000FF: 2}


@dataclass(frozen=True)
class OmeImage:
    across: float | None
    down: float | None
    """The size of a pixel, in µm."""
    objective_power: float | None
    significant_bits: int | None
    n_planes: int
    is_fluorescence: bool
    rgb_order: list[int]
    """If the image has three channels, which of them are red, green and blue."""


def ome_image(xml: str, width: int, height: int) -> OmeImage | None:
    """Describes the first image of this size. Returns None if the XML has none, as when it lies in another file."""
    try:
        root = ElementTree.fromstring(xml)
    except ElementTree.ParseError:
        return None
    for pixels in root.iterfind("{*}Image/{*}Pixels"):
        if (pixels.get("SizeX"), pixels.get("SizeY")) != (str(width), str(height)):
            continue
        channels = pixels.findall("{*}Channel")
        powers = {one.get("NominalMagnification") for one in root.iterfind("{*}Instrument/{*}Objective")}
        power = powers.pop() if len(powers) == 1 else None
        return OmeImage(
            across=_micrometres(pixels, "PhysicalSizeX"),
            down=_micrometres(pixels, "PhysicalSizeY"),
            objective_power=float(power) if power else None,
            significant_bits=int(pixels.get("SignificantBits", 0)) or None,
            n_planes=math.prod(int(pixels.get(f"Size{axis}", 1)) for axis in "ZCT"),
            is_fluorescence=any(map(_is_fluorescence, channels)),
            rgb_order=_rgb_order(channels),
        )
    return None


def _micrometres(pixels: ElementTree.Element, name: str) -> float | None:
    size = pixels.get(name)
    unit = _UNITS.get(pixels.get(f"{name}Unit", "µm"))
    return float(size) * unit if size and unit else None


def _is_fluorescence(channel: ElementTree.Element) -> bool:
    method = channel.get("ContrastMethod", "") + channel.get("IlluminationType", "")
    # Converters also fill in a dye and wavelengths for the colours of a bright-field camera.
    is_colour = int(channel.get("SamplesPerPixel", 1)) > 1 or "Brightfield" in method or "Transmitted" in method
    return not is_colour and ("fluorescence" in method.lower() or "ExcitationWavelength" in channel.attrib)


def _rgb_order(channels: list[ElementTree.Element]) -> list[int]:
    """Goes by the channels' names, or else by their colours. Without either, the order is red, green, blue."""
    by_name = [_COLOUR_NAMES.get(channel.get("Name", "").lower()) for channel in channels]
    by_value = [_COLOUR_VALUES.get(int(channel.get("Color", 0)) >> 8 & 0xFFFFFF) for channel in channels]
    for colours in (by_name, by_value):
        if len(colours) == 3 and set(colours) == {0, 1, 2}:
            return [colours.index(colour) for colour in range(3)]
    return [0, 1, 2]
