// Splits the instances into blocks and the blocks among threads.
#include <algorithm>
#include <cstddef>
#include <cstring>
#include <limits>
#include <memory>
#include <type_traits>
#include <utility>

#include "common/isa.h"
#include "common/parallel.h"
#include "program/code.h"

namespace solver::program {
namespace {

// Bytes a register. Wide blocks spend less on decoding, and win until they outgrow the second-level cache.
constexpr int kWideBytes = 256, kMediumBytes = 128, kCacheBytes = 512 << 10;
// A short program, such as a sum of two vectors, would spend most of its time on finding each block's rows.
constexpr int kWidestBytes = 1024, kShortProgram = 64;
// Instructions times bytes of lanes that pay for waking a thread: about 20 microseconds.
constexpr int64_t kWorkPerThread = 1 << 20;
// An epilogue runs at least once for each span of blocks, so that its sums do not depend on the number of
// threads. There are enough spans for all of those, and none is so long that a float32 sum loses digits.
constexpr int64_t kFewestSpans = 16, kLongestSpan = 64;

constexpr double factorial(int n) { return n < 2 ? 1 : n * factorial(n - 1); }

// How the lanes' rows of an operand or output lie.
enum class Spread : char { kScattered, kUniform, kConsecutive };

template <class T>
struct Rows {
  Spread spread = Spread::kScattered;
  int64_t size = 0;
  T* first = nullptr;
  T** each = nullptr;  // Only scattered rows have a pointer for each lane.

  // Calls work(row), with a function from a lane to its row.
  template <class Work>
  __attribute__((always_inline)) void visit(Work&& work) const {
    if (spread == Spread::kScattered) return work([each = each](int lane) { return each[lane]; });
    work([first = first, step = spread == Spread::kUniform ? 0 : size](int lane) {
      return first + lane * step;
    });
  }
};

// What a block works on. Spare lanes repeat the last instance, so they compute and store the same values as
// it.
template <class T>
struct Workspace {
  T* registers;
  const Rows<const T>* operands;
  const Rows<T>* outputs;
  int active;         // The lanes that are not spare.
  size_t start, end;  // The instructions to run.
};

#define SOLVER_KERNELS "program/kernels.h"
#include "common/for_each_isa.h"

// A thread's one array of this type, with whatever it held. Most of a step's programs are so short that
// allocating their memory would take as long as running them.
template <class T>
T* scratch(size_t count) {
  thread_local std::vector<T> kept;
  if (kept.size() < count) kept.resize(count);
  return kept.data();
}

template <class T>
class Worker {
 public:
  Worker(const Code& code, const Call<T>& call, const std::vector<bool>& shared, int bytes)
      : code_(code),
        call_(call),
        shared_(shared),
        bytes_(bytes),
        lanes_(bytes / sizeof(T)),
        registers_(scratch<Line>((size_t(code.registers) * bytes + sizeof(Line) - 1) / sizeof(Line))),
        masks_(scratch<T>((call.operands.size() + call.outputs.size()) * lanes_)),
        operands_(scratch<Rows<const T>>(call.operands.size())),
        outputs_(scratch<Rows<T>>(call.outputs.size())) {
    T** each = scratch<T*>((call.operands.size() + call.outputs.size()) * lanes_);
    for (size_t i = 0; i < call_.operands.size(); ++i, each += lanes_)
      operands_[i] = {Spread::kScattered, code.operand_sizes[i], nullptr, const_cast<const T**>(each)};
    for (size_t j = 0; j < call_.outputs.size(); ++j, each += lanes_)
      outputs_[j] = {Spread::kScattered, code.output_sizes[j], nullptr, each};
  }

  // An epilogue's sums end with these blocks.
  void run(int64_t begin, int64_t end) {
    for (int64_t block = begin; block < end; ++block) run(block);
    finish_sums();
  }

 private:
  struct alignas(64) Line {
    T values[64 / sizeof(T)];
  };

  void execute(size_t start, size_t end) {
    const Workspace<T> space{reinterpret_cast<T*>(registers_), operands_, outputs_, active_, start, end};
    SOLVER_DISPATCH(run_block<T>(code_, space, bytes_));
  }

  // The last block's instances get the sums of their lanes.
  void finish_sums() {
    if (code_.epilogue && std::exchange(prepared_, false))
      execute(code_.instructions.size() - code_.epilogue, code_.instructions.size());
  }

  void run(int64_t block) {
    const int64_t first = block * lanes_;
    const int active = int(std::min<int64_t>(lanes_, call_.batch * call_.count - first));
    const int64_t element = first / call_.count, member = first % call_.count;
    bool unchanged = prepared_ && !(code_.epilogue && active < lanes_);
    for (size_t i = 0; i < call_.operands.size(); ++i) {
      const Rows<const T> before = operands_[i];
      Rows<const T>& rows = operands_[i];
      const Operand<T>& operand = call_.operands[i];
      rows.spread = spread_of(operand, member, active);
      if (operand.flags)
        convert_mask(operand, element, member, active, &masks_[i * lanes_], rows);
      else
        locate(operand, element, member, active, rows);
      if (!shared_.empty() && shared_[i])
        unchanged &=
            before.spread == Spread::kUniform && rows.spread == before.spread && rows.first == before.first;
    }
    if (!unchanged) finish_sums();
    prepared_ = true, active_ = active;
    for (size_t j = 0; j < call_.outputs.size(); ++j) {
      Rows<T>& rows = outputs_[j];
      const auto [data, flags] = call_.outputs[j];
      rows.first = flags ? &masks_[(call_.operands.size() + j) * lanes_] : data + first * rows.size;
      rows.spread = active == lanes_ ? Spread::kConsecutive : Spread::kScattered;
      for (int lane = 0; active < lanes_ && lane < lanes_; ++lane)
        rows.each[lane] = rows.first + std::min(lane, active - 1) * rows.size;
      if (code_.epilogue && code_.sums[j] >= 0 && shared_[code_.sums[j]])
        std::fill_n(rows.first, active * rows.size, T(0));
    }
    execute(unchanged ? code_.prologue : 0, code_.instructions.size() - code_.epilogue);
    for (size_t j = 0; j < call_.outputs.size(); ++j)
      if (bool* flags = call_.outputs[j].flags) std::copy_n(outputs_[j].first, active, flags + first);
  }

  static int64_t offset(const Operand<T>& operand, int64_t element, int64_t member) {
    return element * operand.batch_stride +
           (operand.index ? operand.index[member] : member) * operand.row_stride;
  }

  // Calls work(lane, the offset of its row), for a block of `active` instances from (element, member) on.
  template <class Work>
  void for_lanes(const Operand<T> operand, int64_t element, int64_t member, int active, Work&& work) const {
    const int64_t count = call_.count;
    for (int lane = 0, lanes = lanes_; lane < lanes; ++lane) {
      work(lane, offset(operand, element, member));
      if (lane + 1 < active && ++member == count) member = 0, ++element;
    }
  }

  // How the rows lie that such a block reads.
  Spread spread_of(const Operand<T>& operand, int64_t member, int active) const {
    const bool one_element = member + active <= call_.count;
    const auto index_steps_by = [&](int64_t step) {
      const int64_t* index = operand.index + member;
      if (!one_element || index[active - 1] - index[0] != step * (active - 1)) return false;
      int64_t differs = 0;
      for (int lane = 1; lane < active; ++lane) differs |= index[lane] - index[lane - 1] - step;
      return !differs;
    };
    if (active == 1 || (operand.row_stride == 0 && (operand.batch_stride == 0 || one_element)) ||
        (operand.index && index_steps_by(0)))
      return Spread::kUniform;
    const bool consecutive =
        active == lanes_ &&
        (operand.index ? index_steps_by(1)
                       : call_.count == 1 || (operand.row_stride && (one_element || operand.batch_stride)));
    return consecutive ? Spread::kConsecutive : Spread::kScattered;
  }

  // Puts a block's flags into `mask`, as numbers.
  void convert_mask(const Operand<T> operand, int64_t element, int64_t member, int active, T* mask,
                    Rows<const T>& rows) const {
    const auto* flags = reinterpret_cast<const uint8_t*>(operand.flags);
    if (rows.spread == Spread::kScattered) {
      for_lanes(operand, element, member, active, [&](int lane, int64_t at) { mask[lane] = flags[at]; });
      rows.spread = Spread::kConsecutive;
    } else {
      std::copy_n(flags + offset(operand, element, member), rows.spread == Spread::kUniform ? 1 : active,
                  mask);
    }
    rows.first = mask;
  }

  void locate(const Operand<T> operand, int64_t element, int64_t member, int active,
              Rows<const T>& rows) const {
    rows.first = operand.data + offset(operand, element, member);
    if (rows.spread == Spread::kScattered)
      for_lanes(operand, element, member, active,
                [&](int lane, int64_t at) { rows.each[lane] = operand.data + at; });
  }

  const Code& code_;
  const Call<T>& call_;
  const std::vector<bool>& shared_;
  const int bytes_, lanes_;
  bool prepared_ = false;  // The registers hold a prologue's results, and the sums since.
  int active_ = 0;
  Line* const registers_;
  T* const masks_;  // The lanes of each operand or output that is a mask, as numbers.
  Rows<const T>* const operands_;
  Rows<T>* const outputs_;
};

// Whether most blocks read just the row of an operand that the block before them read, as the pixels of an
// edge do with its poses. A wrong answer costs only time.
template <class T>
bool is_shared(const Operand<T>& operand, int64_t count, int lanes) {
  const int64_t span = 2 * lanes;
  if (operand.flags) return false;
  if (operand.row_stride == 0) return operand.batch_stride == 0 || count >= 2 * span;
  if (!operand.index) return false;
  int64_t steady = 0;
  for (const int64_t* row = operand.index; row + span <= operand.index + count; row += span)
    steady += row[0] == row[1] && row[0] == row[span - 1];
  return 2 * steady * span > count;
}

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
                    : length <= kShortProgram && total >= 4 * kWidestBytes               ? kWidestBytes
                                                                                         : kWideBytes;
  const int64_t blocks = (total + bytes - 1) / bytes;
  const int64_t span = std::clamp<int64_t>(blocks / kFewestSpans, 1, kLongestSpan);
  std::vector<bool> shared;
  const Code* chosen = &code;
  if (blocks > 1) {
    for (const Operand<T>& operand : call.operands)
      shared.push_back(is_shared(operand, call.count, bytes / sizeof(T)));
    if (const Code& parts = code.in_parts(shared, span > 1); parts.registers <= kCacheBytes / bytes)
      chosen = &parts;
  }
  const int64_t chunk = chosen->epilogue ? span : std::max<int64_t>(1, blocks / (8 * threads));
  std::atomic<int64_t> next{0};
  parallel(int(std::min<int64_t>(threads, blocks)), [&](int) {
    Worker<T> worker(*chosen, call, shared, bytes);
    for (int64_t start; (start = next.fetch_add(chunk)) < blocks;)
      worker.run(start, std::min(start + chunk, blocks));
  });
}

template void interpret(const Code&, const Call<float>&, int);
template void interpret(const Code&, const Call<double>&, int);

}  // namespace solver::program
