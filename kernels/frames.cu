// Template matching on an image's edges, for the `frames` example. It is all in integers, so the CPU
// gets the same result. Each kernel has one thread for each pixel of its first argument.

using u64 = unsigned long long;

struct Plane {
    char* address;
    u64 pitch;
    int width, height;

    template <class T = int> __device__ T& at(int x, int y) const {
        return reinterpret_cast<T*>(address + y * pitch)[x];
    }

    __device__ int clamped(int x, int y) const {
        return at(min(max(x, 0), width - 1), min(max(y, 0), height - 1));
    }
};

#define PIXEL_OF(plane)                                                                       \
    int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y; \
    if (x >= plane.width || y >= plane.height) return

extern "C" __global__ void widen(Plane to, Plane bytes) {
    PIXEL_OF(to);
    to.at(x, y) = bytes.at<unsigned char>(x, y);
}

// Three taps along (dx, dy). The last weighs 1.
extern "C" __global__ void filter(Plane to, Plane from, int dx, int dy, int before, int here) {
    PIXEL_OF(to);
    to.at(x, y) = before * from.clamped(x - dx, y - dy) + here * from.at(x, y) + from.clamped(x + dx, y + dy);
}

extern "C" __global__ void magnitude(Plane to, Plane across, Plane down) {
    PIXEL_OF(to);
    to.at(x, y) = (abs(across.at(x, y)) + abs(down.at(x, y))) / 16;
}

extern "C" __global__ void square(Plane to, Plane from) {
    PIXEL_OF(to);
    to.at(x, y) = from.at(x, y) * from.at(x, y);
}

// Sums of `len` pixels along (dx, dy).
extern "C" __global__ void window(Plane to, Plane from, int dx, int dy, int len) {
    PIXEL_OF(to);
    int sum = 0;
    for (int i = 0; i < len; i++) sum += from.at(x + i * dx, y + i * dy);
    to.at(x, y) = sum;
}

extern "C" __global__ void correlate(Plane to, Plane from, Plane pattern) {
    PIXEL_OF(to);
    int sum = 0;
    for (int v = 0; v < pattern.height; v++) {
        for (int u = 0; u < pattern.width; u++) sum += from.at(x + u, y + v) * pattern.at(u, v);
    }
    to.at(x, y) = sum;
}

// The sum of squared differences, from its three terms.
extern "C" __global__ void difference(Plane to, Plane energy, Plane correlation, int pattern_energy) {
    PIXEL_OF(to);
    to.at(x, y) = energy.at(x, y) - 2 * correlation.at(x, y) + pattern_energy;
}

// `best` starts at 0, and ends as the complement of the least (difference, y, x).
extern "C" __global__ void least(Plane from, u64* best) {
    PIXEL_OF(from);
    u64 own = ~(u64(from.at(x, y)) << 32 | y << 16 | x);
    if (own > *static_cast<volatile u64*>(best)) atomicMax(best, own);
}
