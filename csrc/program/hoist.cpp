// Moves work out of the loop over blocks, for instances that share some operands.
//
// The prologue takes what depends on those alone (loop-invariant code motion), which changes no bit of any
// result. The epilogue is its adjoint. The gradient of a shared operand is wanted only as a sum, and its last
// steps are linear, with invariant coefficients. So the body adds up what enters those steps, and they run
// once, on the sums.
#include <array>

#include "program/code.h"

namespace solver::program {
namespace {

enum class Part : char { kPrologue, kBody, kEpilogue };

class Hoisting {
 public:
  Hoisting(const Code& code, const std::vector<bool>& shared, bool sums)
      : result(code), all_(code.instructions), parts_(all_.size()), sources_(all_.size(), {-1, -1, -1}) {
    find_prologue(shared);
    if (sums) find_epilogue(shared);
    emit();
    result.hoisted = nullptr;
  }

  Code result;

 private:
  // The field that names the register of an instruction's operand k.
  int32_t& field(Instruction& at, int k) {
    return k == 0 ? at.a : k == 1 ? at.b : at.op == Op::kNearest ? result.accesses[at.c].third : at.c;
  }

  bool is_invariant(size_t i, int k) const { return parts_[sources_[i][k]] == Part::kPrologue; }

  void find_prologue(const std::vector<bool>& shared) {
    std::vector<int> writer(result.registers);
    for (size_t i = 0; i < all_.size(); ++i) {
      Instruction& at = all_[i];
      bool invariant = at.op == Op::kLoad ? shared[at.a] : at.op != Op::kStore && !is_lookup(at.op);
      for (int k = 0; k < arity(at.op); ++k) {
        sources_[i][k] = writer[field(at, k)];
        invariant &= is_invariant(i, k);
      }
      parts_[i] = invariant ? Part::kPrologue : Part::kBody;
      if (at.op != Op::kStore) writer[at.target] = int(i);
    }
  }

  // Whether an instruction is linear in all its operands but one invariant `coefficient`, or -1 for none.
  struct Linear {
    bool holds;
    int coefficient;
  };

  Linear linearity(size_t i) const {
    const Op op = all_[i].op;
    if (op == Op::kStore || op == Op::kAdd || op == Op::kSub || op == Op::kNegAdd || op == Op::kNeg)
      return {true, -1};
    if (op == Op::kSelect) return {is_invariant(i, 0), 0};
    if (op == Op::kDiv) return {is_invariant(i, 1), 1};
    if (!is_product(op)) return {false, -1};
    return is_invariant(i, 0) ? Linear{true, 0} : Linear{is_invariant(i, 1), 1};
  }

  void find_epilogue(const std::vector<bool>& shared) {
    std::vector<bool> read_by_body(all_.size());
    for (size_t i = all_.size(); i-- > 0;) {
      const Instruction& at = all_[i];
      if (parts_[i] == Part::kPrologue) continue;
      const auto is_summed = [&](int operand) { return operand >= 0 && shared[operand]; };
      if (at.op == Op::kStore ? is_summed(result.sums[at.target]) : !read_by_body[i] && linearity(i).holds) {
        parts_[i] = Part::kEpilogue;
      } else {
        for (int k = 0; k < arity(at.op); ++k) read_by_body[sources_[i][k]] = true;
      }
    }
  }

  // Within each part the instructions keep their order, and so their registers. A value that passes from one
  // part to another gets a new register.
  void emit() {
    const int old_registers = result.registers, zero = int(result.constants.size());
    result.constants.push_back(0);
    for (size_t i = 0; i < all_.size(); ++i)
      for (int k = 0; k < arity(all_[i].op) && parts_[i] != Part::kPrologue; ++k)
        if (int32_t& target = all_[sources_[i][k]].target; is_invariant(i, k) && target < old_registers)
          target = result.registers++;

    std::vector<Instruction> prologue, body, epilogue;
    std::vector<int> sum_of(all_.size(), -1);
    for (size_t i = 0; i < all_.size(); ++i) {
      Instruction at = all_[i];
      for (int k = 0; k < arity(at.op); ++k) {
        const int source = sources_[i][k], own = all_[source].target;
        const bool enters = parts_[i] == Part::kEpilogue && parts_[source] != Part::kEpilogue &&
                            k != linearity(i).coefficient;
        if (int& sum = sum_of[source]; enters && sum < 0) {
          sum = result.registers++;
          prologue.push_back({Op::kConstant, sum, zero, 0, 0});
          body.push_back({Op::kAdd, sum, sum, own, 0});
        }
        field(at, k) = enters ? sum_of[source] : own;
      }
      (parts_[i] == Part::kPrologue ? prologue : parts_[i] == Part::kBody ? body : epilogue).push_back(at);
    }
    // The interpreter looks for the end only between runs of one opcode, so the body must not end in
    // arithmetic.
    if (!epilogue.empty()) body.push_back({Op::kConstant, 0, zero, 0, 0});
    result.prologue = prologue.size(), result.epilogue = epilogue.size();
    result.instructions = std::move(prologue);
    for (const auto* part : {&body, &epilogue})
      result.instructions.insert(result.instructions.end(), part->begin(), part->end());
  }

  std::vector<Instruction> all_;
  std::vector<Part> parts_;
  std::vector<std::array<int, 3>> sources_;  // The instructions whose values each one reads.
};

}  // namespace

const Code& Code::in_parts(const std::vector<bool>& shared, bool with_epilogue) const {
  const std::lock_guard<std::mutex> lock(hoisted->mutex);
  auto& known = hoisted->known[{shared, with_epilogue}];
  if (!known) known = std::make_unique<Code>(Hoisting(*this, shared, with_epilogue).result);
  return *known;
}

}  // namespace solver::program
