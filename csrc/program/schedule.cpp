// The interpreter's registers are cache lines, so a program is fast while its live values fit the first-level
// cache. It also mispredicts a branch at most changes of opcode, which costs as much as an instruction on a
// whole block.
#include <algorithm>
#include <map>
#include <queue>
#include <tuple>

#include "program/assemble.h"

namespace solver::program {
namespace {

using Steps = std::vector<Step>;
using Order = std::vector<int>;  // The loads of a tile are consecutive in it.
using Readers = std::vector<std::vector<int>>;

enum class Strategy {
  kByOutput,  // Compute each output in turn, depth first.
  kByInput,   // Run through the operands' scalars side by side, which are the points of a curve fit.
  kRetire,    // Run what still reads the live value with the fewest reads left.
};

// The steps, by the last of any operand's scalars that each depends on.
Order by_input(const Steps& steps) {
  Order order;
  std::vector<int> last(steps.size());
  for (int s = 0; s < int(steps.size()); ++s) {
    if (steps[s].op == Op::kLoad) last[s] = steps[s].offset;
    for (int k = 0; k < steps[s].count; ++k) last[s] = std::max(last[s], last[steps[s].args[k]]);
    order.push_back(s);
  }
  std::stable_sort(order.begin(), order.end(), [&](int a, int b) { return last[a] < last[b]; });
  return order;
}

// Orders the steps so that few values are live at once.
class Scheduler {
 public:
  Scheduler(const Steps& steps, const Readers& readers, Strategy strategy)
      : steps_(steps), retires_(strategy == Strategy::kRetire), done_(steps.size()) {
    for (const auto& of_step : readers) reads_.push_back(int(of_step.size()));
    const Order goals = strategy == Strategy::kByInput ? by_input(steps) : Order();
    for (int i = 0; i < int(steps.size()); ++i) {
      const int s = goals.empty() ? i : goals[i];
      if (strategy == Strategy::kByOutput ? steps[s].op == Op::kStore : steps[s].count > 0) compute(s);
      while (!candidates_.empty()) {
        const auto [reads, age, value] = candidates_.top();
        candidates_.pop();
        if (reads != reads_[value]) continue;
        for (int reader : readers[value]) compute(reader);
      }
    }
  }

  Order order;
  int peak = 0;  // The most values that are live at once.

 private:
  // A value with many readers is a shared one; following them all would start every strand at once.
  static constexpr int kMaxReadsToRetire = 12;

  void compute(int goal) {
    for (stack_.assign(1, goal); !stack_.empty();) {
      const int s = stack_.back();
      const Step& step = steps_[s];
      const int* missing = std::find_if(step.args, step.args + step.count, [&](int a) { return !done_[a]; });
      if (missing != step.args + step.count) {
        stack_.push_back(*missing);
        continue;
      }
      stack_.pop_back();
      if (done_[s]) continue;
      if (step.tile < 0) emit(s);
      for (int k = 0; step.tile >= 0 && k < kTile; ++k) emit(step.tile + k);
    }
  }

  void emit(int s) {
    const Step& step = steps_[s];
    order.push_back(s);
    done_[s] = true;
    for (int k = 0; k < step.count; ++k) {
      --reads_[step.args[k]];
      settle(step.args[k]);
    }
    peak = std::max(peak, ++live_);
    settle(s);
  }

  void settle(int s) {
    if (reads_[s] == 0)
      --live_;
    else if (retires_ && reads_[s] <= kMaxReadsToRetire)
      candidates_.emplace(reads_[s], int(order.size()), s);
  }

  using Candidate = std::tuple<int, int, int>;
  const Steps& steps_;
  const bool retires_;
  int live_ = 0;
  std::vector<char> done_;
  std::vector<int> reads_, stack_;
  std::priority_queue<Candidate, std::vector<Candidate>, std::greater<>> candidates_;
};

// Makes runs of one opcode, by moving ready steps up from among the next `window` that are waiting.
Order group_by_opcode(const Steps& steps, const Order& order, size_t window) {
  Order grouped, waiting;
  std::vector<char> done(steps.size());
  for (auto next = order.begin(); grouped.size() < order.size();) {
    const auto inside_tile = [&] { return steps[*next].tile >= 0 && steps[*next].tile != *next; };
    while (next != order.end() && (waiting.size() < window || inside_tile())) waiting.push_back(*next++);
    const Op op = steps[waiting[0]].op;
    size_t kept = 0;
    for (int s : waiting) {
      const Step& step = steps[s];
      done[s] =
          step.op == op && std::all_of(step.args, step.args + step.count, [&](int a) { return done[a]; });
      if (done[s])
        grouped.push_back(s);
      else
        waiting[kept++] = s;
    }
    waiting.resize(kept);
  }
  return grouped;
}

void allocate_registers(const Steps& steps, const Readers& readers, const Order& order, Code& code) {
  std::vector<int> place(steps.size()), reads, free;
  for (const auto& of_step : readers) reads.push_back(int(of_step.size()));
  free.push_back(0);
  code.registers = 1;
  for (int s : order) {
    const Step& step = steps[s];
    int args[kTile] = {};
    for (int k = 0; k < step.count; ++k) {
      args[k] = place[step.args[k]];
      if (--reads[step.args[k]] == 0) free.push_back(args[k]);
    }
    if (step.op == Op::kStore) {
      for (int k = 0; k < step.count; ++k)
        code.instructions.push_back({step.op, step.array, args[k], step.offset + k, k == 0 ? step.count : 1});
      continue;
    }
    if (free.empty()) free.push_back(code.registers++);
    place[s] = free.back();
    if (reads[s] > 0) free.pop_back();  // Otherwise it is a load that only fills up a tile.
    if (step.op == Op::kNearest) code.accesses[step.offset].third = args[2];
    if (is_lookup(step.op))
      code.instructions.push_back({step.op, place[s], args[0], args[1], step.offset});
    else if (step.op == Op::kLoad)
      code.instructions.push_back({step.op, place[s], step.array, step.offset, step.tile == s ? kTile : 1});
    else
      code.instructions.push_back(
          {step.op, place[s], step.op == Op::kConstant ? step.offset : args[0], args[1], args[2]});
  }
}

// An image's channels are far apart, so each read of a pixel would wait for memory. It prefetches a later
// one.
void plan_prefetches(const Steps& steps, const Order& order, Code& code) {
  constexpr size_t kReadsAhead = 2;
  std::map<std::pair<int, int>, std::vector<Access*>> reads;  // By table and address.
  for (int s : order) {
    if (steps[s].op != Op::kRead) continue;
    Access& access = code.accesses[steps[s].offset];
    auto& earlier = reads[{access.table, steps[s].args[0]}];
    if (earlier.size() >= kReadsAhead) {
      Access& leader = **(earlier.end() - kReadsAhead);
      leader.step = access.offset - leader.offset;
    }
    earlier.push_back(&access);
  }
}

}  // namespace

void schedule(const Steps& steps, Code& code) {
  constexpr int kWindow = 64;  // Longer ones cost registers and gain nothing.
  Readers readers(steps.size());
  for (size_t s = 0; s < steps.size(); ++s)
    for (int k = 0; k < steps[s].count; ++k) readers[steps[s].args[k]].push_back(int(s));
  Order best;
  int best_peak = 0;
  for (Strategy strategy : {Strategy::kByOutput, Strategy::kByInput, Strategy::kRetire}) {
    Scheduler scheduler(steps, readers, strategy);
    if (best.empty() || scheduler.peak < best_peak)
      best = std::move(scheduler.order), best_peak = scheduler.peak;
  }
  best = group_by_opcode(steps, best, kWindow);
  allocate_registers(steps, readers, best, code);
  plan_prefetches(steps, best, code);
}

}  // namespace solver::program
