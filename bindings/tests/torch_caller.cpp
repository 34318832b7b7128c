// Calls the hook as PyTorch does, with classes of the same shape as its errors.

#include <cuda.h>

#include <cassert>
#include <cstdio>
#include <cstdlib>
#include <new>
#include <stdexcept>
#include <string>
#include <typeinfo>

#include "stratapool.h"

struct SourceLocation {
    const char *function, *file;
    uint32_t line;
};

static int live_errors = 0;

struct Error : std::exception {
    std::string text;
    explicit Error(std::string text) : text(std::move(text)) { live_errors++; }
    ~Error() override { live_errors--; }
    const char *what() const noexcept override { return text.c_str(); }
};

struct OutOfMemoryError : Error {};

extern "C" {
void stratapool_torch_set_error_type(void (*)(void *, SourceLocation, std::string),
                                     const std::type_info *);
void *stratapool_torch_alloc(size_t, int, CUstream);
void stratapool_torch_free(void *, size_t, int, CUstream);
void stratapool_torch_record_stream(void *, CUstream);
void stratapool_torch_empty_cache();
}

template <class Exception>
bool fails_with(const char *words, size_t size, int device) {
    try {
        stratapool_torch_alloc(size, device, nullptr);
    } catch (const Exception &error) {
        return std::string(error.what()).find(words) == 0;
    }
    return false;
}

static CUstream stream;
static void *lasting;

int main() {
    // Registered before the driver starts, so it runs after the driver's own, as a static tensor's
    // destructor does.
    std::atexit([] {
        stratapool_torch_record_stream(lasting, stream);
        stratapool_torch_free(lasting, 100, 0, stream);
        std::puts("freed at exit");
    });

    const size_t too_much = size_t(1) << 40;
    const char *figures = "CUDA out of memory. stratapool: out of memory on device 0";
    assert(fails_with<std::runtime_error>(figures, too_much, 0));
    stratapool_torch_set_error_type(
        [](void *self, SourceLocation, std::string text) { new (self) Error(std::move(text)); },
        &typeid(OutOfMemoryError));
    assert(fails_with<OutOfMemoryError>(figures, too_much, 0));
    assert(live_errors == 0);
    assert(fails_with<std::runtime_error>("stratapool: no CUDA device 9", 1, 9));

    stratapool_torch_free(stratapool_torch_alloc(100, 0, nullptr), 100, 0, nullptr);
    stratapool_torch_empty_cache();
    stratapool_statistics stats;
    assert(stratapool_stats(0, &stats) == STRATAPOOL_STATUS_OK);
    assert(stats.device.reserved_bytes == 0 && stats.device.peak_live_bytes == 100);

    CUcontext context;
    cuDevicePrimaryCtxRetain(&context, 0);
    cuCtxSetCurrent(context);
    cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING);
    stratapool_torch_record_stream(&context, stream);
    lasting = stratapool_torch_alloc(100, 0, stream);
}
