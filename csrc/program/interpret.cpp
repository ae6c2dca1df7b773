// Splits the instances into blocks and the blocks among threads.
#include <algorithm>
#include <cstddef>
#include <limits>
#include <memory>
#include <type_traits>

#include "common/isa.h"
#include "common/parallel.h"
#include "program/code.h"

namespace solver::program {
namespace {

// Bytes a register. Wide blocks spend less on decoding, and win until they outgrow the second-level cache.
constexpr int kWideBytes = 256, kMediumBytes = 128, kCacheBytes = 512 << 10;
// Instructions times bytes of lanes that pay for waking a thread: about 20 microseconds.
constexpr int64_t kWorkPerThread = 1 << 20;

constexpr double factorial(int n) { return n < 2 ? 1 : n * factorial(n - 1); }

// What a block works on. Spare lanes repeat the last instance, so they compute and store the same values as
// it.
template <class T>
struct Workspace {
  T* registers;
  const T** operand_rows;  // (operands, lanes)
  T** output_rows;         // (outputs, lanes)
  char* uniform;           // Whether all lanes share their row of an operand.
  int active;              // The lanes that are not spare.
};

#define SOLVER_KERNELS "program/kernels.h"
#include "common/for_each_isa.h"

template <class T>
class Worker {
 public:
  Worker(const Code& code, const Launch<T>& launch, int bytes)
      : code_(code),
        launch_(launch),
        bytes_(bytes),
        lanes_(bytes / sizeof(T)),
        registers_(new Line[(size_t(code.registers) * bytes + sizeof(Line) - 1) / sizeof(Line)]),
        operand_rows_(launch.operands.size() * lanes_),
        output_rows_(launch.outputs.size() * lanes_),
        uniform_(launch.operands.size()) {}

  void run(int64_t block) {
    const int64_t first = block * lanes_;
    const int active = int(std::min<int64_t>(lanes_, launch_.batch * launch_.count - first));
    int64_t element[kWideBytes / sizeof(T)], member[kWideBytes / sizeof(T)];
    for (int64_t lane = 0, b = first / launch_.count, k = first % launch_.count; lane < lanes_; ++lane) {
      element[lane] = b, member[lane] = k;
      if (lane + 1 < active && ++k == launch_.count) k = 0, ++b;
    }
    for (size_t i = 0; i < launch_.operands.size(); ++i) {
      const Operand<T> operand = launch_.operands[i];
      const T** rows = &operand_rows_[i * lanes_];
      uniform_[i] = active == 1 || (operand.row_stride == 0 &&
                                    (operand.batch_stride == 0 || element[0] == element[lanes_ - 1]));
      for (int lane = 0, end = uniform_[i] ? 1 : lanes_; lane < end; ++lane)
        rows[lane] = operand.data + element[lane] * operand.batch_stride +
                     (operand.index ? operand.index[member[lane]] : member[lane]) * operand.row_stride;
    }
    for (size_t j = 0; j < launch_.outputs.size(); ++j)
      for (int lane = 0; lane < lanes_; ++lane)
        output_rows_[j * lanes_ + lane] =
            launch_.outputs[j] + (first + std::min(lane, active - 1)) * code_.output_sizes[j];
    const Workspace<T> space{reinterpret_cast<T*>(registers_.get()), operand_rows_.data(),
                             output_rows_.data(), uniform_.data(), active};
    SOLVER_DISPATCH(run_block<T>(code_, space, bytes_));
  }

 private:
  struct alignas(64) Line {
    T values[64 / sizeof(T)];
  };

  const Code& code_;
  const Launch<T>& launch_;
  const int bytes_, lanes_;
  std::unique_ptr<Line[]> registers_;
  std::vector<const T*> operand_rows_;
  std::vector<T*> output_rows_;
  std::vector<char> uniform_;
};

}  // namespace

template <class T>
void interpret(const Code& code, const Launch<T>& launch, int threads) {
  const int64_t total = launch.batch * launch.count * sizeof(T);
  if (total == 0) return;
  threads =
      int(std::clamp<int64_t>(total * code.instructions.size() / kWorkPerThread, 1, std::max(threads, 1)));
  const int narrow = SOLVER_DISPATCH(narrow_bytes<T>());
  const int64_t share = total / threads;
  const int bytes = share <= narrow                                                      ? narrow
                    : share <= kMediumBytes || code.registers > kCacheBytes / kWideBytes ? kMediumBytes
                                                                                         : kWideBytes;
  const int64_t blocks = (total + bytes - 1) / bytes, chunk = std::max<int64_t>(1, blocks / (8 * threads));
  std::atomic<int64_t> next{0};
  parallel(int(std::min<int64_t>(threads, blocks)), [&](int) {
    Worker<T> worker(code, launch, bytes);
    for (int64_t start; (start = next.fetch_add(chunk)) < blocks;)
      for (int64_t block = start; block < std::min(start + chunk, blocks); ++block) worker.run(block);
  });
}

template void interpret(const Code&, const Launch<float>&, int);
template void interpret(const Code&, const Launch<double>&, int);

}  // namespace solver::program
