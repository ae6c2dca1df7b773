#include "program/singularities.h"

#include <algorithm>

namespace solver::program {
namespace {

bool is_any(Op op, std::initializer_list<Op> ops) {
  return std::find(ops.begin(), ops.end(), op) != ops.end();
}

// Whether the function itself keeps the value from zero, as where(small, 1, x) and x + epsilon do.
bool is_guarded(const Graph& g, Ref ref) {
  const Node node = g.node(ref);
  const auto positive_constant = [&](Ref x) { return x != kZero && !is_negated(x) && g.is_constant(x); };
  if (node.op == Op::kSelect) return positive_constant(node.args[1]) || positive_constant(node.args[2]);
  if (node.op == Op::kSqrt) return is_guarded(g, node.args[0]);
  if (node.op != Op::kAdd || is_negated(node.args[1])) return false;
  return positive_constant(node.args[0]) || positive_constant(node.args[1]);
}

}  // namespace

Singularities::Singularities(Graph& graph, const Refs& order, const std::vector<char>& varies, Rewriter& at)
    : graph_(graph),
      varies_(varies),
      at_(at),
      held_(varies.size(), kZero),
      unbounded_(varies.size()),
      reads_input_(varies.size()) {
  std::vector<char> under_root(varies.size()), holdable(varies.size());
  for (auto ref = order.rbegin(); ref != order.rend(); ++ref) {
    const Node node = graph.node(*ref);
    for (int k = 0; varies[index_of(*ref)] && k < arity(node.op); ++k)
      under_root[index_of(node.args[k])] |= under_root[index_of(*ref)] || is_steep(node, k);
  }
  for (Ref ref : order) {
    const int i = index_of(ref);
    const Node node = graph.node(ref);
    const Ref *first = node.args + (node.op == Op::kSelect), *last = node.args + arity(node.op);
    const auto count = [&](const std::vector<char>& flags) {
      return std::count_if(first, last, [&](Ref x) { return flags[index_of(x)] && !graph.is_constant(x); });
    };
    if (varies[i] && under_root[i]) held_[i] = hold(node);
    holdable[i] = !varies[i] || (count(holdable) && (node.op != Op::kAdd || count(holdable) == 2));

    // A pole in an unknown itself, as in 1 / (1 + c / x), hides a slope that is not zero, so it must not be
    // masked.
    const Ref divisor = node.args[node.op == Op::kDiv];
    const bool pole = is_any(node.op, {Op::kDiv, Op::kLog}) && holdable[index_of(divisor)] &&
                      !graph.is_constant(divisor) && !is_guarded(graph, divisor);
    const bool grows =
        is_any(node.op, {Op::kAdd, Op::kMul, Op::kDiv, Op::kAbs, Op::kSqrt, Op::kLog, Op::kLog1p, Op::kMax,
                         Op::kSelect, Op::kHypot, Op::kNarrow, Op::kStop});
    unbounded_[i] = pole || is_any(node.op, {Op::kExp, Op::kExpm1, Op::kSinh, Op::kCosh, Op::kPow}) ||
                    (grows && count(unbounded_));
    reads_input_[i] = node.op == Op::kLoad ? !varies[i] : grows && count(reads_input_);
  }
}

bool Singularities::is_steep(const Node& node, int k) const {
  if (k != 0) return false;
  if (is_any(node.op, {Op::kAsin, Op::kAcos, Op::kAcosh})) return true;
  const bool smooth =
      node.op == Op::kPow && graph_.is_constant(node.args[1]) && graph_.value(node.args[1]) >= 1;
  return is_any(node.op, {Op::kSqrt, Op::kPow}) && !smooth && !is_guarded(graph_, node.args[0]);
}

Ref Singularities::hold(const Node& node) {
  Graph& g = graph_;
  if (node.op == Op::kLoad) return kZero;
  const Ref a = held(node.args[0]), b = held(node.args[1]), both = g.select(a, b, kZero);
  // Held at zero, a factor, a numerator or a base holds the result whatever the other operand does.
  const auto or_zero = [&](int k, Ref otherwise) {
    const Ref still = held(node.args[k]);
    return still == kZero ? otherwise
                          : g.select(at_(node.args[k]), otherwise, g.select(still, kOne, otherwise));
  };
  switch (node.op) {
    case Op::kMul:
    case Op::kMaskedMul:
      return or_zero(1, or_zero(0, both));
    case Op::kDiv:
    case Op::kPow:
      return or_zero(0, both);
    case Op::kSelect:
      return g.select(at_(node.args[0]), b, held(node.args[2]));
    case Op::kMax: {
      const Ref x = at_(node.args[0]), y = at_(node.args[1]);
      const Ref unless_less = g.select(g.make(Op::kLess, y, x), a, both);
      return g.select(g.make(Op::kLess, x, y), b, unless_less);
    }
    default:
      return both;
  }
}

Ref Singularities::finite_where_held(const Node& node, int k, Ref slope) {
  Graph& g = graph_;
  if (!is_steep(node, k) || held(node.args[k]) == kZero) return slope;
  const Ref finite = g.make(Op::kLess, g.make(Op::kAbs, slope), g.constant(INFINITY));
  const Ref dropped = g.select(finite, kZero, held(node.args[k]));
  // Selecting a zero would count as a mask, and then any zero further along would hide an infinite slope.
  const Ref kept = g.add(kOne, negate(dropped));
  return g.multiply(g.select(dropped, kOne, slope), kept);
}

bool Singularities::saturates(const Node& node, int k) const {
  const auto unbounded = [&](int j) { return bool(unbounded_[index_of(node.args[j])]); };
  if (node.op == Op::kMaskedMul) return true;
  if (node.op == Op::kDiv) return unbounded(1);
  if (node.op == Op::kAtan2 || (node.op == Op::kPow && k == 0)) return unbounded(0) || unbounded(1);
  return is_any(node.op, {Op::kExp, Op::kExpm1, Op::kPow, Op::kTanh, Op::kErf, Op::kErfc}) &&
         (unbounded(k) || reads_input_[index_of(node.args[k])]);
}

}  // namespace solver::program
