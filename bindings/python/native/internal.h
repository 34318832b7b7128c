// What the C library exports for this package alone. Its source has the contracts: see
// frameworks.rs, private_pools.rs and sharing.rs.
#pragma once

#include "stratapool.h"

extern "C" {

decltype(stratapool_alloc_device) stratapool_framework_alloc;
stratapool_status stratapool_framework_free_when_idle(void *pointer);
stratapool_status stratapool_framework_record(void *pointer, stratapool_stream, int device);
stratapool_status stratapool_framework_open(int device);
stratapool_status stratapool_framework_empty_cache(int device);
stratapool_status stratapool_framework_release_deferred();
stratapool_status stratapool_framework_layout(int device, size_t *reserved, uint64_t *changes);
stratapool_status stratapool_framework_runs(int device,
                                            void (*visit)(void *context, size_t start, size_t end),
                                            void *context);
void stratapool_framework_capture_begins();
void stratapool_framework_capture_ended();

struct stratapool_private;
stratapool_status stratapool_private_new(stratapool_private **, int device);
void stratapool_private_delete(stratapool_private *);
stratapool_status stratapool_private_alloc(stratapool_private *, size_t size, stratapool_stream,
                                           void **pointer, size_t *new_chunk);
stratapool_status stratapool_private_free(stratapool_private *, void *pointer);
stratapool_status stratapool_private_free_later(stratapool_private *, void *pointer);
stratapool_status stratapool_private_fence(stratapool_private *);
stratapool_status stratapool_private_claim(stratapool_private *, void *pointer, size_t size);
stratapool_status stratapool_private_detach_chunk(stratapool_private *, void **chunk);

stratapool_status stratapool_framework_share(void *pointer, char handle[64], size_t *offset);
stratapool_status stratapool_framework_open_shared(const char handle[64], int device, void **);
stratapool_status stratapool_framework_close_shared(void *pointer);
}
