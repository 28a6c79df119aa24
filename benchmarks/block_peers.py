"""The other libraries' MoE blocks, from the ids on. Each is a function of PyTorch tensors."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from benchmarks.blocks import Block, Inputs
from benchmarks.peers import tensor, torch_contestant
from pallas_gemm.cli._cases import plain
from pallas_gemm.cli._measure import Contestant

type Function = Callable[[Any, Any, Any, Any], Any]  # Of the members of `Inputs`.


def pytorch_block(block: Block, ids: jax.Array) -> Function:
    """Two `torch._grouped_mm` in bfloat16 after a sort, with the steps around them under `torch.compile`."""
    import torch

    slots = tensor(ids).flatten()
    experts = torch.arange(block.experts, device=slots.device, dtype=slots.dtype)
    compiled = functools.partial(torch.compile, dynamic=False)
    torch._dynamo.config.recompile_limit = 64

    @compiled
    def gather(x: Any, order: Any) -> Any:
        counting = torch.arange(len(order), device=order.device)
        return x[order // block.top_k], torch.empty_like(order).scatter_(0, order, counting)

    @compiled
    def swiglu(sums: Any) -> Any:
        gate, up = sums.chunk(2, dim=1)
        return torch.nn.functional.silu(gate) * up

    @compiled
    def weighted_sum(rows: Any, places: Any, weights: Any) -> Any:
        return (rows[places.view_as(weights)] * weights[..., None]).sum(1).to(rows.dtype)

    def function(x: Any, w_in: Any, w_out: Any, weights: Any) -> Any:
        keys, order = slots.sort()
        ends = torch.searchsorted(keys, experts, right=True, out_int32=True)
        rows, places = gather(x, order)
        hidden = swiglu(torch._grouped_mm(rows, w_in.mT, offs=ends))
        return weighted_sum(torch._grouped_mm(hidden, w_out.mT, offs=ends), places, weights)

    return function


def vllm_block(ids: jax.Array, quant_config: Any = None) -> Function:
    from vllm.model_executor.layers.fused_moe import fused_experts

    return functools.partial(fused_experts, topk_ids=tensor(ids), quant_config=quant_config)


def pytorch(block: Block, inputs: Inputs, ids: jax.Array) -> Contestant:
    """Quantized weights become bfloat16, at no charge."""
    import torch

    function, leaves = pytorch_block(block, ids), _leaves(block, inputs)
    if not block.backward:
        return torch_contestant(lambda: function(*leaves))
    return torch_contestant(lambda: torch.autograd.grad(function(*leaves), leaves, leaves[0].detach())[0])


def kept_by_pytorch(block: Block, inputs: Inputs, ids: jax.Array) -> int:
    """The bytes that wait for the backward pass, beside the arguments."""
    import torch

    function, leaves = pytorch_block(block, ids), _leaves(block, inputs)
    function(*leaves)  # Compiling allocates too.
    before = torch.cuda.memory_allocated()
    result = function(*leaves)
    return torch.cuda.memory_allocated() - before - result.nbytes


def _leaves(block: Block, inputs: Inputs) -> list[Any]:
    return [tensor(plain(each)).requires_grad_(block.backward) for each in inputs]


def vllm(block: Block, inputs: Inputs, ids: jax.Array) -> Contestant | None:
    if block.backward or (block.x_format, block.w_format) not in ((None, None), ("fp8_1x128", "fp8_128x128")):
        return None
    from vllm.model_executor.layers.fused_moe.config import fp8_w8a8_moe_quant_config

    config = None
    if block.w_format:
        scales = (tensor(w.scales) for w in (inputs.w_in, inputs.w_out))
        config = fp8_w8a8_moe_quant_config(*scales, block_shape=[128, 128])
        inputs = inputs._replace(w_in=inputs.w_in.values, w_out=inputs.w_out.values)
    return torch_contestant(functools.partial(vllm_block(ids, config), *map(tensor, inputs)))
