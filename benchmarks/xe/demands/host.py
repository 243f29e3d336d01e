from torch import Tensor

from benchmarks.xe.reckoning import Demand
from xrun.kernels import ops
from xrun.kernels.op import HostCall, Op


def of_host_call(op: Op, call: HostCall, context: int) -> Demand:
    if isinstance(op, ops.PagedAttention):
        rows, heads, size = op.queries.shape
        seen = min(context, op.window or context) + min(rows, max(op.window or rows, 256))
        return Demand(4 * op.queries.nbytes, flops=4 * rows * seen * heads * size)
    if isinstance(op, ops.HostLookup):
        return Demand(op.out.nbytes)
    tensors = [x for x in (*call.call.args, *call.call.keywords.values()) if isinstance(x, Tensor)]
    if call.name == "convert":
        return Demand(1.5 * tensors[0].nbytes)
    x, weight = tensors[:2]
    return Demand(sum(each.nbytes for each in tensors), flops=2 * len(x) * weight.numel())
