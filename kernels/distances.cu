// Distances between atoms in a periodic cube, for the `distances` example.

using u32 = unsigned int;

struct Pair {
    u32 first, second;
    float distance;
};

// To the nearest image. No step is fused, so the CPU gets the same bits.
__device__ float distance(const float* atoms, u32 i, u32 j, float side) {
    float sum = 0;
    for (int axis = 0; axis < 3; axis++) {
        float apart = fabsf(atoms[3 * i + axis] - atoms[3 * j + axis]);
        apart = fminf(apart, side - apart);
        sum = __fadd_rn(sum, __fmul_rn(apart, apart));
    }
    return __fsqrt_rn(sum);
}

// One row of the matrix for each block.
extern "C" __global__ void all_pairs(float* matrix, const float* atoms, u32 count, float side) {
    for (u32 i = blockIdx.x, j = threadIdx.x; j < count; j += blockDim.x) {
        matrix[size_t(i) * count + j] = distance(atoms, i, j, side);
    }
}

// Counts the pairs under the cutoff, and keeps as many as there is room for, in no order.
extern "C" __global__ void close_pairs(
    Pair* pairs, u32 room, u32* found, const float* atoms, u32 count, float side, float cutoff
) {
    for (u32 i = blockIdx.x, j = i + 1 + threadIdx.x; j < count; j += blockDim.x) {
        float apart = distance(atoms, i, j, side);
        if (apart < cutoff) {
            u32 place = atomicAdd(found, 1);
            if (place < room) pairs[place] = {i, j, apart};
        }
    }
}
