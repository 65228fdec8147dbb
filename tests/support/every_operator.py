"""A module that calls every operator, with inputs of any size, for the tests of exporting."""

import torch
from torch.export import Dim

import inductor_fp8 as fp8


class Floats(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = fp8.convert(
            torch.nn.Sequential(torch.nn.Linear(256, 384), torch.nn.ReLU(), torch.nn.Linear(384, 256))
        )
        self.weight_only = fp8.Linear(256, 16, input_block=None, weight_block=(128, 128))

    def forward(self, x):
        q, scale = fp8.quantize(x, (1, 128))
        layer = self.weight_only
        return (
            self.layers(x),
            layer(x),
            fp8.dequantize(q, scale, (1, 128)),
            fp8.scaled_mm(q, layer.fp8_weight, scale, layer.weight_scale, block_a=(1, 128), block_b=(128, 128)),
            fp8.bias_add(fp8.softmax(x, 1), x[0, 0]),
            fp8.log_softmax(x, -1),
        )

    shapes = ({0: Dim("batch", max=4096), 1: Dim("tokens", max=4096)},)

    @staticmethod
    def inputs(size, device):
        return (torch.randn(size, size + 1, 256, device=device),)


class Ranking(torch.nn.Module):
    def forward(self, x, lengths, batch, ids, knows_width=False):
        ads = lengths.shape[0] // 3
        reordered = fp8.reorder_batched_ad_lengths(lengths, batch, ads)
        source, target = (torch.nn.functional.pad(part.cumsum(0), (1, 0)) for part in (lengths, reordered))
        rowwise, padded = fp8.pack_rowwise(x), fp8.pack_padded(x.flatten(), False, 32)
        return (
            rowwise,
            padded,
            fp8.unpack_rowwise(rowwise),
            fp8.unpack_padded(padded, False, 32, output_last_dim=x.numel() if knows_width else None),
            fp8.reorder_batched_ad_indices(source, ids, target, batch, ads),
            fp8.reorder_batched_sequence_embeddings(source, x, target, batch, ads),
            fp8.cat_reorder_batched_ad_indices(source, [ids[:6], ids[6:]], target, batch, ads, False, ids.shape[0]),
        )

    shapes = ({0: Dim.DYNAMIC}, {0: Dim.DYNAMIC}, None, {0: Dim.DYNAMIC})

    @staticmethod
    def inputs(size, device):
        lengths = torch.arange(3 * size, device=device) % 4 + 1
        count = int(lengths.sum())
        batch = torch.tensor([0, 1, size], device=device)
        return torch.randn(count, 20, device=device), lengths, batch, torch.arange(count, device=device)
