// Runs the rows named on the command line against one peer, and prints a JSON line for each.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <sstream>

#include "cold.h"
#include "replay.h"

// `MEMORY/WORKLOAD/THREADS` or `replay/TRACE`, as `allocators --list` prints them.
struct Row {
  explicit Row(std::string const& name) {
    std::istringstream parts(name);
    std::getline(parts, group, '/');
    std::getline(parts, workload, '/');
    parts >> threads;
    if (group != "replay" && group != "cold" && threads == 0) {
      throw std::runtime_error("no thread count in " + name);
    }
  }

  std::string group;
  std::string workload;
  size_t threads = 0;
};

template <class Allocator>
Measurement unused(Allocator& allocator, std::string const& workload, Setup setup) {
  if (workload == "pair") return replace(allocator, setup, PAIR, Streams::OnePerThread);
  if (workload == "churn") return replace(allocator, setup, CHURN, Streams::OnePerThread);
  if (workload == "shared-pair") return replace(allocator, setup, PAIR, Streams::Shared);
  if (workload == "shared-churn") return replace(allocator, setup, CHURN, Streams::Shared);
  if (workload == "per-thread-pair") {
    return replace(allocator, setup, PAIR, Streams::PerThreadDefault);
  }
  // A peer has no limit on either row.
  if (workload == "wide" || workload == "at-limit") {
    return replace(allocator, setup, WIDE, Streams::OnePerThread);
  }
  if (workload == "handoff" && setup.threads % 2 == 0) return handoff(allocator, setup);
  throw std::runtime_error("no such workload: " + workload);
}

template <class Peer>
class Runner {
 public:
  Runner(std::string const& inputs, int64_t round_ns)
      : inputs_(inputs), round_ns_(round_ns), gpu_(inputs + "/touch.ptx") {}

  Measurement measure(Row const& row) {
    Setup const setup{gpu_, row.threads, round_ns_};
    if (row.group == "device") {
      typename Peer::Device device(Start::Sized);
      return row.workload == "kernel" ? kernel(device, setup) : unused(device, row.workload, setup);
    }
    if (row.group == "pinned") {
      if (!pinned_) pinned_.emplace(Start::Sized);
      return row.workload == "upload" ? upload(*pinned_, setup)
                                      : unused(*pinned_, row.workload, setup);
    }
    if (row.group == "cold") return cold<typename Peer::Device>(gpu_, row.workload == "trim");
    if (row.group == "replay") {
      return replay<Peer>(Trace(inputs_ + "/" + row.workload + ".events"), gpu_, round_ns_);
    }
    throw std::runtime_error("no such group of rows: " + row.group);
  }

 private:
  std::string inputs_;
  int64_t round_ns_;
  Gpu gpu_;
  // Kept from row to row, since pinning gigabytes takes seconds.
  std::optional<typename Peer::Pinned> pinned_;
};

inline std::string json_string(std::string const& text) {
  std::string json = "\"";
  for (unsigned char c : text) {
    if (c == '"' || c == '\\') json += '\\';
    json += c < ' ' ? ' ' : char(c);
  }
  return json + '"';
}

inline std::string json_fields(Measurement m) {
  std::ostringstream json;
  json << std::fixed << "\"ns\":" << m.rounds[m.rounds.size() / 2]
       << ",\"fastest_ns\":" << m.rounds.front() << ",\"slowest_ns\":" << m.rounds.back()
       << ",\"operations\":" << m.operations << ",\"samples\":" << m.samples.size()
       << ",\"p50_ns\":" << percentile(m.samples, 500)
       << ",\"p99_ns\":" << percentile(m.samples, 990)
       << ",\"p999_ns\":" << percentile(m.samples, 999) << ",\"clock_ns\":" << clock_overhead_ns()
       << ",\"checksum\":" << m.checksum
       << ",\"max_ns\":" << *std::max_element(m.samples.begin(), m.samples.end());
  if (m.first_ns > 0) json << ",\"first_ns\":" << m.first_ns << ",\"held_bytes\":" << m.held_bytes;
  return json.str();
}

// `arguments` are `PEER INPUTS ROUND_MS ROW...`. A row that fails is a result like any other.
template <class Peer>
[[noreturn]] void run_rows(std::vector<std::string> const& arguments) {
  try {
    Runner<Peer> runner(arguments.at(1), std::stoll(arguments.at(2)) * 1000000);
    for (size_t i = 3; i < arguments.size(); i++) {
      std::string fields;
      try {
        fields = json_fields(runner.measure(Row(arguments[i])));
      } catch (std::exception const& error) {
        fields = "\"failed\":" + json_string(error.what());
        cudaGetLastError();
      }
      std::printf("{\"row\":%s,\"allocator\":%s,\"backend\":\"cuda\",%s}\n",
                  json_string(arguments[i]).c_str(), json_string(arguments[0]).c_str(),
                  fields.c_str());
      std::fflush(stdout);
    }
    // Unpinning block by block would take longer than the rows did.
    std::_Exit(0);
  } catch (std::exception const& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    std::_Exit(1);
  }
}
