"""The Gluon kernels: one with three roles, and one for chips that cannot have roles.

The producers of A and of B each have a ring of their own, with two barriers for each slot:

| Barrier | Who arrives | Who waits |
| --- | --- | --- |
| full | the ring's producers, once their copies have landed | the consumers, before they read the slot |
| empty | the consumers, once they have read the slot | the ring's producers, before they copy into it |
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from pallas_gemm._backends.gluon.chips import arrive, arrive_after_copies, multiply_add, new_barriers, start_copy, wait
from pallas_gemm._backends.gluon.tiles import addresses, find_tile, fragments, new_slots, store

_PRODUCER_REGISTERS = gl.constexpr(88)


@gluon.jit
def _new_ring(source: gl.tensor, operand: gl.constexpr, plan: gl.constexpr) -> gl.tuple:
    stages: gl.constexpr = plan.config.stages
    full = new_barriers(stages, operand.warps, True, plan.arch)
    empty = new_barriers(stages, plan.config.consumer_warps, False, plan.arch)
    return new_slots(source, stages, operand), full, empty


@gluon.jit
def _produce(
    ring: gl.tuple, source: gl.tensor, batch: gl.tensor, start: gl.tensor, operand: gl.constexpr, plan: gl.constexpr
) -> None:
    slots, full, empty = ring
    for step in range(plan.steps):
        slot, lap = step % plan.config.stages, step // plan.config.stages
        pointers, mask = addresses(source, batch, start, step, operand)
        wait(empty.index(slot), (lap + 1) & 1, plan.arch)
        start_copy(slots.index(slot), pointers, mask, plan.arch)
        arrive_after_copies(full.index(slot), plan.arch)
    # Warps must outlive their copies.
    wait(full.index((plan.steps - 1) % plan.config.stages), (plan.steps - 1) // plan.config.stages & 1, plan.arch)


@gluon.jit
def _consume(
    a_ring: gl.tuple, b_ring: gl.tuple, out: gl.tensor, bias: gl.tensor, tile: gl.tuple, plan: gl.constexpr
) -> None:
    a_slots, a_full, a_empty = a_ring
    b_slots, b_full, b_empty = b_ring
    sums = gl.zeros([plan.config.block_m, plan.config.block_n], gl.float32, plan.sum_layout)
    for step in range(plan.steps):
        slot, lap = step % plan.config.stages, step // plan.config.stages
        wait(a_full.index(slot), lap & 1, plan.arch)
        wait(b_full.index(slot), lap & 1, plan.arch)
        for part in gl.static_range(plan.config.block_k // plan.config.warp_k):
            a, b = fragments(a_slots.index(slot), b_slots.index(slot), part, plan)
            sums = multiply_add(a, b, sums, plan.arch)
        arrive(a_empty.index(slot), plan.arch)
        arrive(b_empty.index(slot), plan.arch)
    store(out, bias, sums, tile, plan)


@gluon.jit
def pallas_gemm_roles(x: gl.tensor, w: gl.tensor, bias: gl.tensor, out: gl.tensor, plan: gl.constexpr) -> None:
    tile = find_tile(plan)
    batch, row, column = tile
    a_ring, b_ring = _new_ring(x, plan.a, plan), _new_ring(w, plan.b, plan)
    gl.warp_specialize(
        [
            (_consume, (a_ring, b_ring, out, bias, tile, plan)),
            (_produce, (a_ring, x, batch, row, gl.constexpr(plan.a), plan)),
            (_produce, (b_ring, w, batch, column, gl.constexpr(plan.b), plan)),
        ],
        [plan.config.a_warps, plan.config.b_warps],
        [_PRODUCER_REGISTERS, _PRODUCER_REGISTERS],
    )


@gluon.jit
def _fetch(x: gl.tensor, w: gl.tensor, tile: gl.tuple, step: gl.tensor, plan: gl.constexpr) -> gl.tuple:
    """A step's operands, in registers. Past the last step they are zeros."""
    batch, row, column = tile
    a_pointers, a_mask = addresses(x, batch, row, step, plan.a)
    b_pointers, b_mask = addresses(w, batch, column, step, plan.b)
    return gl.load(a_pointers, a_mask, 0.0), gl.load(b_pointers, b_mask, 0.0)


@gluon.jit
def _deposit(slots: gl.tuple, fetched: gl.tuple) -> None:
    slots[0].store(fetched[0])
    slots[1].store(fetched[1])


@gluon.jit
def pallas_gemm_ping_pong(x: gl.tensor, w: gl.tensor, bias: gl.tensor, out: gl.tensor, plan: gl.constexpr) -> None:
    """Half of the warps move data while the others multiply, one phase behind.

    So two phases lie between a slot's writes and its reads. The two slots are allotted apart, or Triton would put a
    barrier inside a phase.
    """
    tile = find_tile(plan)
    even = new_slots(x, 1, plan.a).index(0), new_slots(w, 1, plan.b).index(0)
    odd = new_slots(x, 1, plan.a).index(0), new_slots(w, 1, plan.b).index(0)
    _deposit(even, _fetch(x, w, tile, 0, plan))
    fetched = _fetch(x, w, tile, 1, plan)
    sums = gl.zeros([plan.config.block_m, plan.config.block_n], gl.float32, plan.sum_layout)
    for step in range(0, plan.steps, 2):
        with plan.phase("move", priority=1):
            a, b = fragments(even[0], even[1], 0, plan)
            _deposit(odd, fetched)
            fetched = _fetch(x, w, tile, step + 2, plan)
        with plan.phase("multiply", priority=0):
            sums = multiply_add(a, b, sums, plan.arch)
        with plan.phase("move", priority=1):
            a, b = fragments(odd[0], odd[1], 0, plan)
            _deposit(even, fetched)
            fetched = _fetch(x, w, tile, step + 3, plan)
        with plan.phase("multiply", priority=0):
            sums = multiply_add(a, b, sums, plan.arch)
    store(out, bias, sums, tile, plan)
