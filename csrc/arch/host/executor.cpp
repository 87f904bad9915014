#include "arch/host/executor.h"

#include <algorithm>
#include <cstring>
#include <deque>
#include <numeric>
#include <random>
#include <stdexcept>
#include <utility>

#include "arch/host/fiber.h"
#include "arch/host/matrix_core.h"
#include "arch/host/sampling.h"

namespace longtail::host {

Running running;

namespace {

constexpr int kMaxThreads = 1024;
constexpr int kMaxWarpSize = 64;
constexpr int kMaxGridYZ = 65535;
constexpr std::align_val_t kSharedAlignment{128};  // one row of banks

// Why a thread handed control back.
enum class Stop { kFinished, kBarrier, kShuffle, kMmaColumnB, kMmaRowB, kMatrixFp16, kMatrixBf16 };

// Thrown on a fiber, to unwind a kernel that cannot go on.
struct Abandoned {};

// Thrown to end a block that was run only to learn whether it multiplies.
struct FirstProduct {};

struct Thread {
  Thread() : fiber([this] { serve(); }) {}

  void stop_for(Stop reason) {
    stop = reason;
    fiber.suspend();
    if (failure) throw Abandoned{};
  }

  void serve() {
    for (;;) {
      try {
        (*body)();
      } catch (const Abandoned&) {
      }
      stop = Stop::kFinished;
      fiber.suspend();
    }
  }

  static inline const std::function<void()>* body;
  static inline const char* failure;  // the launch's first fault

  Stop stop = Stop::kFinished;
  uint32_t shuffled_value;
  int shuffle_mask;
  MmaOperands mma;
  Fiber fiber;
};

// Grows to the largest block seen. Never destroyed, since its fibers never end.
std::deque<Thread>& pool = *new std::deque<Thread>;
Thread* current;

class GridRunner {
 public:
  GridRunner(const Launch& launch, Schedule schedule, const Meter* meter)
      : launch_(launch),
        order_(schedule.order),
        random_(schedule.seed),
        meter_(meter),
        logs_(launch.warp_size),
        shared_(static_cast<std::byte*>(operator new(launch.shape.shared_bytes, kSharedAlignment))) {
    while (std::ssize(pool) < launch.shape.threads) pool.emplace_back();
    for (int thread = 0; thread < launch.shape.threads; ++thread) threads_.push_back(&pool[thread]);
    Thread::body = &launch.thread_body;
    Thread::failure = nullptr;
    running.shared = {shared_, launch.shape.shared_bytes};
  }
  GridRunner(const GridRunner&) = delete;
  ~GridRunner() { operator delete(shared_, kSharedAlignment); }

  void run() {
    const Index3 grid = launch_.shape.grid;
    for (int block : turns(grid.x * grid.y * grid.z)) run_block(block);
  }

  bool multiplies(int block) {
    stops_at_product_ = true;
    try {
      run_block(block);
    } catch (const FirstProduct&) {
      unwind("stopped at its first product");
      return true;
    }
    return false;
  }

  void run_block(int block) {
    const Index3 grid = launch_.shape.grid;
    running.block = {block % grid.x, block / grid.x % grid.y, block / grid.x / grid.y};
    block_is_busy_ = false;
    // All ones is NaN in fp16 and in fp32.
    std::memset(shared_, 0xff, launch_.shape.shared_bytes);
    for (;;) {
      const int warps = launch_.shape.threads / launch_.warp_size;
      int finished = 0;
      for (int warp : turns(warps)) finished += run_warp(warp) == Stop::kFinished;
      if (finished == warps) return;
      if (finished) fail("some warps ended while others wait at a barrier");
    }
  }

 private:
  // Runs a warp to its next barrier or its end.
  Stop run_warp(int warp) {
    const int first = warp * launch_.warp_size;
    const std::span<Thread*> lanes(&threads_[first], launch_.warp_size);
    const std::vector<int> lane_turns = turns(launch_.warp_size);
    for (;;) {
      running.dot_products = 0;
      for (int lane : lane_turns) {
        running.thread = first + lane;
        running.access_log = meter_ ? &logs_[lane] : nullptr;
        resume(lanes[lane]);
        if (Thread::failure) fail(Thread::failure);
      }
      if (meter_) count_warp_accesses(logs_, *meter_);
      count_products(&Traffic::dot_instructions, running.dot_products / launch_.warp_size);
      const Stop stop = lanes[0]->stop;
      for (const Thread* lane : lanes) {
        if (lane->stop != stop) fail("a warp's lanes diverged at a barrier, shuffle or mma");
      }
      switch (stop) {
        case Stop::kShuffle: exchange(lanes); break;
        case Stop::kMmaColumnB: multiply(mma884::BOrder::kColumn, lanes); break;
        case Stop::kMmaRowB: multiply(mma884::BOrder::kRow, lanes); break;
        case Stop::kMatrixFp16: multiply_matrices(false, lanes); break;
        case Stop::kMatrixBf16: multiply_matrices(true, lanes); break;
        default: return stop;
      }
    }
  }

  void exchange(std::span<Thread*> lanes) {
    uint32_t offered[kMaxWarpSize];
    for (size_t lane = 0; lane < lanes.size(); ++lane) offered[lane] = lanes[lane]->shuffled_value;
    for (size_t lane = 0; lane < lanes.size(); ++lane) {
      const size_t source = lane ^ lanes[lane]->shuffle_mask;
      if (source >= lanes.size()) fail("shuffle from outside the warp");
      lanes[lane]->shuffled_value = offered[source];
    }
  }

  void multiply(mma884::BOrder order, std::span<Thread*> lanes) {
    if (lanes.size() != mma884::kLanes) fail("mma.m8n8k4 needs a warp of 32 lanes");
    MmaOperands operands[mma884::kLanes];
    for (int lane = 0; lane < mma884::kLanes; ++lane) operands[lane] = lanes[lane]->mma;
    multiply_accumulate(order, operands);
    count_products(&Traffic::mma_instructions, 1);
  }

  void multiply_matrices(bool is_bfloat16, std::span<Thread*> lanes) {
    if (lanes.size() != mma16::kLanes || matrix_cores.of_chip == mma16::Instruction::kNone) {
      fail("this chip has no matrix instruction");
    }
    MmaOperands operands[mma16::kLanes];
    for (int lane = 0; lane < mma16::kLanes; ++lane) operands[lane] = lanes[lane]->mma;
    accumulate_matrices(is_bfloat16, operands);
    count_products(&Traffic::mma_instructions, 1);
  }

  void count_products(int64_t Traffic::*counter, int64_t instructions) {
    if (stops_at_product_ && instructions) throw FirstProduct{};
    if (!meter_ || !instructions) return;
    meter_->traffic.*counter += instructions;
    meter_->traffic.busy_blocks += !std::exchange(block_is_busy_, true);
  }

  std::vector<int> turns(int count) {
    std::vector<int> indices(count);
    std::iota(indices.begin(), indices.end(), 0);
    if (order_ == Order::kReverse) std::ranges::reverse(indices);
    if (order_ == Order::kShuffled) std::ranges::shuffle(indices, random_);
    return indices;
  }

  static void resume(Thread* thread) {
    current = thread;
    thread->fiber.resume();
  }

  // Ends the waiting threads, so the next launch finds them idle.
  void unwind(const char* reason) {
    Thread::failure = reason;
    for (Thread* thread : threads_) {
      if (thread->stop != Stop::kFinished) resume(thread);
    }
  }

  [[noreturn]] void fail(const char* reason) {
    unwind(reason);
    const Index3 block = running.block;
    throw std::runtime_error(launch_.name + ": " + reason + ", in block (" +
                             std::to_string(block.x) + ", " + std::to_string(block.y) + ", " +
                             std::to_string(block.z) + ")");
  }

  const Launch& launch_;
  Order order_;
  std::mt19937 random_;
  const Meter* meter_;
  bool block_is_busy_;
  bool stops_at_product_ = false;
  std::vector<std::vector<Access>> logs_;
  std::vector<Thread*> threads_;
  std::byte* shared_;
};

bool is_launchable(const Launch& launch) {
  const auto& [grid, threads, shared_bytes] = launch.shape;
  return std::min({grid.x, grid.y, grid.z, threads}) > 0 && std::max(grid.y, grid.z) <= kMaxGridYZ &&
         threads <= kMaxThreads && launch.warp_size <= kMaxWarpSize &&
         threads % launch.warp_size == 0 && shared_bytes <= kMaxSharedBytes;
}

const Launch& checked(const Launch& launch) {
  if (!is_launchable(launch)) throw std::runtime_error(launch.name + ": invalid launch shape");
  return launch;
}

}  // namespace

void execute(const Launch& launch, Schedule schedule, const Meter* meter) {
  GridRunner(checked(launch), schedule, meter).run();
}

void count_block(const Launch& launch, int block, const Meter& meter) {
  GridRunner(checked(launch), {}, &meter).run_block(block);
}

bool block_multiplies(const Launch& launch, int block) {
  return GridRunner(checked(launch), {}, nullptr).multiplies(block);
}

void fault(const char* reason) {
  Thread::failure = reason;
  throw Abandoned{};
}

void wait_at_barrier() { current->stop_for(Stop::kBarrier); }

uint32_t shuffle_xor(uint32_t value, int lane_mask) {
  Thread* const thread = current;
  thread->shuffled_value = value;
  thread->shuffle_mask = lane_mask;
  thread->stop_for(Stop::kShuffle);
  return thread->shuffled_value;
}

void mma_m8n8k4(mma884::BOrder order, MmaOperands operands) {
  current->mma = operands;
  current->stop_for(order == mma884::BOrder::kColumn ? Stop::kMmaColumnB : Stop::kMmaRowB);
}

void multiply_matrices(bool is_bfloat16, MmaOperands operands) {
  current->mma = operands;
  current->stop_for(is_bfloat16 ? Stop::kMatrixBf16 : Stop::kMatrixFp16);
}

}  // namespace longtail::host
