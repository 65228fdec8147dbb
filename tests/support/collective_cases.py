"""What `collectives` runs and `test_torchrec` checks. It imports no TorchRec, so that the tests can be listed."""

from dataclasses import dataclass, field

import torch

ROW_DIM = 32
OURS = ("ours", "ours")

PADDED = {"pad": True}
ANY_WIDTH = {"pad": True, "gradient_dtype": torch.bfloat16}
E4M3_GRADIENTS = {"gradient_dtype": torch.float8_e4m3fn, "gradient_row_dim": 16}


@dataclass(kw_only=True)
class Case:
    options: dict = field(default_factory=dict)
    """For `fp8.torchrec.registry`."""
    is_summed: bool = False

    @property
    def pairings(self):
        """Whose codec is at each end. FBGEMM 1.6 cannot pad, and would also round gradients to `out_dtype`."""
        if self.options.keys() & {"pad", "out_dtype"}:
            return [OURS]
        return [OURS, ("ours", "fbgemm"), ("fbgemm", "ours"), ("fbgemm", "fbgemm")]


@dataclass
class Sharded(Case):
    widths: tuple = (32, 64, 32)
    owners: tuple = (0, 1, 1)
    """For each table, a rank, or whether its "rows" or "columns" are spread over both."""
    batches: tuple = (8, 8)
    """For each rank, a batch size, or one for each feature."""
    is_sequence: bool = False


@dataclass
class Direct(Case):
    collective: str
    shape: tuple = (48, 96)


SHARDED = {
    "tables": Sharded(),
    "columns": Sharded((64, 128), ("columns", "columns")),
    "rows": Sharded(owners=("rows",) * 3, is_summed=True),
    "uneven_batches": Sharded(batches=(7, 3)),
    "empty_batch": Sharded(batches=(8, 0)),
    "empty_batch_and_unneeded_padding": Sharded(batches=(8, 0), options=PADDED),
    "rank_without_tables": Sharded(owners=(0, 0, 0)),
    "batch_per_feature": Sharded((32, 64, 32, 32), (0, 0, 1, 1), ((5, 2, 7, 4), (3, 6, 1, 2))),
    "rows_across_samples": Sharded((24, 40, 12)),
    "padded": Sharded((24, 40, 12), options=PADDED),
    "padded_on_one_rank": Sharded((32, 40, 12), options=PADDED),
    "any_width_and_batch": Sharded((24, 40, 12), batches=(7, 3), options=ANY_WIDTH),
    "e4m3_gradients": Sharded(options=E4M3_GRADIENTS),
    "bf16_gradients": Sharded(options={"gradient_dtype": torch.bfloat16}),
    "bf16_output": Sharded(options={"out_dtype": torch.bfloat16}),
    "fp16_output": Sharded(options={"out_dtype": torch.float16}),
    "sequences": Sharded((64,) * 3, is_sequence=True),
    "uneven_sequences": Sharded((64,) * 3, batches=(7, 3), is_sequence=True),
    "sequences_by_rows": Sharded((64,) * 3, ("rows",) * 3, is_sequence=True),
    "rank_without_sequences": Sharded((64,) * 3, (1, 1, 1), is_sequence=True),
}

DIRECT = {
    "pooled": Direct("pooled"),
    "pooled_few_rows": Direct("pooled", (5, 96)),
    "pooled_empty": Direct("pooled", (0, 96)),
    "pooled_padded": Direct("pooled", (48, 52), options=PADDED),
    "pooled_any_width": Direct("pooled", (7, 52), options=ANY_WIDTH),
    "pooled_e4m3_gradients": Direct("pooled", options=E4M3_GRADIENTS),
    "pooled_bf16_output": Direct("pooled", options={"out_dtype": torch.bfloat16}),
    "variable": Direct("variable"),
    "sequence": Direct("sequence"),
    "reduce_scatter": Direct("reduce_scatter", is_summed=True),
}
