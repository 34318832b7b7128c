// The step that consumes a batch, for the `loader` example.

using u32 = unsigned int;
using u64 = unsigned long long;

// Adds every `stride`th word to `sum`, weighted by its place.
extern "C" __global__ void checksum(u64* sum, const u32* batch, u64 len, u64 stride) {
    u64 own = 0, first = u64(blockIdx.x) * blockDim.x + threadIdx.x;
    for (u64 i = first * stride; i < len; i += u64(gridDim.x) * blockDim.x * stride) {
        own += batch[i] * (i + 1);
    }
    for (int lanes = 16; lanes > 0; lanes /= 2) own += __shfl_down_sync(~0u, own, lanes);
    if (threadIdx.x % 32 == 0) atomicAdd(sum, own);
}
