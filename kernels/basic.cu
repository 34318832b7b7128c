// Kernels that keep a stream busy and move words about, for the tests and the `workers` example.

using u32 = unsigned int;
using u64 = unsigned long long;

__device__ u64 now() {
    u64 nanoseconds;
    asm volatile("mov.u64 %0, %globaltimer;" : "=l"(nanoseconds));
    return nanoseconds;
}

__device__ void delay(u64 nanoseconds) {
    for (u64 start = now(); now() - start < nanoseconds;) {
    }
}

// Runs for the given time.
extern "C" __global__ void spin(u64 nanoseconds) { delay(nanoseconds); }

// Runs until the host sets the flag to 1. If the time runs out first, it sets the flag to 2.
extern "C" __global__ void gate(volatile u32* flag, u64 nanoseconds) {
    for (u64 start = now(); *flag == 0;) {
        if (now() - start > nanoseconds) *flag = 2;
    }
}

// After a delay, to[i] = to[i] * scale + from[i] + offset.
extern "C" __global__ void blend(u32* to, const u32* from, u64 len, u32 scale, u32 offset, u64 nanoseconds) {
    delay(nanoseconds);
    for (u64 i = u64(blockIdx.x) * blockDim.x + threadIdx.x; i < len; i += u64(gridDim.x) * blockDim.x) {
        to[i] = to[i] * scale + from[i] + offset;
    }
}

// to[i] = seed + i.
extern "C" __global__ void stamp(u32* to, u64 len, u32 seed) {
    for (u64 i = u64(blockIdx.x) * blockDim.x + threadIdx.x; i < len; i += u64(gridDim.x) * blockDim.x) {
        to[i] = seed + u32(i);
    }
}

// After a delay, counts the words that are not as `stamp` left them.
extern "C" __global__ void verify(const u32* from, u64 len, u32 seed, u64* wrong, u64 nanoseconds) {
    delay(nanoseconds);
    for (u64 i = u64(blockIdx.x) * blockDim.x + threadIdx.x; i < len; i += u64(gridDim.x) * blockDim.x) {
        if (from[i] != seed + u32(i)) atomicAdd(wrong, 1);
    }
}
