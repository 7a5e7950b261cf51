// Runs a grid on one host thread. Each CUDA thread is a coroutine that yields where it must wait.
#include <ucontext.h>

#include "shim.h"

Index threadIdx, blockIdx, gridDim;

namespace {

typedef bool (*Entry)(const Argument*, size_t);
enum Outcome { DONE, WRONG_ARGUMENTS, DEADLOCK };
constexpr unsigned MOST_THREADS = 1024, WARP = 32, STACK_BYTES = 1 << 16;

struct Barrier { unsigned arrived, generation; };
struct Thread {
    ucontext_t context;
    const Barrier* awaited;
    unsigned generation, offered[2];
    bool finished;
    alignas(16) char stack[STACK_BYTES];
};

Thread threads[MOST_THREADS];
Barrier block_barrier, warp_barriers[MOST_THREADS / WARP];
ucontext_t scheduler;
unsigned thread_count;
Entry entry;
const Argument* arguments;
size_t argument_count;
bool arguments_fit;

void wait_at(Barrier& barrier, unsigned expected) {
    Thread& thread = threads[threadIdx.x];
    thread.awaited = &barrier;
    thread.generation = barrier.generation;
    if (++barrier.arrived == expected) barrier = {0, barrier.generation + 1};
    else swapcontext(&thread.context, &scheduler);
}

void run_thread() {
    arguments_fit = entry(arguments, argument_count);
    threads[threadIdx.x].finished = true;
}

bool can_run(const Thread& thread) {
    return !thread.finished && (!thread.awaited || thread.awaited->generation != thread.generation);
}

// A warp runs as far as it can before the next one starts, which exposes a missing barrier.
bool run_warp(unsigned warp) {
    for (bool moved = false;; moved = true) {
        unsigned resumed = 0;
        for (threadIdx.x = warp * WARP; threadIdx.x < (warp + 1) * WARP; ++threadIdx.x) {
            if (!can_run(threads[threadIdx.x])) continue;
            swapcontext(&scheduler, &threads[threadIdx.x].context);
            ++resumed;
        }
        if (!resumed) return moved;
    }
}

bool run_block(bool backwards) {
    unsigned warps = thread_count / WARP;
    block_barrier = {};
    for (Barrier& barrier : warp_barriers) barrier = {};
    for (unsigned i = 0; i < thread_count; ++i) {
        Thread& thread = threads[i];
        thread.awaited = nullptr;
        thread.finished = false;
        getcontext(&thread.context);
        thread.context.uc_stack.ss_sp = thread.stack;
        thread.context.uc_stack.ss_size = STACK_BYTES;
        thread.context.uc_link = &scheduler;
        makecontext(&thread.context, run_thread, 0);
    }
    for (bool moved = true; moved;) {
        moved = false;
        for (unsigned i = 0; i < warps; ++i) moved |= run_warp(backwards ? warps - 1 - i : i);
    }
    for (unsigned i = 0; i < thread_count; ++i) {
        if (!threads[i].finished) return false;
    }
    return true;
}

}  // namespace

void __syncthreads() { wait_at(block_barrier, thread_count); }

unsigned exchange_in_warp(unsigned value, unsigned distance) {
    Barrier& barrier = warp_barriers[threadIdx.x / WARP];
    // A lane may offer its next value before its partner has read this one.
    unsigned turn = barrier.generation % 2;
    threads[threadIdx.x].offered[turn] = value;
    wait_at(barrier, WARP);
    return threads[threadIdx.x ^ distance].offered[turn];
}

extern "C" int run_grid(
    Entry kernel, unsigned blocks, unsigned block_size, const Argument* given, size_t count
) {
    static bool backwards;
    entry = kernel, arguments = given, argument_count = count;
    gridDim.x = blocks, thread_count = block_size;
    for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
        if (!run_block(backwards = !backwards)) return DEADLOCK;
        if (!arguments_fit) return WRONG_ARGUMENTS;
    }
    return DONE;
}
