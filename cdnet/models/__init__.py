"""CD-Net and the other tile encoders. Importing this package registers CD-Net with timm, before or after timm."""

import wrapt


@wrapt.when_imported("timm")
def _register(_: object) -> None:
    """Not at once, since timm takes over a second to import and our own networks run without it."""
    from cdnet.models import registry as registry
