/* stratapool: pooled device, pinned and pageable memory. docs/c.md is the guide.
 *
 * Every function may be called from any thread. One that fails returns a status other than
 * STRATAPOOL_STATUS_OK, and stratapool_last_error() says why. */

#ifndef STRATAPOOL_H
#define STRATAPOOL_H

/* Generated from the Rust source by `UPDATE_HEADER=1 bindings/check`. Do not edit. */

#include <stddef.h>
#include <stdint.h>

/* A cudaStream_t or a CUstream. */
typedef struct CUstream_st *stratapool_stream;

/**
 * For `stratapool_stats`: the sum over all devices.
 */
#define STRATAPOOL_ALL_DEVICES -1

/**
 * The outcome of a call. Later versions may add failures.
 */
typedef enum stratapool_status {
    /**
     * It worked.
     */
    STRATAPOOL_STATUS_OK = 0,
    /**
     * The request does not fit under the limit or in the machine. The pool stays usable.
     */
    STRATAPOOL_STATUS_OUT_OF_MEMORY = 1,
    /**
     * An argument cannot be used.
     */
    STRATAPOOL_STATUS_INVALID_ARGUMENT = 2,
    /**
     * The pointer is not that of a live block: it was never allocated here, or is freed already.
     */
    STRATAPOOL_STATUS_UNKNOWN_POINTER = 3,
    /**
     * The CUDA driver is not installed, or cannot start.
     */
    STRATAPOOL_STATUS_NO_DRIVER = 4,
    /**
     * There is no device of this number.
     */
    STRATAPOOL_STATUS_NO_DEVICE = 5,
    /**
     * A call into the driver failed.
     */
    STRATAPOOL_STATUS_DRIVER = 6,
    /**
     * A setting, or a `STRATAPOOL_*` environment variable, has a value that cannot be used.
     */
    STRATAPOOL_STATUS_CONFIG = 7,
    /**
     * The device or the driver cannot do what was asked.
     */
    STRATAPOOL_STATUS_UNSUPPORTED = 8,
    /**
     * The process is a fork of the one that began to use the library.
     */
    STRATAPOOL_STATUS_FORKED = 9,
    /**
     * The process has begun to exit.
     */
    STRATAPOOL_STATUS_EXITING = 10,
    /**
     * A bug in stratapool.
     */
    STRATAPOOL_STATUS_INTERNAL = 11,
    /**
     * The block's or the request's partition is asleep.
     */
    STRATAPOOL_STATUS_ASLEEP = 12,
} stratapool_status;

/**
 * Where memory is. Later versions may add kinds.
 */
typedef enum stratapool_residency {
    /**
     * Ordinary host memory.
     */
    STRATAPOOL_RESIDENCY_PAGEABLE = 1,
    /**
     * Page-locked host memory.
     */
    STRATAPOOL_RESIDENCY_PINNED = 2,
    /**
     * A GPU's own memory.
     */
    STRATAPOOL_RESIDENCY_DEVICE = 3,
    /**
     * Host memory that stands in for a GPU's own. The CPU cannot use it.
     */
    STRATAPOOL_RESIDENCY_OVERFLOW = 4,
    /**
     * A GPU's addresses with no memory behind them, while their partition sleeps.
     */
    STRATAPOOL_RESIDENCY_ASLEEP = 5,
} stratapool_residency;

/**
 * One live block.
 */
typedef struct stratapool_allocation {
    /**
     * Its first address.
     */
    size_t address;
    /**
     * Its size as requested.
     */
    size_t requested_bytes;
    /**
     * Its size with padding.
     */
    size_t reserved_bytes;
    /**
     * Where it lives.
     */
    enum stratapool_residency residency;
    /**
     * The device that it is on, or -1 for host memory.
     */
    int device;
    /**
     * Zeros, where later versions can add facts.
     */
    uint64_t unused[4];
} stratapool_allocation;

/**
 * What is held of one kind of memory. While no other thread uses the pool,
 * live + padding + pending + cached = reserved.
 */
typedef struct stratapool_usage {
    /**
     * Allocated now, counted as requested.
     */
    uint64_t live_bytes;
    /**
     * What rounding adds to the live bytes.
     */
    uint64_t padding_bytes;
    /**
     * Freed, but queued work or a graph can still touch it.
     */
    uint64_t pending_bytes;
    /**
     * Ready for reuse.
     */
    uint64_t cached_bytes;
    /**
     * What the pool really holds of the driver's or the system's memory.
     */
    uint64_t reserved_bytes;
    /**
     * The most that was live at once.
     */
    uint64_t peak_live_bytes;
    /**
     * The most that was reserved at once.
     */
    uint64_t peak_reserved_bytes;
    /**
     * The sum of all requests ever served.
     */
    uint64_t total_requested_bytes;
    /**
     * The limit on reserved bytes, or `UINT64_MAX` for none.
     */
    uint64_t limit_bytes;
    /**
     * Zeros, where later versions can add figures.
     */
    uint64_t unused[7];
} stratapool_usage;

/**
 * What is held of each kind of memory.
 */
typedef struct stratapool_statistics {
    /**
     * Ordinary host memory, which belongs to no device.
     */
    struct stratapool_usage pageable;
    /**
     * Page-locked host memory.
     */
    struct stratapool_usage pinned;
    /**
     * The GPU's memory.
     */
    struct stratapool_usage device;
    /**
     * Zeros, where a later version can add a kind of memory.
     */
    uint64_t unused[16];
} stratapool_statistics;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

/**
 * Allocates device memory in the order of `stream`, as `cudaMallocAsync` does, aligned to 512.
 *
 * `*pointer` becomes null on failure, and for a size of 0, which always succeeds.
 *
 * # Safety
 *
 * `pointer` is null or can be written. `stream` is a default stream, or a live one of the device's
 * primary context.
 */
enum stratapool_status stratapool_alloc_device(void **pointer,
                                               size_t size,
                                               int device,
                                               stratapool_stream stream);

/**
 * Allocates pinned host memory, aligned to 256. It counts towards the pool of `device`, and every
 * device can use it.
 *
 * # Safety
 *
 * `pointer` is null or can be written.
 */
enum stratapool_status stratapool_alloc_pinned(void **pointer, size_t size, int device);

/**
 * Allocates ordinary host memory, aligned to 256. It needs no driver.
 *
 * # Safety
 *
 * `pointer` is null or can be written.
 */
enum stratapool_status stratapool_alloc_pageable(void **pointer, size_t size);

/**
 * Frees device memory in the order of `stream`, as `cudaFreeAsync` does. It never waits.
 *
 * Work on the block in any other stream must be ordered before this point of `stream`, or recorded.
 * The stream that the block was allocated on may have been destroyed. A null pointer is ignored.
 *
 * # Safety
 *
 * `stream` is alive. A default stream means that of the block's device.
 */
enum stratapool_status stratapool_free_device(void *pointer, stratapool_stream stream);

/**
 * Frees pinned or pageable memory. It never waits, so a transfer that may still be running must have
 * been recorded. A null pointer is ignored.
 */
enum stratapool_status stratapool_free_host(void *pointer);

/**
 * Keeps a block from reuse until the work that `stream` has queued so far has run, or until the graph
 * that it is capturing is gone. Call it after queuing the work. It orders nothing.
 *
 * `pointer` is the start of a block. A null pointer and pageable memory are ignored.
 *
 * # Safety
 *
 * `stream` is alive during the call. A default stream means that of the block's device.
 */
enum stratapool_status stratapool_record_stream(const void *pointer,
                                                stratapool_stream stream);

/**
 * Like `stratapool_record_stream`, but covers all that `stream` queues until the block is freed, as
 * PyTorch's `record_stream` does.
 *
 * # Safety
 *
 * `stream` stays alive until the block is freed.
 */
enum stratapool_status stratapool_record_stream_until_free(const void *pointer,
                                                           stratapool_stream stream);

/**
 * Describes the live block that holds `address`, anywhere inside it. The time is logarithmic in
 * the number of live blocks.
 *
 * # Safety
 *
 * `allocation` is null or can be written.
 */
enum stratapool_status stratapool_locate(const void *address,
                                         struct stratapool_allocation *allocation);

/**
 * Gives the figures of one device's pool, or with `STRATAPOOL_ALL_DEVICES` their sums. Those of a
 * device that has not been used are zero. It never starts the driver.
 *
 * # Safety
 *
 * `stats` is null or can be written.
 */
enum stratapool_status stratapool_stats(int device, struct stratapool_statistics *stats);

/**
 * Writes a report for people of what is where, as `snprintf` would: at most `capacity` bytes, the
 * last of them a NUL. `*length`, unless that is null, becomes the whole text's length without its NUL.
 *
 * # Safety
 *
 * `text` has room for `capacity` bytes. It may be null if that is 0.
 */
enum stratapool_status stratapool_report(char *text,
                                         size_t capacity,
                                         size_t *length);

/**
 * Returns all idle memory to the driver and the system. `*released_bytes`, unless that is null,
 * becomes how much. Queued work gets 50 ms to finish, so to get everything back, synchronise first.
 *
 * # Safety
 *
 * `released_bytes` is null or can be written.
 */
enum stratapool_status stratapool_trim(size_t *released_bytes);

/**
 * Starts the driver and counts its devices, without making a context on any. `*count` becomes 0 on
 * failure.
 *
 * # Safety
 *
 * `count` is null or can be written.
 */
enum stratapool_status stratapool_device_count(int *count);

/**
 * Says why this thread's latest failed call failed, or is empty if none has. It is never null, and
 * lasts until the thread's next failure.
 */
const char *stratapool_last_error(void);

/**
 * The library's version, such as "0.1.0".
 */
const char *stratapool_version(void);

/**
 * Lets up to this much host memory stand in for each device's. A request that would fail gets that, and its
 * kernels and copies run at the speed of the bus. Call it before the first allocation of device or pinned
 * memory.
 */
enum stratapool_status stratapool_set_overflow_limit(size_t bytes);

/**
 * What the overflow of one device holds, or that of `STRATAPOOL_ALL_DEVICES`.
 *
 * # Safety
 *
 * `usage` is null or can be written.
 */
enum stratapool_status stratapool_overflow_usage(int device, struct stratapool_usage *usage);

/**
 * Makes an empty block of device memory that `stratapool_resize` can grow to `max_size`. It is freed with
 * `stratapool_free_device`. `*pointer` becomes null on failure, and for a `max_size` of 0.
 *
 * # Safety
 *
 * As for `stratapool_alloc_device`.
 */
enum stratapool_status stratapool_alloc_growable(void **pointer,
                                                 size_t max_size,
                                                 int device,
                                                 stratapool_stream stream);

/**
 * Changes the size of a growable block, in the order of the stream that allocated it. Its address stays, and
 * new bytes are zeros. After a failure it is as it was: past its maximum, the status is `CONFIG`.
 *
 * # Safety
 *
 * That stream still exists, and no other call names the block meanwhile.
 */
enum stratapool_status stratapool_resize(void *pointer,
                                         size_t size);

/**
 * Until `stratapool_partition_leave`, the device memory that `stream` allocates comes from the partition with
 * this name, which has pages of its own. Calls can be nested, and the latest counts.
 *
 * # Safety
 *
 * `name` is null or ends with a zero. `stream` is as for `stratapool_alloc_device`.
 */
enum stratapool_status stratapool_partition_enter(const char *name,
                                                  int device,
                                                  stratapool_stream stream);

/**
 * Undoes one call of `stratapool_partition_enter` that had the same arguments.
 *
 * # Safety
 *
 * `name` is null or ends with a zero.
 */
enum stratapool_status stratapool_partition_leave(const char *name,
                                                  int device,
                                                  stratapool_stream stream);

/**
 * Waits for the device, copies a partition's contents to pinned memory, and gives its device memory back to
 * the driver. Until it wakes, to allocate in it fails with `ASLEEP`, and **no work may use its blocks**.
 *
 * # Safety
 *
 * `name` is null or ends with a zero.
 */
enum stratapool_status stratapool_partition_sleep(const char *name,
                                                  int device);

/**
 * The same with no copy: its blocks wake as zeros.
 *
 * # Safety
 *
 * `name` is null or ends with a zero.
 */
enum stratapool_status stratapool_partition_discard(const char *name, int device);

/**
 * Gets a partition's memory again, at the same addresses, and returns once its contents are there. After a
 * failure it still sleeps, and has lost nothing.
 *
 * # Safety
 *
 * `name` is null or ends with a zero.
 */
enum stratapool_status stratapool_partition_wake(const char *name,
                                                 int device);

/**
 * What a partition holds of the device's memory, which is nothing while it sleeps.
 *
 * # Safety
 *
 * `name` is null or ends with a zero, and `usage` is null or can be written.
 */
enum stratapool_status stratapool_partition_usage(const char *name,
                                                  int device,
                                                  struct stratapool_usage *usage);

/**
 * Sets the most memory to reserve on a device, and gives back what exceeds it. `SIZE_MAX` means no limit.
 * If live blocks rule it out, the status is `CONFIG` and the old limit stays. It never starts the driver.
 */
enum stratapool_status stratapool_set_device_limit(int device,
                                                   size_t bytes);

/**
 * The same for the memory that is pinned for a device.
 */
enum stratapool_status stratapool_set_pinned_limit(int device, size_t bytes);

/**
 * Once a pool holds `1 + share` times the most that was ever live, it moves pages and makes streams wait
 * for each other rather than grow. Call it before the first allocation of device or pinned memory.
 */
enum stratapool_status stratapool_set_slack(double share);

/**
 * Has a background thread return the device and pinned memory that no request has needed for this long.
 * Call it before the first allocation of either.
 */
enum stratapool_status stratapool_set_release_after(double seconds);

/**
 * Returns a device's idle memory until at most `bytes` are reserved, or as near as can be.
 * `*released_bytes`, unless that is null, becomes how much.
 *
 * # Safety
 *
 * `released_bytes` is null or can be written.
 */
enum stratapool_status stratapool_trim_device_to(int device, size_t bytes, size_t *released_bytes);

/**
 * The same for the memory that is pinned for a device.
 *
 * # Safety
 *
 * `released_bytes` is null or can be written.
 */
enum stratapool_status stratapool_trim_pinned_to(int device, size_t bytes, size_t *released_bytes);

/**
 * Sets the peaks of live and reserved bytes to what they are now, in every pool.
 */
enum stratapool_status stratapool_reset_peaks(void);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* STRATAPOOL_H */
