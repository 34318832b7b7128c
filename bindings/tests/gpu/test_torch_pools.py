"""PyTorch's private pools: graphs that share one, checkpoints, and MemPool."""

import pytest
import stratapool
from isolation import MIB, isolated
from test_torch import LONG, empty, pooled_torch


def live_in(torch, pool) -> set[int]:
    blocks = (block for it in torch.cuda.memory_snapshot(pool) for block in it["blocks"])
    return {block["address"] for block in blocks if block["state"] == "active_allocated"}


@isolated()
def test_graphs_share_a_pool_which_lasts_as_long_as_they_and_their_tensors():
    torch = pooled_torch()
    given, result = torch.ones(16 * MIB, device="cuda"), torch.zeros(16 * MIB, device="cuda")
    before, pool, graphs = torch.cuda.memory_reserved(), torch.cuda.graph_pool_handle(), {}
    for size in range(16 * MIB, 0, -MIB):
        graphs[size] = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graphs[size], pool=pool):
            result[:size] = given[:size] * size + 1
            survivor = given[:1] + 1
    torch.cuda.empty_cache()
    assert 128 * MIB <= torch.cuda.memory_reserved() - before <= 152 * MIB
    bystander = torch.zeros(64 * MIB, device="cuda")
    for size in graphs:
        graphs[size].replay()
        assert (result[:size] == size + 1).all()
    assert not bystander.any()

    del graphs, bystander
    torch.cuda.empty_cache()
    assert [it["total_size"] for it in torch.cuda.memory_snapshot(pool)] == [2 * MIB]
    assert survivor.item() == 2
    del survivor
    torch.cuda.empty_cache()
    assert torch.cuda.memory_snapshot(pool) == []


@isolated()
def test_a_checkpoint_brings_back_its_blocks_at_their_addresses():
    torch = pooled_torch()
    first, second = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(first):
        outputs = [empty(size).fill_(1) for size in (100, 3 * MIB, 5 * MIB, 100)]
        del outputs[0]
    pool, addresses = first.pool(), {output.data_ptr() for output in outputs}
    state = torch._C._cuda_getCheckpointState(0, pool)
    assert torch._C._cuda_checkPoolLiveAllocations(0, pool, addresses)
    del outputs
    assert not torch._C._cuda_checkPoolLiveAllocations(0, pool, addresses)
    with torch.cuda.graph(second, pool=pool):
        stale = empty(4 * MIB).fill_(2)

    revived = torch._C._construct_storage_from_data_pointer(min(addresses), stale.device, 1)
    stale_storage = stale.untyped_storage()._cdata
    torch._C._cuda_setCheckpointPoolState(0, state, [stale_storage], [revived._cdata])
    assert live_in(torch, pool) == addresses
    assert torch._C._has_Standard_Deleter(revived._cdata)
    del stale, revived
    for address in addresses - {min(addresses)}:
        torch._C._cuda_cudaCachingAllocator_raw_delete(address)
    assert live_in(torch, pool) == set()


@isolated()
def test_a_private_block_that_another_stream_uses_is_not_reused_early():
    torch = pooled_torch()
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        shared = empty(4 * MIB).fill_(1)
        address = shared.data_ptr()
        shared.record_stream(side)
        del shared
        assert empty(4 * MIB).data_ptr() != address
    with torch.cuda.graph(torch.cuda.CUDAGraph(), pool=graph.pool()):
        assert address in [
            tensor.fill_(1).data_ptr() for tensor in (empty(4 * MIB), empty(4 * MIB))
        ]


@isolated()
def test_a_graph_keeps_the_pinned_memory_that_it_copies():
    torch = pooled_torch()
    older, graph = torch.full((MIB,), 1).pin_memory(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        newer = torch.empty(MIB, dtype=torch.int64, pin_memory=True).fill_(2)
        copies = [source.cuda(non_blocking=True) for source in (older, newer)]
    del older, newer
    successors = [torch.full((MIB,), 3).pin_memory() for _ in range(4)]
    graph.replay()
    assert [copy.cpu().unique().tolist() for copy in copies] == [[1], [2]]
    assert successors[0][0] == 3


@isolated()
def test_mem_pools_nest_count_their_users_and_serve_one_thread():
    from concurrent.futures import ThreadPoolExecutor

    torch = pooled_torch()
    outer, inner = torch.cuda.MemPool(), torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(outer):
        assert outer.use_count() == 2
        with torch.cuda.use_mem_pool(inner):
            second = empty(MIB)
        first, neither = empty(MIB), ThreadPoolExecutor().submit(empty, MIB).result()
    assert outer.use_count() == 1
    assert live_in(torch, outer.id) == {first.data_ptr()}
    assert live_in(torch, inner.id) == {second.data_ptr()}
    del first, second, neither
    torch.cuda.empty_cache()
    assert len(outer.snapshot()) == 1
    del outer, inner
    assert torch.cuda.memory_reserved() == 0


@isolated()
def test_a_mem_pool_with_an_allocator_gets_its_memory_there():
    torch = pooled_torch()
    hook = str(stratapool.library_dir() / "libstratapool_torch.so")
    source = torch.cuda.CUDAPluggableAllocator(
        hook, "stratapool_torch_alloc", "stratapool_torch_free"
    )
    pool, side = torch.cuda.MemPool(source.allocator()), torch.cuda.Stream()
    with torch.cuda.use_mem_pool(pool):
        tensor = empty(3 * MIB)
    # The segment that PyTorch asks its source for.
    assert stratapool.locate(tensor.data_ptr()).requested_bytes == 20 * MIB
    assert torch.cuda.memory_allocated() == 3 * MIB and live_in(torch, pool.id) == {
        tensor.data_ptr()
    }
    with torch.cuda.stream(side):
        torch.cuda._sleep(LONG)
    tensor.record_stream(side)
    del tensor
    assert pool.snapshot()[0]["active_size"] == 3 * MIB
    torch.cuda.empty_cache()
    del pool
    assert stratapool.stats().device.live_bytes == 0


@isolated(STRATAPOOL_DEVICE_LIMIT="64MiB")
def test_running_out_takes_from_finished_pools_and_those_that_lend():
    torch = pooled_torch()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        empty(50 * MIB).fill_(1)
    ordinary = empty(50 * MIB)
    with torch.cuda.use_mem_pool(lender := torch.cuda.MemPool(use_on_oom=True)):
        address = empty(40 * MIB).data_ptr()
    lent = empty(40 * MIB)
    assert lent.data_ptr() == address != ordinary.data_ptr() and lender.use_count() == 1
    with pytest.raises(torch.OutOfMemoryError):
        empty(40 * MIB)


@isolated(TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK="1")
def test_nccl_gets_segments_that_stay_where_they_are():
    torch = pooled_torch()
    import torch.distributed as dist

    early = torch.ones(MIB, device="cuda")
    dist.init_process_group(
        "nccl", store=dist.HashStore(), rank=0, world_size=1, device_id=early.device
    )
    late = torch.ones(10 * MIB, device="cuda")
    with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool()):
        private = torch.ones(MIB, device="cuda")
    for tensor in (early, late, private):
        dist.all_reduce(tensor)
        assert tensor.cpu().unique().tolist() == [1]
    assert not any(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())
    del early, late, private, tensor, pool
    torch.cuda.empty_cache()
    assert torch.cuda.memory_snapshot() == []
    dist.destroy_process_group()


@isolated()
def test_nccl_registers_a_mem_pool():
    torch = pooled_torch()
    import torch.distributed as dist

    gpu = torch.device("cuda", 0)
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1, device_id=gpu)
    backend = dist.group.WORLD._get_backend(gpu)
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        before = torch.ones(MIB, device="cuda")
    backend.register_mem_pool(pool)
    with torch.cuda.use_mem_pool(pool):
        after = torch.ones(10 * MIB, device="cuda")
    dist.all_reduce(before)
    dist.all_reduce(after)
    assert (before.sum() + after.sum()).item() == 11 * MIB
    # It fails for a segment that the hook has not heard of.
    backend.deregister_mem_pool(pool)
    dist.destroy_process_group()


@isolated()
def test_compiled_graph_trees_branch_and_match_eager_code():
    torch = pooled_torch()
    from torch._inductor import config, cudagraph_trees

    def branching(x):
        y = x * 2
        return (y + 1 if y.sum() > 0 else y - 1) * y

    config.triton.slow_path_cudagraph_asserts = True
    compiled = torch.compile(branching, mode="reduce-overhead")
    for sign in (1, 1, 1, -1, -1, -1, 1, -1):
        torch.compiler.cudagraph_mark_step_begin()
        given = torch.arange(1000.0, device="cuda") * sign
        assert torch.equal(compiled(given), branching(given))
    assert cudagraph_trees.get_container(0).tree_manager.debug_checkpointing_counter > 0
