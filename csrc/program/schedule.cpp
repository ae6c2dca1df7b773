// The interpreter's registers are cache lines, so a program is fast while its live values fit the first-level
// cache.
#include <algorithm>
#include <queue>
#include <tuple>

#include "program/assemble.h"

namespace solver::program {
namespace {

enum class Strategy {
  kByOutput,      // Compute each output in turn, depth first.
  kRetireOldest,  // Run what still reads the live value with the fewest reads left. This walks through the
  kRetireNewest,  // points of a curve fit one at a time, however many outputs each point feeds.
};

class Scheduler {
 public:
  Scheduler(const std::vector<Step>& steps, const std::vector<std::vector<int>>& readers, Strategy strategy)
      : steps_(steps),
        readers_(readers),
        strategy_(strategy),
        place_(steps.size(), -1),
        reads_(steps.size()) {
    for (size_t s = 0; s < steps.size(); ++s) reads_[s] = int(readers[s].size());
    for (int s = 0; s < int(steps.size()); ++s) {
      if (strategy == Strategy::kByOutput ? steps[s].op == Op::kStore : steps[s].count > 0) compute(s);
      while (!live_.empty()) {
        const auto [reads, age, value] = live_.top();
        live_.pop();
        if (reads != reads_[value]) continue;
        for (int reader : readers[value]) compute(reader);
      }
    }
  }

  std::vector<Instruction> instructions;
  int registers = 0;

 private:
  // A value with many readers is a shared one; following them all would start every strand at once.
  static constexpr int kMaxReadsToRetire = 12;

  void compute(int goal) {
    for (stack_.assign(1, goal); !stack_.empty();) {
      const int s = stack_.back();
      const Step& step = steps_[s];
      const int* missing =
          std::find_if(step.args, step.args + step.count, [&](int a) { return place_[a] < 0; });
      if (missing != step.args + step.count) {
        stack_.push_back(*missing);
        continue;
      }
      stack_.pop_back();
      if (place_[s] < 0) emit(s);
    }
  }

  void emit(int s) {
    const Step& step = steps_[s];
    int args[kTile] = {};
    for (int k = 0; k < step.count; ++k) {
      args[k] = place_[step.args[k]];
      --reads_[step.args[k]];
      settle(step.args[k]);
    }
    if (step.op == Op::kStore) {
      place_[s] = 0;
      for (int k = 0; k < step.count; ++k)
        instructions.push_back({step.op, step.array, args[k], step.offset + k, k == 0 ? step.count : 1});
    } else if (step.op == Op::kLoad) {
      const int first = step.tile < 0 ? s : step.tile, count = step.tile < 0 ? 1 : kTile;
      for (int t = first; t < first + count; ++t)
        instructions.push_back({step.op, allocate(t), step.array, steps_[t].offset, t == first ? count : 1});
      for (int t = first; t < first + count; ++t) settle(t);
    } else {
      instructions.push_back(
          {step.op, allocate(s), step.op == Op::kConstant ? step.offset : args[0], args[1], args[2]});
      settle(s);
    }
  }

  int allocate(int s) {
    if (free_.empty()) return place_[s] = registers++;
    place_[s] = free_.back();
    free_.pop_back();
    return place_[s];
  }

  // Frees the register of a value that nothing reads any more, or queues the value to be retired.
  void settle(int s) {
    const int now = int(instructions.size());
    if (reads_[s] == 0)
      free_.push_back(place_[s]);
    else if (strategy_ != Strategy::kByOutput && reads_[s] <= kMaxReadsToRetire)
      live_.emplace(reads_[s], strategy_ == Strategy::kRetireOldest ? now : -now, s);
  }

  using Entry = std::tuple<int, int, int>;
  const std::vector<Step>& steps_;
  const std::vector<std::vector<int>>& readers_;
  const Strategy strategy_;
  std::vector<int> place_, reads_, free_, stack_;
  std::priority_queue<Entry, std::vector<Entry>, std::greater<>> live_;
};

}  // namespace

void schedule(const std::vector<Step>& steps, Code& code) {
  std::vector<std::vector<int>> readers(steps.size());
  for (size_t s = 0; s < steps.size(); ++s)
    for (int k = 0; k < steps[s].count; ++k) readers[steps[s].args[k]].push_back(int(s));
  for (Strategy strategy : {Strategy::kByOutput, Strategy::kRetireOldest, Strategy::kRetireNewest}) {
    Scheduler scheduler(steps, readers, strategy);
    if (strategy != Strategy::kByOutput && scheduler.registers >= code.registers) continue;
    code.instructions = std::move(scheduler.instructions);
    code.registers = std::max(scheduler.registers, 1);
  }
}

}  // namespace solver::program
