// Where a slope is infinite although the function's derivative exists, and the chain rule would give 0 x inf.
#pragma once

#include "program/rewrite.h"

namespace solver::program {

// Two cases are told apart from a derivative that does not exist, such as that of sqrt(x) * sqrt(x) at 0:
//  - The data holds the argument of a root still, as t = 0 does in sqrt(k * t). The root's slope is then
//  zero.
//  - An operation saturates at an infinite argument, as 1 / (1 + exp(x)) does. Its zero slope then masks.
class Singularities {
 public:
  // `order` lists the nodes, operands first, and `varies` marks those that depend on the differentiated
  // inputs.
  Singularities(Graph& graph, const Refs& order, const std::vector<char>& varies, Rewriter& at);

  // The `slope` of a node in its operand k, or zero where that is infinite and the operand is held still.
  Ref finite_where_held(const Node& node, int k, Ref slope);

  // The `slope`, without a derivative of its own where it has underflowed at a huge operand. It is infinite
  // where that operand is at a pole in an unknown, as in exp(-c / x) at 0, which no zero may hide.
  Ref flat_where_saturated(Ref ref, int k, Ref slope);

  // Whether a zero slope of the node in its operand k must cancel an infinite one.
  bool saturates(Ref ref, int k) const;

 private:
  bool is_guarded(const Node& node) const;
  bool is_steep(const Node& node, int k) const;
  Ref held(Ref ref) const { return varies_[index_of(ref)] ? held_[index_of(ref)] : kOne; }
  Ref hold(const Node& node);
  Ref passed_pole(const Node& node);

  Graph& graph_;
  const std::vector<char>& varies_;
  Rewriter& at_;
  Refs held_;     // Truth values: the node is constant near the point.
  Refs at_pole_;  // Truth values: the node comes from a division by an unknown that is zero.
  std::vector<char>
      guarded_;  // The function keeps the node from zero, as where(small, 1, x) and x + epsilon do.
  std::vector<char> under_root_;   // The argument of a root depends on the node.
  std::vector<char> unbounded_;    // An operation may make the node infinite, from finite inputs.
  std::vector<char> reads_input_;  // An infinite input that is not differentiated would make it infinite.
};

}  // namespace solver::program
