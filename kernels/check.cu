// Checked mode's work on device memory. `Job::run` in src/backend/inspect.rs does the same on a CPU.

using u8 = unsigned char;
using u64 = unsigned long long;

constexpr u8 GUARD = 0xFB, POISON = 0xFF;
constexpr u64 SLOTS = 1024;
enum Step : u64 { PAINT, VERIFY_GUARDS, RETIRE, VERIFY_POISON };

struct Job {
    u64 address, len, front, back, holder;
};

struct Slot {
    // One more than the finding's number. It is written last.
    u64 ticket;
    Job job;
    u64 first, count;
};

// In pinned memory, so that the host reads it with no driver call.
struct Mailbox {
    u64 finished, posted;
    Slot slots[SLOTS];
};

__device__ u64 spread(u8 value) { return value * 0x0101010101010101ull; }

// Calls `word` for the aligned words of a range and `byte` for the rest, shared out among threads.
template <class Word, class Byte>
__device__ void walk(u64 start, u64 len, u64 thread, u64 threads, Word word, Byte byte) {
    u64 head = min(len, (8 - start % 8) % 8), words = (len - head) / 8;
    for (u64 i = thread; i < head; i += threads) byte(start + i);
    for (u64 i = thread; i < words; i += threads) word(start + head + 8 * i);
    for (u64 i = head + 8 * words + thread; i < len; i += threads) byte(start + i);
}

__device__ void fill(u64 start, u64 len, u8 value) {
    walk(start, len, u64(blockIdx.x) * blockDim.x + threadIdx.x, u64(gridDim.x) * blockDim.x,
         [=](u64 at) { *(u64*)at = spread(value); }, [=](u64 at) { *(u8*)at = value; });
}

// Posts the bytes that differ, and mends them so that they are found once. One thread block runs it.
__device__ void verify(Mailbox* mailbox, const Job& job, u64 start, u64 len, u8 value) {
    __shared__ u64 first, count;
    if (threadIdx.x == 0) first = ~0ull, count = 0;
    __syncthreads();
    u64 my_first = ~0ull, my_count = 0;
    auto byte = [&](u64 at) {
        if (*(u8*)at != value) *(u8*)at = value, my_first = min(my_first, at), my_count++;
    };
    auto word = [&](u64 at) {
        if (*(u64*)at == spread(value)) return;
        for (int i = 0; i < 8; i++) byte(at + i);
    };
    walk(start, len, threadIdx.x, blockDim.x, word, byte);
    if (my_count > 0) atomicMin(&first, my_first), atomicAdd(&count, my_count);
    __syncthreads();
    if (threadIdx.x == 0 && count > 0) {
        u64 number = atomicAdd(&mailbox->posted, 1);
        Slot& slot = mailbox->slots[number % SLOTS];
        slot.job = job, slot.first = first, slot.count = count;
        __threadfence_system();
        *(volatile u64*)&slot.ticket = number + 1;
    }
}

extern "C" __global__ void __launch_bounds__(512) inspect(Mailbox* mailbox, Job job, Step step) {
    u64 before = job.address - job.front, after = job.address + job.len;
    if (step == PAINT) {
        fill(before, job.front, GUARD);
        fill(after, job.back, GUARD);
    } else if (blockIdx.x == 0) {
        verify(mailbox, job, before, job.front, GUARD);
        if (step == VERIFY_POISON) verify(mailbox, job, job.address, job.len, POISON);
        verify(mailbox, job, after, job.back, GUARD);
    }
    if (step == RETIRE) fill(job.address, job.len, POISON);
    if (blockIdx.x == 0 && threadIdx.x == 0) atomicAdd(&mailbox->finished, 1);
}
