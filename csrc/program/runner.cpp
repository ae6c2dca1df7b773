#include "program/runner.h"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <memory>
#include <numeric>

#include "common/pages.h"
#include "common/parallel.h"

namespace solver::program {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int64_t kCacheBytes = 512 << 10;  // A thread's slots should fit in its second-level cache.
constexpr int64_t kElementsPerThread = 4;   // With fewer, the threads share each launch and not the batch.
constexpr int64_t kLanes = 64;              // The instances in the interpreter's widest block.
constexpr auto kPollInterval = std::chrono::milliseconds(50);

int64_t round_up(int64_t value, int64_t unit) { return (value + unit - 1) / unit * unit; }
int64_t padded(int64_t bytes) { return round_up(bytes, bytes > 64 ? 64 : 8); }

// Gives each array, largest first, the lowest offset that is free throughout its lifetime. Most are one
// number, and get a place of their own, which takes no search.
std::vector<Array> placed(const Recording& recording, const Binding& binding) {
  std::vector<Array> arrays;
  for (const auto& [bytes, first, last] : recording.arrays) arrays.push_back({bytes(binding), first, last});
  std::vector<Array*> waiting, done;
  for (Array& array : arrays)
    if (array.bytes > 8) waiting.push_back(&array);
  std::stable_sort(waiting.begin(), waiting.end(), [](Array* a, Array* b) { return a->bytes > b->bytes; });
  int64_t end = 0;
  for (Array* array : waiting) {
    for (const Array* other : done) {  // By offset.
      if (other->last < array->first || array->last < other->first) continue;
      if (array->offset + padded(array->bytes) <= other->offset) break;
      array->offset = std::max(array->offset, other->offset + padded(other->bytes));
    }
    const auto lower = [](const Array* a, const Array* b) { return a->offset < b->offset; };
    done.insert(std::upper_bound(done.begin(), done.end(), array, lower), array);
    end = std::max(end, array->offset + padded(array->bytes));
  }
  for (Array& array : arrays)
    if (array.bytes <= 8) array.offset = std::exchange(end, end + padded(array.bytes));
  return arrays;
}

struct Move {
  int64_t from, to;  // Rows.
};

// Most rows are one number, for which a call of memmove would cost several times the copy.
void copy_rows(const std::vector<Move>& moves, Rows source, char* target, int64_t bytes) {
  const int64_t stride = source.shared ? 0 : bytes;
  const auto copy = [&](auto size) {
    for (const auto [from, to] : moves) std::memmove(target + to * size, source.data + from * stride, size);
  };
  if (bytes == 1) return copy(std::integral_constant<int64_t, 1>());
  if (bytes == 4) return copy(std::integral_constant<int64_t, 4>());
  if (bytes == 8) return copy(std::integral_constant<int64_t, 8>());
  copy(bytes);
}

}  // namespace

// One thread's memory, and the batch elements in it.
class Runner::Slots {
 public:
  Slots(const Runner& runner, const Job& job, int64_t capacity)
      : runner_(runner),
        job_(job),
        capacity_(capacity),
        memory_(new char[runner.slot_bytes_ * capacity + 64]),
        occupants_(capacity),
        vacant_(capacity) {
    prefer_huge_pages(memory_.get(), runner.slot_bytes_ * capacity);
    char* base = reinterpret_cast<char*>(round_up(reinterpret_cast<intptr_t>(memory_.get()), 64));
    for (const Array& array : runner.arrays) rows_.push_back({base + array.offset * capacity, false});
    for (size_t i = 0; i < runner.constants.size(); ++i)
      if (job.constants[i].shared) rows_[runner.constants[i]] = job.constants[i];
    std::iota(vacant_.begin(), vacant_.end(), 0);
  }

  int64_t size() const { return static_cast<int64_t>(occupants_.size()); }
  int64_t vacancies() const { return static_cast<int64_t>(vacant_.size()); }

  // Puts elements into the first vacant slots.
  void admit(const int64_t* elements, int64_t count) {
    if (count <= 0) return;
    moves_.resize(count);
    for (int64_t i = 0; i < count; ++i) {
      moves_[i] = {elements[i], vacant_[i]};
      occupants_[vacant_[i]] = {elements[i], 0};
    }
    vacant_.erase(vacant_.begin(), vacant_.begin() + count);
    for (size_t i = 0; i < runner_.constants.size(); ++i) {
      const int array = runner_.constants[i];
      if (job_.constants[i].shared) continue;
      // A single element may be huge, and needs no copy.
      if (capacity_ == 1) rows_[array].data = job_.constants[i].data + *elements * bytes(array);
      if (capacity_ > 1) copy_rows(moves_, job_.constants[i], rows_[array].data, bytes(array));
    }
    for (size_t i = 0; i < runner_.fields.size(); ++i) {
      const int array = runner_.fields[i].before;
      if (capacity_ == 1) rows_[array].data = job_.results[i] + *elements * bytes(array);
      copy_rows(moves_, job_.starts[i], rows_[array].data, bytes(array));
    }
  }

  // Gives up the slots for which no element was left, by moving the last slots' elements into them.
  void compact() {
    if (vacant_.empty()) return;
    const int64_t kept = size() - vacancies();
    moves_.clear();
    for (int64_t slot = kept; slot < size(); ++slot)
      if (!std::binary_search(vacant_.begin(), vacant_.end(), slot))
        moves_.push_back({slot, vacant_[moves_.size()]});
    for (const Field& field : runner_.fields) move(field.before);
    for (int array : runner_.constants)
      if (!rows_[array].shared) move(array);
    for (const auto [from, to] : moves_) occupants_[to] = occupants_[from];
    occupants_.resize(kept);
    vacant_.clear();
  }

  void step(int threads, std::vector<double>& seconds) {
    const Frame frame{rows_.data(), size(), threads};
    auto before = Clock::now();
    for (size_t i = 0; i < runner_.commands_.size();) {
      const auto& command = runner_.commands_[i++];
      if (command.launch) {
        command.launch(frame);
      } else if (command.condition < 0 || !std::memchr(rows_[command.condition].data, true, size())) {
        i = command.target;
      }
      if (i < runner_.commands_.size() && runner_.commands_[i].stage == command.stage) continue;
      const auto now = Clock::now();
      seconds[command.stage] += std::chrono::duration<double>(now - before).count();
      before = now;
    }
    commit();
  }

 private:
  struct Occupant {
    int64_t element, steps;
  };

  int64_t bytes(int array) const { return runner_.arrays[array].bytes; }
  char* at(int array, int64_t slot) const { return rows_[array].data + slot * bytes(array); }
  double status(int64_t slot) const {
    const int array = runner_.fields[0].after;
    const char* row = at(array, slot);
    return bytes(array) == 4 ? *reinterpret_cast<const float*>(row) : *reinterpret_cast<const double*>(row);
  }

  void move(int array) { copy_rows(moves_, rows_[array], at(array, 0), bytes(array)); }

  // Hands out the elements that have stopped, and makes the others' next state their present one.
  void commit() {
    int64_t end = 0;  // Of the slots that go on.
    finished_.clear(), discarded_.clear();
    for (int64_t slot = 0; slot < size(); ++slot) {
      if (++occupants_[slot].steps < job_.steps && status(slot) == 0) {
        end = slot + 1;
        continue;
      }
      (status(slot) == runner_.discard_ ? discarded_ : finished_).push_back({slot, occupants_[slot].element});
      vacant_.push_back(slot);
    }
    for (size_t i = 0; i < runner_.fields.size(); ++i) {
      const auto [before, after] = runner_.fields[i];
      copy_rows(finished_, rows_[after], job_.results[i], bytes(after));
      copy_rows(discarded_, rows_[i ? before : after], job_.results[i], bytes(after));
      if (before != after) std::memcpy(at(before, 0), at(after, 0), end * bytes(after));
    }
  }

  const Runner& runner_;
  const Job& job_;
  const int64_t capacity_;
  std::unique_ptr<char[]> memory_;
  std::vector<Rows> rows_;
  std::vector<Occupant> occupants_;
  std::vector<int64_t> vacant_;  // Slots, in ascending order.
  std::vector<Move> moves_, finished_, discarded_;
};

Runner::Runner(const Recording& recording, Binding binding)
    : arrays(placed(recording, binding)),
      constants(recording.constants),
      fields(recording.fields),
      discard_(recording.discard) {
  for (const Array& array : arrays) slot_bytes_ = std::max(slot_bytes_, array.offset + padded(array.bytes));
  commands_.reserve(recording.commands.size());
  for (const auto& [call, condition, target, stage] : recording.commands) {
    commands_.push_back({call ? call(binding) : Launch(), condition, target, stage});
    stages_ = std::max(stages_, stage + 1);
  }
  lanes_ = round_up(kLanes, binding.heaviest.second) / binding.heaviest.second;
}

std::vector<double> Runner::run(const Job& job) const {
  const bool by_element = job.threads == 1 || job.count >= kElementsPerThread * job.threads;
  const int workers = by_element ? job.threads : 1;
  const int64_t fitting = std::max<int64_t>(1, kCacheBytes / slot_bytes_ / lanes_) * lanes_;
  const int64_t capacity = by_element ? std::min(fitting, round_up(job.count, workers) / workers) : job.count;
  const auto caller = std::this_thread::get_id();
  std::vector<std::vector<double>> seconds(workers, std::vector<double>(stages_));
  std::atomic<int64_t> next{0};
  std::atomic<bool> abandoned{false};
  parallel(workers, [&](int worker) {
    try {
      Slots slots(*this, job, capacity);
      for (auto polled = Clock::now(); !abandoned;) {
        const int64_t first = next.fetch_add(slots.vacancies());
        const int64_t end = std::min(job.count, first + slots.vacancies());
        slots.admit(job.elements + std::min(first, end), end - first);
        slots.compact();
        if (!slots.size()) break;
        slots.step(by_element ? 1 : job.threads, seconds[worker]);
        if (std::this_thread::get_id() != caller || Clock::now() - polled < kPollInterval) continue;
        job.poll();
        polled = Clock::now();
      }
    } catch (...) {
      abandoned = true;
      throw;
    }
  });
  std::vector<double> mean(stages_);
  for (const auto& own : seconds)
    for (int stage = 0; stage < stages_; ++stage) mean[stage] += own[stage] / workers;
  return mean;
}

}  // namespace solver::program
