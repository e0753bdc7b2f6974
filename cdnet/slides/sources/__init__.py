"""The slide formats. Each is a module here, with a subclass of `SlideSource` and a function `open_source`."""

TIFF_EXTENSIONS = (".svs", ".tif", ".tiff", ".btf", ".tf2", ".tf8", ".qptiff")
PICTURE_EXTENSIONS = (".png", ".jpg", ".jpeg")

FORMATS = {
    "tiff": TIFF_EXTENSIONS,
    "dicom": (".dcm",),
    "czi": (".czi",),
    "picture": PICTURE_EXTENSIONS,
    "openslide": (".ndpi", ".mrxs", ".scn", ".bif", ".svslide", ".vms", ".vmu"),
}
"""Each module with its extensions. A module is imported only when one of its files is opened."""
