"""The built-in ops. Each runs on torch until its module is ready, with the same results."""

from kernelpkg.ops.dispatch import Dispatched, moe_combine, moe_dispatch
from kernelpkg.ops.routing import moe_route
from kernelpkg.ops.sparse import SparseMetadata, sparse_metadata
from kernelpkg.ops.topk import top_k
from kernelpkg.ops.topk_tuning import tune_top_k

__all__ = [
    "Dispatched",
    "SparseMetadata",
    "moe_combine",
    "moe_dispatch",
    "moe_route",
    "sparse_metadata",
    "top_k",
    "tune_top_k",
]
