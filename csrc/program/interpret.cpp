// Splits the instances into blocks and the blocks among threads.
#include <algorithm>
#include <cstddef>
#include <cstring>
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

// How the lanes' rows of an operand or output lie. Only the scattered need a pointer for each lane.
enum class Spread : char { kScattered, kUniform, kConsecutive };

// What a block works on. Spare lanes repeat the last instance, so they compute and store the same values as
// it.
template <class T>
struct Workspace {
  T* registers;
  const T** operand_rows;  // (operands, lanes)
  T** output_rows;         // (outputs, lanes)
  const Spread *operand_spreads, *output_spreads;
  int active;  // The lanes that are not spare.
};

#define SOLVER_KERNELS "program/kernels.h"
#include "common/for_each_isa.h"

template <class T>
class Worker {
 public:
  Worker(const Code& code, const Call<T>& call, int bytes)
      : code_(code),
        call_(call),
        bytes_(bytes),
        lanes_(bytes / sizeof(T)),
        registers_(new Line[(size_t(code.registers) * bytes + sizeof(Line) - 1) / sizeof(Line)]),
        operand_rows_(call.operands.size() * lanes_),
        output_rows_(call.outputs.size() * lanes_),
        spreads_(call.operands.size() + call.outputs.size()),
        masks_(new T[spreads_.size() * lanes_]) {}

  void run(int64_t block) {
    const int64_t first = block * lanes_;
    const int active = int(std::min<int64_t>(lanes_, call_.batch * call_.count - first));
    const int64_t first_element = first / call_.count, first_member = first % call_.count;
    const bool one_element = first_member + active <= call_.count, full = active == lanes_;
    int64_t element[kWideBytes / sizeof(T)], member[kWideBytes / sizeof(T)];
    int located = 0;
    const auto locate = [&](int lanes) {
      for (int64_t lane = 0, b = first_element, k = first_member; located < lanes && lane < lanes; ++lane) {
        element[lane] = b, member[lane] = k;
        if (lane + 1 < active && ++k == call_.count) k = 0, ++b;
      }
      located = std::max(located, lanes);
    };
    Spread* spread = spreads_.data();
    for (size_t i = 0; i < call_.operands.size(); ++i, ++spread) {
      const Operand<T> operand = call_.operands[i];
      const T** rows = &operand_rows_[i * lanes_];
      const auto offset = [&](int lane) {
        return element[lane] * operand.batch_stride +
               (operand.index ? operand.index[member[lane]] : member[lane]) * operand.row_stride;
      };
      if (operand.flags) {
        locate(lanes_);
        for (int lane = 0; lane < lanes_; ++lane) mask(spread)[lane] = operand.flags[offset(lane)];
        *spread = Spread::kConsecutive, *rows = mask(spread);
        continue;
      }
      const auto one_row = [&] {
        const int64_t* rows = operand.index + first_member;
        return std::equal(rows + 1, rows + active, rows);
      };
      const bool uniform = active == 1 ||
                           (operand.row_stride == 0 && (operand.batch_stride == 0 || one_element)) ||
                           (operand.index && one_element && one_row());
      const bool consecutive =
          full && !operand.index && code_.operand_sizes[i] == 1 &&
          (call_.count == 1 || (operand.row_stride == 1 && (one_element || operand.batch_stride)));
      *spread = uniform ? Spread::kUniform : consecutive ? Spread::kConsecutive : Spread::kScattered;
      const int pointers = *spread == Spread::kScattered ? lanes_ : 1;
      locate(pointers);
      for (int lane = 0; lane < pointers; ++lane) rows[lane] = operand.data + offset(lane);
    }
    for (size_t j = 0; j < call_.outputs.size(); ++j, ++spread) {
      const auto [data, flags] = call_.outputs[j];
      const int64_t size = code_.output_sizes[j];
      *spread = flags || (full && size == 1) ? Spread::kConsecutive : Spread::kScattered;
      for (int lane = 0, end = *spread == Spread::kScattered ? lanes_ : 1; lane < end; ++lane)
        output_rows_[j * lanes_ + lane] =
            flags ? mask(spread) : data + (first + std::min(lane, active - 1)) * size;
    }
    const Workspace<T> space{reinterpret_cast<T*>(registers_.get()),
                             operand_rows_.data(),
                             output_rows_.data(),
                             spreads_.data(),
                             spreads_.data() + call_.operands.size(),
                             active};
    SOLVER_DISPATCH(run_block<T>(code_, space, bytes_));
    for (size_t j = 0; j < call_.outputs.size(); ++j)
      if (bool* flags = call_.outputs[j].flags) std::copy_n(output_rows_[j * lanes_], active, flags + first);
  }

 private:
  // The lanes of a mask as numbers.
  T* mask(const Spread* spread) const { return &masks_[(spread - spreads_.data()) * lanes_]; }

  struct alignas(64) Line {
    T values[64 / sizeof(T)];
  };

  const Code& code_;
  const Call<T>& call_;
  const int bytes_, lanes_;
  std::unique_ptr<Line[]> registers_;
  std::vector<const T*> operand_rows_;
  std::vector<T*> output_rows_;
  std::vector<Spread> spreads_;
  std::unique_ptr<T[]> masks_;
};

}  // namespace

template <class T>
void interpret(const Code& code, const Call<T>& call, int threads) {
  const int64_t total = call.batch * call.count * sizeof(T);
  if (total == 0) return;
  int64_t length = code.instructions.size();
  for (const Access& access : code.accesses) length += int64_t(access.width) * access.size;  // Searches loop.
  threads = int(std::clamp<int64_t>(total * length / kWorkPerThread, 1, std::max(threads, 1)));
  const int narrow = SOLVER_DISPATCH(narrow_bytes<T>());
  const int64_t share = total / threads;
  const int bytes = share <= narrow                                                      ? narrow
                    : share <= kMediumBytes || code.registers > kCacheBytes / kWideBytes ? kMediumBytes
                                                                                         : kWideBytes;
  const int64_t blocks = (total + bytes - 1) / bytes, chunk = std::max<int64_t>(1, blocks / (8 * threads));
  std::atomic<int64_t> next{0};
  parallel(int(std::min<int64_t>(threads, blocks)), [&](int) {
    Worker<T> worker(code, call, bytes);
    for (int64_t start; (start = next.fetch_add(chunk)) < blocks;)
      for (int64_t block = start; block < std::min(start + chunk, blocks); ++block) worker.run(block);
  });
}

template void interpret(const Code&, const Call<float>&, int);
template void interpret(const Code&, const Call<double>&, int);

}  // namespace solver::program
