#include "program/singularities.h"

#include <algorithm>

namespace solver::program {
namespace {

bool is_any(Op op, std::initializer_list<Op> ops) {
  return std::find(ops.begin(), ops.end(), op) != ops.end();
}

}  // namespace

Singularities::Singularities(Graph& graph, const Refs& order, const std::vector<char>& varies, Rewriter& at)
    : graph_(graph),
      varies_(varies),
      at_(at),
      held_(varies.size(), kZero),
      at_pole_(varies.size(), kZero),
      guarded_(varies.size()),
      under_root_(varies.size()),
      unbounded_(varies.size()),
      reads_input_(varies.size()) {
  std::vector<char> holdable(varies.size());
  for (Ref ref : order) guarded_[index_of(ref)] = is_guarded(graph.node(ref));
  for (auto ref = order.rbegin(); ref != order.rend(); ++ref) {
    const Node node = graph.node(*ref);
    for (int k = 0; varies[index_of(*ref)] && k < arity(node.op); ++k)
      under_root_[index_of(node.args[k])] |= under_root_[index_of(*ref)] || is_steep(node, k);
  }
  for (Ref ref : order) {
    const int i = index_of(ref);
    const Node node = graph.node(ref);
    const Ref *first = node.args + (node.op == Op::kSelect), *last = node.args + arity(node.op);
    const auto count = [&](const std::vector<char>& flags) {
      return std::count_if(first, last, [&](Ref x) { return flags[index_of(x)] && !graph.is_constant(x); });
    };
    if (varies[i] && under_root_[i]) held_[i] = hold(node);
    holdable[i] = !varies[i] ||
                  (!is_source(node.op) && count(holdable) && (node.op != Op::kAdd || count(holdable) == 2));

    // A pole in an unknown itself, as in 1 / (1 + c / x), hides a slope that is not zero, so it must not be
    // masked.
    const Ref divisor = node.args[node.op == Op::kDiv];
    const bool pole = is_any(node.op, {Op::kDiv, Op::kLog}) && holdable[index_of(divisor)] &&
                      !graph.is_constant(divisor) && !guarded_[index_of(divisor)];
    const bool grows =
        is_any(node.op, {Op::kAdd, Op::kMul, Op::kDiv, Op::kAbs, Op::kSqrt, Op::kLog, Op::kLog1p, Op::kMax,
                         Op::kSelect, Op::kHypot, Op::kNarrow, Op::kStop});
    unbounded_[i] = pole || is_any(node.op, {Op::kExp, Op::kExpm1, Op::kSinh, Op::kCosh, Op::kPow}) ||
                    (grows && count(unbounded_));
    reads_input_[i] = is_source(node.op) ? !varies[i] : grows && count(reads_input_);
    if (grows) at_pole_[i] = passed_pole(node);
    if (node.op == Op::kDiv && !holdable[index_of(divisor)] && !guarded_[index_of(divisor)])
      at_pole_[i] = graph.make(Op::kEqual, at_(divisor), kZero);
  }
}

Ref Singularities::passed_pole(const Node& node) {
  const auto of = [&](int k) { return k < arity(node.op) ? at_pole_[index_of(node.args[k])] : kZero; };
  if (node.op == Op::kSelect) return of(1) == of(2) ? of(1) : graph_.select(at_(node.args[0]), of(1), of(2));
  return of(0) == kZero ? of(1) : of(1) == kZero ? of(0) : graph_.make(Op::kMax, of(0), of(1));
}

bool Singularities::is_guarded(const Node& node) const {
  const auto guarded = [&](int k) { return bool(guarded_[index_of(node.args[k])]); };
  const auto offset = [&](int k) {
    return node.args[k] != kZero && !is_negated(node.args[k]) && graph_.is_constant(node.args[k]);
  };
  if (node.op == Op::kSelect) return offset(1) || offset(2);
  if (node.op == Op::kAdd) return !is_negated(node.args[1]) && (offset(0) || offset(1));
  if (node.op == Op::kMul || node.op == Op::kDiv) return guarded(0) && guarded(1);
  if (node.op == Op::kSqrt || node.op == Op::kNarrow) return guarded(0);
  return node.op == Op::kExp || node.op == Op::kConstant;
}

bool Singularities::is_steep(const Node& node, int k) const {
  if (k != 0) return false;
  if (is_any(node.op, {Op::kAsin, Op::kAcos, Op::kAcosh})) return true;
  const bool smooth =
      node.op == Op::kPow && graph_.is_constant(node.args[1]) && graph_.value(node.args[1]) >= 1;
  return is_any(node.op, {Op::kSqrt, Op::kPow}) && !smooth &&
         (!guarded_[index_of(node.args[0])] || graph_.node(node.args[0]).op == Op::kExp);
}

Ref Singularities::hold(const Node& node) {
  Graph& g = graph_;
  if (is_source(node.op)) return kZero;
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

Ref Singularities::flat_where_saturated(Ref ref, int k, Ref slope) {
  Graph& g = graph_;
  const Node node = g.node(ref);
  const bool decays = node.op == Op::kAtan2 || node.op == (k == 0 ? Op::kPow : Op::kDiv);
  if (!saturates(ref, k)) return slope;
  if (const Ref pole = at_pole_[index_of(node.args[k])]; pole != kZero && node.op != Op::kMaskedMul)
    slope = g.select(pole, g.constant(INFINITY), slope);
  if (!decays) return slope;
  const Ref x = at_(node.args[k]), modest = g.make(Op::kLess, g.multiply(x, x), g.constant(INFINITY));
  return g.select(g.select(slope, kOne, modest), slope, kZero);
}

bool Singularities::saturates(Ref ref, int k) const {
  const Node node = graph_.node(ref);
  const auto unbounded = [&](int j) { return bool(unbounded_[index_of(node.args[j])]); };
  // An exponential that underflows puts a root at its pole.
  if (node.op == Op::kMaskedMul || (node.op == Op::kExp && under_root_[index_of(ref)])) return true;
  if (node.op == Op::kDiv) return unbounded(1);
  if (node.op == Op::kAtan2 || (node.op == Op::kPow && k == 0)) return unbounded(0) || unbounded(1);
  return is_any(node.op, {Op::kExp, Op::kExpm1, Op::kPow, Op::kTanh, Op::kErf, Op::kErfc}) &&
         (unbounded(k) || reads_input_[index_of(node.args[k])]);
}

}  // namespace solver::program
