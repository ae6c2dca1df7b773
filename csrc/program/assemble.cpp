#include "program/assemble.h"

#include <algorithm>

namespace solver::program {
namespace {

// Decides which additions absorb a product, and so which nodes need an instruction of their own.
struct Fusion {
  Refs order;
  std::vector<int8_t> fused;  // For an addition, the operand that it absorbs, or -1.

  Fusion(const Graph& graph, const Refs& roots) : fused(graph.size(), -1) {
    const Refs all = graph.reachable(roots);
    std::vector<int> uses(graph.size());
    std::vector<char> needed(graph.size());
    for (Ref root : roots) needed[index_of(root)] = true;
    for (Ref ref : all) {
      const Node node = graph.node(ref);
      for (int k = 0; k < arity(node.op); ++k) {
        ++uses[index_of(node.args[k])];
        if (node.op != Op::kAdd) needed[index_of(node.args[k])] = true;
      }
    }
    for (auto ref = all.rbegin(); ref != all.rend(); ++ref) {
      const Node node = graph.node(*ref);
      if (node.op == Op::kAdd) {
        int8_t& choice = fused[index_of(*ref)];
        for (int k = 0; k < 2; ++k) {
          const int term = index_of(node.args[k]);
          const Node product = graph.node(node.args[k]);
          if (!is_product(product.op) || product.rounded || needed[term]) continue;
          if (choice < 0 || uses[term] <= uses[index_of(node.args[0])]) choice = k;
        }
        for (int k = 0; k < 2; ++k)
          if (k != choice) needed[index_of(node.args[k])] = true;
      }
      if (needed[index_of(*ref)]) order.push_back(*ref);
    }
    std::reverse(order.begin(), order.end());
  }
};

class Selector {
 public:
  Selector(const Graph& graph, Code& code) : graph_(graph), code_(code), step_(2 * graph.size(), -1) {}

  std::vector<Step> run(const std::vector<Refs>& operands, const std::vector<Refs>& outputs) {
    Refs roots;
    for (const Refs& output : outputs) roots.insert(roots.end(), output.begin(), output.end());
    const Fusion fusion(graph_, roots);

    // Sums and products take and give either sign for free; everything else wants a particular one.
    std::vector<char> wanted(2 * graph_.size()), used(graph_.size());
    for (Ref root : roots) wanted[root] = true;
    for (Ref ref : fusion.order) {
      const Node node = graph_.node(ref);
      used[index_of(ref)] = true;
      if (node.op != Op::kAdd && !is_product(node.op))
        for (int k = 0; k < arity(node.op); ++k) wanted[node.args[k]] = true;
    }

    for (size_t i = 0; i < operands.size(); ++i) load(operands[i], int(i), used);
    for (Ref ref : fusion.order) {
      const Node node = graph_.node(ref);
      const bool negative = wanted[ref + 1] && !wanted[ref];
      if (node.op == Op::kLoad) {
        if (step_[ref] < 0)
          throw std::invalid_argument("an output depends on an input that is not an operand");
      } else if (node.op == Op::kConstant) {
        exactly(negate(ref, negative));
      } else if (is_product(node.op)) {
        const Signed a = either(negate(node.args[0], negative)), b = either(node.args[1]);
        const Op op = a.negative != b.negative ? Op::kNegMul : Op::kMul;
        step_[ref + negative] = push({with_product(op, node.op), 2, {a.step, b.step}});
      } else if (node.op == Op::kAdd) {
        const int first = std::max<int>(fusion.fused[index_of(ref)], 0);
        const Ref a = negate(node.args[first], negative), b = negate(node.args[1 - first], negative);
        step_[ref + negative] = fusion.fused[index_of(ref)] < 0 ? add(a, b) : multiply_add(a, b);
      } else {
        Step step{node.op, arity(node.op)};
        for (int k = 0; k < step.count; ++k) step.args[k] = exactly(node.args[k]);
        if (is_lookup(node.op)) step.offset = add_access(ref, operands);
        step_[ref] = push(step);
      }
    }
    for (size_t j = 0; j < outputs.size(); ++j) store(outputs[j], int(j));
    return std::move(steps_);
  }

 private:
  struct Signed {
    int step;
    bool negative;
  };

  int push(const Step& step) {
    steps_.push_back(step);
    return int(steps_.size()) - 1;
  }

  Signed either(Ref ref) const {
    return step_[ref] >= 0 ? Signed{step_[ref], false} : Signed{step_[ref ^ 1], true};
  }

  int exactly(Ref ref) {
    if (step_[ref] >= 0) return step_[ref];
    if (graph_.is_constant(ref)) {
      code_.constants.push_back(graph_.value(ref));
      return step_[ref] = push({Op::kConstant, 0, {}, 0, int(code_.constants.size()) - 1});
    }
    // Where a equals b, b - a is +0 like a - b, so a sum is negated by subtracting it from zero.
    if (graph_.node(ref).op == Op::kAdd)
      return step_[ref] = push({Op::kSub, 2, {exactly(kZero), step_[ref ^ 1]}});
    return step_[ref] = push({Op::kNeg, 1, {step_[ref ^ 1]}});
  }

  int add_access(Ref lookup, const std::vector<Refs>& operands) {
    Access access = graph_.access(lookup);
    if (graph_.node(lookup).op != Op::kLocate) {
      const auto table = std::find(operands.begin(), operands.end(), Refs{access.table});
      if (table == operands.end())
        throw std::invalid_argument("an output reads a table that is not an operand");
      access.table = int(table - operands.begin());
    }
    code_.accesses.push_back(access);
    return int(code_.accesses.size()) - 1;
  }

  int add(Ref first, Ref second) {
    Signed a = either(first), b = either(second);
    if (a.negative) std::swap(a, b);
    return push({a.negative ? Op::kNegAdd : b.negative ? Op::kSub : Op::kAdd, 2, {a.step, b.step}});
  }

  int multiply_add(Ref product, Ref term) {
    const Node node = graph_.node(product);
    const Signed a = either(negate(node.args[0], is_negated(product))), b = either(node.args[1]),
                 c = either(term);
    const Op op = a.negative != b.negative ? (c.negative ? Op::kNegMulSub : Op::kNegMulAdd)
                                           : (c.negative ? Op::kMulSub : Op::kMulAdd);
    return push({with_product(op, node.op), 3, {a.step, b.step, c.step}});
  }

  void load(const Refs& scalars, int operand, const std::vector<char>& used) {
    const auto is_used = [&](Ref ref) { return used[index_of(ref)]; };
    for (int i = 0, size = int(scalars.size()); i < size;) {
      if (!is_used(scalars[i])) {
        ++i;
        continue;
      }
      const bool tiled = i + kTile <= size && std::count_if(&scalars[i], &scalars[i] + kTile, is_used) > 1;
      const int tile = tiled ? int(steps_.size()) : -1;
      for (const int end = i + (tiled ? kTile : 1); i < end; ++i)
        step_[scalars[i]] = push({Op::kLoad, 0, {}, operand, i, tile});
    }
  }

  void store(const Refs& scalars, int output) {
    for (int i = 0, size = int(scalars.size()); i < size;) {
      Step step{Op::kStore, i + kTile <= size ? kTile : 1, {}, output, i};
      for (int k = 0; k < step.count; ++k) step.args[k] = exactly(scalars[i++]);
      push(step);
    }
  }

  const Graph& graph_;
  Code& code_;
  std::vector<int> step_;  // The step that computes each Ref, or -1.
  std::vector<Step> steps_;
};

}  // namespace

size_t count_instructions(const Graph& graph, const Refs& roots) { return Fusion(graph, roots).order.size(); }

Code assemble(const Graph& graph, const std::vector<Refs>& operands, const std::vector<Refs>& outputs) {
  Code code;
  for (const Refs& operand : operands) {
    const int table = operand.size() == 1 ? graph.table_size(operand[0]) : 0;
    code.operand_sizes.push_back(table ? table : operand.size());
  }
  for (const Refs& output : outputs) code.output_sizes.push_back(output.size());
  code.sums.assign(outputs.size(), -1);
  schedule(Selector(graph, code).run(operands, outputs), code);
  return code;
}

}  // namespace solver::program
