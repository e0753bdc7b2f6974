"""The origin of the features that cdnet makes: the encoder's digest, and the size and scale of its patches."""

from cdnet.artifacts import encoders
from cdnet.artifacts.encoders import StoredEncoder
from cdnet.config.layout import tile_spec
from cdnet.config.tiling import TilingSettings
from cdnet.exchange.origin import Origin
from cdnet.geometry import TILE_MPP


def own_origin(encoder: StoredEncoder, tiling: TilingSettings) -> Origin:
    patch_um = tile_spec(encoders.layouts(encoder.uri), tiling).patch_um
    return Origin(maker=encoder.content, patch_um=patch_um, mpp=finest_mpp(encoder))


def finest_mpp(encoder: StoredEncoder) -> float:
    """Returns the finest scale that the encoder sees. For CD-Net, that is the scale of its detail view."""
    networks = encoders.layouts(encoder.uri)
    return min(TILE_MPP if network.kind.startswith("cdnet") else network.mpp for network in networks)
