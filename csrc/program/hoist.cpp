// Loop-invariant code motion. The instructions and their operands' values stay the same, and so does every
// bit of the result.
#include <array>

#include "program/code.h"

namespace solver::program {
namespace {

// The fields that name the registers which an instruction reads. Those past its arity are null.
std::array<int32_t*, 3> sources(Instruction& at, std::vector<Access>& accesses) {
  std::array<int32_t*, 3> fields{&at.a, &at.b, at.op == Op::kNearest ? &accesses[at.c].third : &at.c};
  for (int k = arity(at.op); k < 3; ++k) fields[k] = nullptr;
  return fields;
}

Code hoist(const Code& code, const std::vector<bool>& shared) {
  Code result = code;
  result.hoisted = nullptr;
  std::vector<Instruction>& all = result.instructions;
  std::vector<bool> invariant(all.size());
  std::vector<int> writer(code.registers);
  std::vector<std::pair<int32_t*, int>> reads;  // A field, and the instruction whose value it names.
  for (size_t i = 0; i < all.size(); ++i) {
    Instruction& at = all[i];
    const size_t first = reads.size();
    invariant[i] = at.op == Op::kLoad ? shared[at.a] : at.op != Op::kStore && !is_lookup(at.op);
    for (int32_t* field : sources(at, result.accesses)) {
      if (!field) continue;
      reads.emplace_back(field, writer[*field]);
      invariant[i] = invariant[i] && invariant[writer[*field]];
    }
    // What the rest reads must outlast it, and so gets a register of its own.
    for (size_t r = first; r < reads.size() && !invariant[i]; ++r)
      if (const int source = reads[r].second; invariant[source] && all[source].target < code.registers)
        all[source].target = result.registers++;
    if (at.op != Op::kStore) writer[at.target] = int(i);
  }
  for (const auto& [field, source] : reads) *field = all[source].target;

  std::vector<Instruction> sorted;
  for (const bool wanted : {true, false}) {
    result.prologue = sorted.size();
    for (size_t i = 0; i < all.size(); ++i)
      if (invariant[i] == wanted) sorted.push_back(all[i]);
  }
  all = std::move(sorted);
  return result;
}

}  // namespace

const Code& Code::with_prologue(const std::vector<bool>& shared) const {
  const std::lock_guard<std::mutex> lock(hoisted->mutex);
  auto& known = hoisted->by_shared[shared];
  if (!known) known = std::make_unique<Code>(hoist(*this, shared));
  return *known;
}

}  // namespace solver::program
