import torch
import torch.nn.functional as F

from benchmarks.reference import ReferenceCDNet
from cdnet.models.attention import class_attention
from cdnet.models.regions import RegionalCDNet
from tests.models.helpers import relative_error, roughen, textured, untrained


@torch.no_grad()
def test_it_equals_the_reference_on_what_5x_lacks_with_each_regions_spread():
    torch.manual_seed(0)
    ours, reference, tiles = roughen(RegionalCDNet(48, 2, 2)), ReferenceCDNet(48, 2, 2), textured(2) / 255
    reference.load_state_dict(ours.state_dict())
    seen = {}
    reference.context[-1].register_forward_hook(lambda _, __, tokens: seen.update(cells=reference.norm(tokens)[:, 1:]))
    reference.detail[-1].register_forward_hook(lambda _, __, tokens: seen.update(fine=tokens))
    context = F.avg_pool2d(tiles, 4)
    token = reference(context, 2 * (tiles - F.interpolate(context, scale_factor=4)))
    cells, fine = seen["cells"].view(2, 14, 14, 1, 48), seen["fine"].view(2, 14, 14, 16, 24)
    spans = [slice(0, 4), slice(3, 7), slice(7, 11), slice(10, 14)]

    def spread(tokens, rows, columns):
        return (tokens[:, rows, columns].var((1, 2, 3), correction=0) + 1e-4).log() / 2

    wanted = [torch.cat([token, spread(cells, y, x), spread(fine, y, x)], 1) for y in spans for x in spans]
    torch.testing.assert_close(ours(tiles), torch.stack(wanted, 1), atol=1e-3, rtol=0)
    assert relative_error(ours.encode(context, tiles), token) < 1e-4


def test_attention_is_over_the_whole_tiles_cells():
    assert class_attention(untrained("cdnet-regions"), textured(1)).shape == (1, 3, 14, 14)
