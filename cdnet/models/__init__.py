"""CD-Net and the other tile encoders. Importing this package registers CD-Net with timm."""

from cdnet.models import registry as registry
