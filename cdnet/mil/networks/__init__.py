"""The slide-level models, one in each file.

To add a model, subclass `MilNetwork` in a new file here (`gated_attention.py` is a short example) and list it in
`NETWORKS`. Then give its name and title in `cdnet/config/evaluation.py`, which checks settings without importing torch.
Training, storage, prediction and heat maps need no change.
"""

from cdnet.mil.networks.base import MilNetwork
from cdnet.mil.networks.dsmil import Dsmil
from cdnet.mil.networks.gated_attention import GatedAttention
from cdnet.mil.networks.light_attention import LightAttention
from cdnet.mil.networks.transformer import Transformer

NETWORKS: dict[str, type[MilNetwork]] = {
    kind.NAME: kind for kind in (Dsmil, GatedAttention, LightAttention, Transformer)
}
"""The models by their name in `mil.classifier`."""
