// The functions that PyTorch's pluggable allocator calls, where the adapter in torch/ cannot be had.
//
// PyTorch does not check for a null pointer, so a failure must be thrown, which Rust cannot do. This
// includes none of PyTorch's headers, so that one build serves all its versions.

#include <cxxabi.h>

#include <atomic>
#include <cstdint>
#include <cstdio>
#include <stdexcept>
#include <string>
#include <typeinfo>

#include "internal.h"

namespace {

// c10::SourceLocation.
struct SourceLocation {
    const char *function;
    const char *file;
    uint32_t line;
};

// c10::Error::Error(SourceLocation, std::string), whose mangled name vouches for this signature.
using ErrorConstructor = void (*)(void *self, SourceLocation, std::string);

// Many times the size of a c10::Error, which is under 200 bytes.
constexpr size_t ERROR_ROOM = 4096;

ErrorConstructor construct_error = nullptr;
std::type_info *out_of_memory_type = nullptr;

std::string last_error() { return std::string("stratapool: ") + stratapool_last_error(); }

// PyTorch catches c10::OutOfMemoryError to try a convolution with less workspace, and programs catch
// it as torch.OutOfMemoryError. That class adds nothing to c10::Error but its identity.
[[noreturn]] void throw_out_of_memory() {
    // Libraries that retry with a smaller batch look for these first words.
    const std::string text = "CUDA out of memory. " + last_error();
    if (construct_error == nullptr || out_of_memory_type == nullptr) {
        throw std::runtime_error(text);
    }
    void *error = abi::__cxa_allocate_exception(ERROR_ROOM);
    try {
        construct_error(error, {__func__, "torch_hook.cpp", __LINE__}, text);
    } catch (...) {
        abi::__cxa_free_exception(error);
        throw;
    }
    abi::__cxa_throw(error, out_of_memory_type,
                     [](void *self) { static_cast<std::exception *>(self)->~exception(); });
}

void check(stratapool_status status) {
    if (status == STRATAPOOL_STATUS_OUT_OF_MEMORY) {
        throw_out_of_memory();
    }
    if (status != STRATAPOOL_STATUS_OK) {
        throw std::runtime_error(last_error());
    }
}

}  // namespace

extern "C" {

void stratapool_torch_set_error_type(ErrorConstructor constructor, std::type_info *type) {
    construct_error = constructor;
    out_of_memory_type = type;
}

void *stratapool_torch_alloc(size_t size, int device, stratapool_stream stream) {
    void *pointer = nullptr;
    check(stratapool_framework_alloc(&pointer, size, device, stream));
    return pointer;
}

// Destructors call this. A lost context fails every free, so only the first failure is printed.
void stratapool_torch_free(void *pointer, size_t, int, stratapool_stream stream) noexcept {
    static std::atomic_flag warned = ATOMIC_FLAG_INIT;
    if (stratapool_free_device(pointer, stream) != STRATAPOOL_STATUS_OK && !warned.test_and_set()) {
        std::fprintf(stderr, "stratapool: a tensor's memory will not be reused: %s\n",
                     stratapool_last_error());
    }
}

// PyTorch also passes memory that it only borrows, as from DLPack. Its own allocator ignores that too.
void stratapool_torch_record_stream(void *pointer, stratapool_stream stream) {
    const stratapool_status status = stratapool_record_stream_until_free(pointer, stream);
    if (status != STRATAPOOL_STATUS_UNKNOWN_POINTER && status != STRATAPOOL_STATUS_EXITING) {
        check(status);
    }
}

void stratapool_torch_empty_cache() {
    check(stratapool_framework_release_deferred());
    check(stratapool_trim(nullptr));
}

// With no function here, PyTorch would drop the limit in silence.
void stratapool_torch_set_memory_fraction(double, int) {
    throw std::runtime_error(
        "stratapool does not support set_per_process_memory_fraction: set STRATAPOOL_DEVICE_LIMIT, "
        "for example to 50%, before the first allocation");
}
}
