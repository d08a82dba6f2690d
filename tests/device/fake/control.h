#pragma once

#include <cstdint>

// Loading this library gives torch two asynchronous devices, "fake:0" and "fake:1". They keep
// CUDA's rules: a stream runs its work in order and in its own time, freed memory is reused at once
// on its own stream, and only copies with pinned memory are asynchronous.
//
// Copies and fills are queued. Any other operator waits for its stream and runs on the CPU.
// The functions are C's, so that Python can call them too.
extern "C" {

/// Waits for every stream, and puts all settings and counters back.
void fake_reset();
void fake_synchronize();
void fake_seed(uint64_t seed);

/// Keeps the current stream busy for a while.
void fake_delay_compute(int milliseconds);
/// Makes each later copy between the host and a device take this long.
void fake_delay_copies(int milliseconds);
/// Stops copies between the host and a device until it is called with false, or for 20 seconds.
void fake_hold_copies(bool held);
/// How many copies between the host and a device have been begun and have not ended.
int64_t fake_pending_copies();

/// How often a thread has waited for a stream as it would with CUDA: to read a value, or for a
/// copy that was blocking or had ordinary host memory.
int64_t fake_host_waits();

/// Lets this many more pinned allocations succeed.
void fake_limit_pinning(int64_t allocations);
/// The most memory that was taken at once on a device, since the last call for it.
int64_t fake_take_peak_bytes(int device);
}
