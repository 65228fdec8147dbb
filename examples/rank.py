"""A ranking request path as one compiled graph: rebatch, look up packed embeddings, an FP8 MLP, softmax."""

import argparse

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import inductor_fp8 as fp8

TABLES, IDS, WIDTH = 8, 10_000, 64


class Ranker(nn.Module):
    embeddings: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("embeddings", fp8.pack_rowwise(torch.randn(TABLES * IDS, WIDTH)))
        self.mlp = nn.Sequential(nn.Linear(TABLES * WIDTH, 512), nn.ReLU(), nn.Linear(512, 256), nn.ReLU())
        self.head = nn.Linear(256, 1)

    def forward(self, lengths: Tensor, ids: Tensor, batch_offsets: Tensor, ads: int) -> Tensor:
        """Each request's scores, for id lists that arrive in [request][table][ad] order, with as many ads in each."""
        table_lengths = fp8.reorder_batched_ad_lengths(lengths, batch_offsets, ads)
        offsets, table_offsets = (F.pad(x.cumsum(0), (1, 0)) for x in (lengths, table_lengths))
        ids = fp8.reorder_batched_ad_indices(offsets, ids, table_offsets, batch_offsets, ads)
        lists = torch.searchsorted(table_offsets, torch.arange(len(ids), device=ids.device), right=True) - 1
        # Compiled, this unpacks only the rows that are looked up.
        vectors = fp8.unpack_rowwise(self.embeddings)[lists // ads * IDS + ids]
        pooled = vectors.new_zeros(TABLES * ads, WIDTH).index_add(0, lists, vectors)
        features = pooled.view(TABLES, ads, WIDTH).transpose(0, 1).flatten(1).bfloat16()
        return self.head(self.mlp(features)).view(len(batch_offsets) - 1, -1).float().softmax(-1)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=16)
    parser.add_argument("--ads", type=int, default=200, help="in each request")
    options = parser.parse_args()

    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model, ads = Ranker().bfloat16(), options.requests * options.ads
        lengths = torch.randint(0, 6, (ads * TABLES,))
        ids, batch_offsets = torch.randint(0, IDS, (int(lengths.sum()),)), torch.arange(0, ads + 1, options.ads)
    expected = model(lengths, ids, batch_offsets, ads)
    scores = torch.compile(fp8.convert(model), fullgraph=True)(lengths, ids, batch_offsets, ads)
    print("the best ad of each request:", scores.argmax(-1).tolist())
    print(f"largest difference from the bf16 MLP's probabilities: {(scores - expected).abs().max():.5f}")


if __name__ == "__main__":
    main()
