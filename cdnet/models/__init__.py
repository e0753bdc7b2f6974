"""CD-Net and the other tile encoders. Importing this package registers CD-Net with timm, before or after timm."""

import wrapt


@wrapt.when_imported("timm")
def _register(_: object) -> None:
    """Waits for timm, because it takes over a second to import and cdnet's own networks run without it."""
    from cdnet.models import registry as registry
