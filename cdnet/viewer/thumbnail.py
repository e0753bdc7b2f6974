"""The small picture of a slide and its mask on the cohort page."""

import cv2
import numpy as np
import simplejpeg

from cdnet.artifacts.tile_index import PREVIEW
from cdnet.graph.tiled_slide import MASK
from cdnet.slides.mask import SlideMask
from cdnet.store.outputs import Output
from cdnet.viewer.layers import INK, TISSUE, outlined

_LONGEST_PX = 400


def thumbnail(index: Output) -> bytes:
    """Returns a JPEG. It is made from the tile index alone, so no slide is opened."""
    jpeg = index.path(PREVIEW).read_bytes()
    pixels = simplejpeg.decode_jpeg(jpeg)
    zoom = _LONGEST_PX / max(pixels.shape)
    size = [max(1, round(side * zoom)) for side in pixels.shape[1::-1]]
    pixels = cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)
    if MASK in index.manifest.sizes:
        mask = SlideMask.load(index.path(MASK))
        for area, colour in ((mask.tissue, TISSUE), (mask.ink, INK)):
            shrunk = cv2.resize(area * np.uint8(255), size, interpolation=cv2.INTER_AREA) > 127
            pixels[outlined(shrunk, colour)[..., 3] == 255] = colour
    return simplejpeg.encode_jpeg(pixels, quality=80)
