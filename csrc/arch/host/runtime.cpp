#include "arch/host/runtime.h"

#include <cstdio>
#include <map>
#include <mutex>

#include "arch/host/matrix_core.h"
#include "arch/host/sampling.h"

namespace longtail::host {
namespace {

// Mirrored by _Tally in tools/kernels/executor.py.
struct Tally {
  int64_t launches = 0;
  Traffic traffic{};
  // Both of a recorded launch too.
  LaunchShape last_shape{};
  char last_variant[64]{};
};

struct Runtime {
  // A launch is named "kernel" or "kernel:variant". A kernel's variants share a tally.
  Tally& tally_of(const Launch& launch) {
    return tallies[launch.name.substr(0, launch.name.find(':'))];
  }

  void run(const Launch& launch) {
    Tally& tally = tally_of(launch);
    ++tally.launches;
    const Meter meter{tally.traffic, watched};
    execute(launch, schedule, counts_traffic ? &meter : nullptr);
  }

  std::mutex mutex;
  Schedule schedule;
  bool counts_traffic = false;
  std::vector<std::span<const std::byte>> watched;
  std::map<std::string, Tally> tallies;

  bool is_recording = false;
  std::vector<Launch> recorded;
  std::vector<std::any> kept;
  std::string fault_message;
};

// Never destroyed: it can hold tensors, which must not be freed after torch is gone.
Runtime& runtime = *new Runtime;

// Returns null, or the message of a fault.
template <class Action>
const char* fault_of(Action action) {
  const std::lock_guard lock(runtime.mutex);
  try {
    action();
  } catch (const std::exception& error) {
    runtime.fault_message = error.what();
    return runtime.fault_message.c_str();
  }
  return nullptr;
}

}  // namespace

void submit(Launch launch) {
  const std::lock_guard lock(runtime.mutex);
  Tally& tally = runtime.tally_of(launch);
  tally.last_shape = launch.shape;
  if (const size_t colon = launch.name.find(':'); colon != std::string::npos) {
    std::snprintf(tally.last_variant, sizeof(tally.last_variant), "%s", &launch.name[colon + 1]);
  }
  if (runtime.is_recording) {
    runtime.recorded.push_back(std::move(launch));
  } else {
    runtime.run(launch);
  }
}

void keep_for_replay(const std::any& resource) {
  const std::lock_guard lock(runtime.mutex);
  if (runtime.is_recording) runtime.kept.push_back(resource);
}

// Controls for tests and benchmarks, called by tools/kernels/executor.py.
#pragma GCC visibility push(default)
extern "C" {

// Also clears the tallies and the watched memory.
void longtail_executor_configure(Order order, unsigned seed, bool counts_traffic) {
  const std::lock_guard lock(runtime.mutex);
  runtime.schedule = {order, seed};
  runtime.counts_traffic = counts_traffic;
  runtime.tallies.clear();
  runtime.watched.clear();
}

void longtail_executor_set_matrix_cores(mma16::Instruction of_chip, mma16::Instruction compiled_for) {
  const std::lock_guard lock(runtime.mutex);
  matrix_cores = {of_chip, compiled_for};
}

void longtail_executor_watch(const std::byte* begin, size_t bytes) {
  const std::lock_guard lock(runtime.mutex);
  runtime.watched.emplace_back(begin, bytes);
}

void longtail_executor_tally(const char* kernel, Tally* tally) {
  const std::lock_guard lock(runtime.mutex);
  *tally = runtime.tallies[kernel];
}

// Starting a recording drops the previous one.
void longtail_executor_set_recording(bool is_recording) {
  const std::lock_guard lock(runtime.mutex);
  runtime.is_recording = is_recording;
  if (is_recording) {
    runtime.recorded.clear();
    runtime.kept.clear();
  }
}

// The name of a recorded launch, or null past the last.
const char* longtail_executor_recorded(size_t index, LaunchShape* shape) {
  const std::lock_guard lock(runtime.mutex);
  if (index >= runtime.recorded.size()) return nullptr;
  *shape = runtime.recorded[index].shape;
  return runtime.recorded[index].name.c_str();
}

// Runs the recorded launches with their recorded arguments.
const char* longtail_executor_replay() {
  return fault_of([] {
    for (const Launch& launch : runtime.recorded) runtime.run(launch);
  });
}

const char* longtail_executor_count_block(size_t index, int block, Traffic* traffic) {
  return fault_of(
      [=] { count_block(runtime.recorded.at(index), block, {*traffic, runtime.watched}); });
}

const char* longtail_executor_block_multiplies(size_t index, int block, bool* multiplies) {
  return fault_of([=] { *multiplies = block_multiplies(runtime.recorded.at(index), block); });
}

}  // extern "C"
#pragma GCC visibility pop

}  // namespace longtail::host
