// Rounds, barriers and percentiles. ../allocators/timing.rs is its twin: change both or neither.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <exception>
#include <mutex>
#include <stdexcept>
#include <thread>
#include <vector>

constexpr size_t ROUNDS = 5;
constexpr size_t ROUND_OPERATIONS = 1000000;
constexpr size_t WARM_UP_OPERATIONS = 80000;
constexpr size_t SAMPLES_PER_THREAD = 40000;

inline int64_t now_ns() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// A pass ends at whichever of the two comes first.
struct Bound {
  size_t operations;
  int64_t ns;
};

// The probe of a throughput pass: it reads no clock.
struct Untimed {
  template <class Operation>
  void operator()(Operation operation) {
    operation();
  }
};

// The probe of the percentile pass.
struct Sampler {
  // Written up front, so that no page fault falls in the pass.
  explicit Sampler(size_t capacity) : ns(capacity, 1) { ns.clear(); }

  template <class Operation>
  void operator()(Operation operation) {
    int64_t const start = now_ns();
    operation();
    ns.push_back(now_ns() - start);
  }

  std::vector<int64_t> ns;
};

// Calls `operation` on `steps`, over and over, and returns how many times. The clock is read after
// every 3% or so of the work: often enough for a slow allocator, and too seldom to tax a fast one.
template <class Steps, class Operation>
size_t repeat(Steps const& steps, Bound bound, Operation operation) {
  int64_t const deadline = now_ns() + bound.ns;
  size_t done = 0;
  do {
    size_t const first = done % steps.size();
    size_t const batch = std::min({done / 32 + 4, steps.size() - first, bound.operations - done});
    for (size_t i = first; i < first + batch; i++) operation(steps[i]);
    done += batch;
  } while (done < bound.operations && now_ns() < deadline);
  return done;
}

// The threads of one row. They spin: waking from a sleep would stagger their starts.
class Team {
 public:
  explicit Team(size_t threads) : threads_(threads) {}

  template <class Ready>
  void wait_until(Ready ready) const {
    for (size_t spins = 0; !ready(); spins++) {
      if (failed_.load(std::memory_order_relaxed)) throw std::runtime_error("a thread failed");
      if (spins > 1000) std::this_thread::yield();
    }
  }

  void barrier() {
    size_t const everyone = (arrivals_.fetch_add(1) / threads_ + 1) * threads_;
    wait_until([&] { return arrivals_.load() >= everyone; });
  }

  // Held for untimed work that would take far longer if the threads contended.
  std::mutex turn;

  // Releases the waiting threads. True for the first caller, whose error is the cause.
  bool fail() { return !failed_.exchange(true); }

 private:
  size_t threads_;
  std::atomic<size_t> arrivals_{0};
  std::atomic<bool> failed_{false};
};

struct Round {
  int64_t ns = 0;
  size_t operations = 0;
};

// What one thread measured.
struct Timings {
  std::vector<Round> rounds;
  std::vector<int64_t> samples;
};

// One thread's part of a row. `pass(bound, probe)` returns how many operations it made.
template <class Pass>
Timings time_passes(Team& team, int64_t round_ns, Pass pass) {
  Timings timings;
  Untimed untimed;
  Sampler sampler(SAMPLES_PER_THREAD);
  team.barrier();
  pass(Bound{WARM_UP_OPERATIONS, 2 * round_ns}, untimed);
  for (size_t round = 0; round < ROUNDS; round++) {
    team.barrier();
    int64_t const start = now_ns();
    size_t const operations = pass(Bound{ROUND_OPERATIONS, round_ns}, untimed);
    timings.rounds.push_back({now_ns() - start, operations});
  }
  team.barrier();
  pass(Bound{SAMPLES_PER_THREAD, 2 * round_ns}, sampler);
  team.barrier();
  timings.samples = std::move(sampler.ns);
  return timings;
}

// Runs `work(team, index)` on each of `threads` new threads, and rethrows the first failure.
template <class Work>
std::vector<Timings> on_threads(size_t threads, Work work) {
  Team team(threads);
  std::vector<Timings> timings(threads);
  std::exception_ptr cause;
  std::vector<std::thread> running;
  for (size_t index = 0; index < threads; index++) {
    running.emplace_back([&, index] {
      try {
        timings[index] = work(team, index);
      } catch (...) {
        if (team.fail()) cause = std::current_exception();
      }
    });
  }
  for (auto& thread : running) thread.join();
  if (cause) std::rethrow_exception(cause);
  return timings;
}

struct Measurement {
  // Each round's time per operation per thread, in ascending order.
  std::vector<double> rounds;
  size_t operations = 0;
  std::vector<int64_t> samples;
  uint32_t checksum = 0;
  // For a trace: its first pass, and the device memory that the allocator held after that.
  double first_ns = 0;
  size_t held_bytes = 0;
};

// A round's figure is all threads' time over all threads' operations, so that an unfair lock does
// not pass for a fast one.
inline Measurement merge(std::vector<Timings> const& threads, uint32_t checksum) {
  Measurement merged;
  merged.checksum = checksum;
  for (size_t round = 0; round < threads[0].rounds.size(); round++) {
    Round total;
    for (auto const& thread : threads) {
      total.ns += thread.rounds[round].ns;
      total.operations += thread.rounds[round].operations;
    }
    merged.rounds.push_back(double(total.ns) / total.operations);
    merged.operations += total.operations;
  }
  std::sort(merged.rounds.begin(), merged.rounds.end());
  for (auto const& thread : threads) {
    merged.samples.insert(merged.samples.end(), thread.samples.begin(), thread.samples.end());
  }
  return merged;
}

inline int64_t percentile(std::vector<int64_t>& samples, size_t per_mille) {
  auto const nth = samples.begin() + samples.size() * per_mille / 1000;
  std::nth_element(samples.begin(), nth, samples.end());
  return *nth;
}

// What the percentile pass reports for an operation that does nothing.
inline int64_t clock_overhead_ns() {
  Sampler sampler(1000);
  for (size_t i = 0; i < 1000; i++) sampler([] {});
  return percentile(sampler.ns, 500);
}
