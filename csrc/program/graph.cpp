#include "program/graph.h"

#include <algorithm>
#include <cstring>

namespace solver::program {

constexpr int kMaxNodes = 1 << 24;

Graph::Graph() : table_(1024, -1) {
  constant(0);
  constant(1);
}

Ref Graph::append(const Node& node) {
  if (size() == kMaxNodes) throw TooLarge("its derivatives need too many scalar operations");
  nodes_.push_back(node);
  return 2 * (size() - 1);
}

size_t Graph::bucket(const Node& node) const {
  const Ref* args = node.args;
  uint64_t hash = static_cast<uint64_t>(node.op) + (uint64_t(node.detail) << 8);
  for (int k = 0; k < 3; ++k) hash = ((hash ^ (hash >> 29)) + uint32_t(args[k])) * 0x9E3779B97F4A7C15ull;
  for (size_t at = hash >> 32;; ++at) {
    at &= table_.size() - 1;
    if (table_[at] < 0) return at;
    const Node& other = nodes_[table_[at]];
    if (other.op == node.op && other.detail == node.detail && std::equal(args, args + 3, other.args))
      return at;
  }
}

Ref Graph::intern(Op op, Ref a, Ref b, Ref c, int detail) {
  Node fresh{op, {a, b, c}};
  fresh.detail = detail;
  if (2 * nodes_.size() >= table_.size()) {
    size_t buckets = table_.size();
    while (buckets < 4 * nodes_.size()) buckets *= 2;
    table_.assign(buckets, -1);
    for (int i = 0; i < size(); ++i)
      if (nodes_[i].op != Op::kLoad && nodes_[i].op != Op::kDerivative) table_[bucket(nodes_[i])] = i;
  }
  const size_t at = bucket(fresh);
  if (table_[at] >= 0) return 2 * table_[at];

  const auto masked = [&](Ref ref) { return ref == kZero || node(ref).masked; };
  const auto boolean = [&](Ref ref) { return !is_negated(ref) && node(ref).boolean; };
  const bool compares = op == Op::kLess || op == Op::kLessEqual || op == Op::kEqual || op == Op::kNotEqual;
  fresh.differentiable = op == Op::kRead;
  if (!compares && !is_lookup(op) && op != Op::kStop && op != Op::kFloor && op != Op::kRound)
    for (int k = op == Op::kSelect; k < arity(op); ++k)
      fresh.differentiable |= node(fresh.args[k]).differentiable;
  fresh.boolean = compares || (op == Op::kConstant && size() < 2);
  if (op == Op::kSelect) fresh.masked = masked(b) || masked(c), fresh.boolean = boolean(b) && boolean(c);
  if (is_product(op)) fresh.masked = masked(a) || masked(b);
  if (op == Op::kNarrow) fresh.masked = masked(a);
  if (op == Op::kAdd) fresh.masked = masked(a) && masked(b);
  const Ref ref = append(fresh);
  table_[at] = index_of(ref);
  return ref;
}

Ref Graph::input() { return append({Op::kLoad, {}, true}); }

Ref Graph::table(int size) {
  const Ref ref = input();
  nodes_.back().detail = size;
  return ref;
}

Ref Graph::look_up(Op op, const Access& access, Ref a, Ref b, Ref c) {
  const auto key = same_bits<std::array<int32_t, 8>>(access);
  const auto [place, fresh] = access_numbers_.try_emplace(key, int(accesses_.size()));
  if (fresh) accesses_.push_back(access);
  return intern(op, a, b, c, place->second);
}

Ref Graph::constant(double value) {
  const double magnitude = std::fabs(value);
  Ref bits[2];
  std::memcpy(bits, &magnitude, sizeof bits);
  return negate(intern(Op::kConstant, bits[0], bits[1], 0), value < 0);
}

double Graph::value(Ref constant) const {
  double magnitude;
  std::memcpy(&magnitude, nodes_[index_of(constant)].args, sizeof magnitude);
  return is_negated(constant) ? -magnitude : magnitude;
}

// Scaling by a modest power of two is exact in both precisions, so it may be moved about.
bool Graph::is_power_of_two(Ref ref) const {
  int exponent;
  return is_constant(ref) && std::frexp(value(positive(ref)), &exponent) == 0.5 && std::abs(exponent) < 16;
}

Ref Graph::add(Ref a, Ref b) {
  if (a > b) std::swap(a, b);
  if (a == kZero) return b;
  if (is_constant(a) && is_constant(b)) return constant(value(a) + value(b));
  if (a == b) return multiply(constant(2), a);
  if (a == negate(b)) return kZero;
  const Node x = node(a), y = node(b);
  // The chain rule splits a selection into two halves; join them again.
  if (x.op == Op::kSelect && y.op == Op::kSelect && x.args[0] == y.args[0] &&
      ((x.args[1] == kZero && y.args[2] == kZero) || (x.args[2] == kZero && y.args[1] == kZero))) {
    const auto branch = [&](int k) {
      return add(negate(x.args[k], is_negated(a)), negate(y.args[k], is_negated(b)));
    };
    const Ref first = branch(1);
    return select(x.args[0], first, branch(2));
  }
  return negate(intern(Op::kAdd, positive(a), negate(b, is_negated(a)), 0), is_negated(a));
}

Ref Graph::multiply(Ref a, Ref b, Op op) {
  const bool negative = is_negated(a) != is_negated(b);
  a = positive(a), b = positive(b);
  if (a > b) std::swap(a, b);
  if (a == kZero) return kZero;
  if (a == kOne) return negate(b, negative);
  if (is_constant(a) && is_constant(b)) return negate(constant(value(a) * value(b)), negative);
  for (const auto& [factor, other] : {std::pair(a, b), std::pair(b, a)}) {
    const Node x = node(other);
    if (op == Op::kMaskedMul && x.op == Op::kSelect && positive(x.args[1]) <= kOne &&
        positive(x.args[2]) <= kOne)
      return negate(select(x.args[0], multiply(x.args[1], factor), multiply(x.args[2], factor)), negative);
  }
  for (const auto& [factor, other] : {std::pair(a, b), std::pair(b, a)}) {
    if (!is_constant(factor) || !std::isfinite(value(factor))) continue;
    op = Op::kMul;
    const Node x = node(other);
    for (int k = 0; k < 2 && x.op == Op::kMul; ++k)
      if (is_constant(x.args[k]) && (is_power_of_two(factor) || is_power_of_two(x.args[k])))
        return negate(multiply(multiply(factor, x.args[k]), x.args[1 - k]), negative);
  }
  return negate(intern(op, a, b, 0), negative);
}

Ref Graph::divide(Ref a, Ref b) {
  if (a == kZero) return kZero;
  if (is_power_of_two(b)) return multiply(a, constant(1 / value(b)));
  // A difference keeps its sign, since x - y and y - x are both +0 where they vanish.
  const Ref divisor = node(b).op == Op::kAdd ? b : positive(b);
  return negate(intern(Op::kDiv, positive(a), divisor, 0), is_negated(a) != (divisor != b));
}

Ref Graph::power(Ref a, Ref b) {
  if (!is_constant(b)) return intern(Op::kPow, a, b, 0);
  const double exponent = value(b);
  if (exponent == 0) return kOne;
  if (exponent == 0.5) return make(Op::kSqrt, a);
  if (exponent == -0.5) return make(Op::kDiv, kOne, make(Op::kSqrt, a));
  if (exponent != std::floor(exponent) || std::fabs(exponent) > 16) return intern(Op::kPow, a, b, 0);
  if (exponent < 0) return power(make(Op::kDiv, kOne, a), negate(b));
  const Ref root = power(a, constant(std::floor(exponent / 2)));
  return multiply(multiply(root, root), std::fmod(exponent, 2) == 1 ? a : kOne);
}

Ref Graph::select(Ref condition, Ref a, Ref b) {
  condition = positive(condition);
  if (is_constant(condition)) return condition == kZero ? b : a;
  const Node test = node(condition);
  if (test.op == Op::kEqual && test.args[0] == kZero) return select(test.args[1], b, a);
  if (test.op == Op::kNotEqual && test.args[0] == kZero) return select(test.args[1], a, b);
  const auto decided = [&](Ref branch, int k) {
    const Node x = node(branch);
    return x.op == Op::kSelect && x.args[0] == condition ? negate(x.args[k], is_negated(branch)) : branch;
  };
  a = decided(a, 1), b = decided(b, 2);
  if (a == b) return a;
  const bool negative = is_negated(a == kZero ? b : a);
  return negate(intern(Op::kSelect, condition, negate(a, negative), negate(b, negative)), negative);
}

Ref Graph::make(Op op, Ref a, Ref b, Ref c) {
  if (op == Op::kAdd) return add(a, b);
  if (is_product(op)) return multiply(a, b, op);
  if (op == Op::kSelect) return select(a, b, c);
  if (is_constant(a) && is_constant(b)) return constant(evaluate(op, value(a), value(b), 0.0));
  switch (op) {
    case Op::kNeg:
      return negate(a);
    case Op::kSub:
      return add(a, negate(b));
    case Op::kDiv:
      return divide(a, b);
    case Op::kPow:
      return power(a, b);
    case Op::kStop:
      return node(a).differentiable ? negate(intern(op, positive(a), 0, 0), is_negated(a)) : a;
    case Op::kNarrow:
      return node(a).op == op || node(a).boolean ? a : intern(op, a, 0, 0);
    case Op::kAbs:
    case Op::kCos:
    case Op::kCosh:
      return intern(op, positive(a), 0, 0);
    case Op::kEqual:
    case Op::kNotEqual:
      if (a > b) std::swap(a, b);
      if (op == Op::kNotEqual && a == kZero && node(b).boolean) return positive(b);
      return intern(op, a, b, 0);
    default:
      return intern(op, a, b, 0);
  }
}

// Short runs are chains, whose products fuse into their additions; long ones are halved to bound the rounding
// error.
Ref Graph::sum(const Ref* terms, size_t count) {
  if (count > 32) {
    const Ref first = sum(terms, count / 2);
    return add(first, sum(terms + count / 2, count - count / 2));
  }
  Ref total = kZero;
  for (size_t i = 0; i < count; ++i) total = add(total, terms[i]);
  return total;
}

void Graph::keep_rounded(Ref ref) { nodes_[index_of(ref)].rounded = is_product(node(ref).op); }

bool is_deciding(Op op) {
  constexpr Op kDeciding[] = {Op::kLess,  Op::kLessEqual, Op::kEqual, Op::kNotEqual, Op::kMax,   Op::kAbs,
                              Op::kFloor, Op::kRound,     Op::kFmod,  Op::kCopySign, Op::kSqrt,  Op::kPow,
                              Op::kLog,   Op::kLog1p,     Op::kAsin,  Op::kAcos,     Op::kAcosh, Op::kAtanh};
  return std::count(std::begin(kDeciding), std::end(kDeciding), op);
}

void Graph::round_before_decisions(const Refs& roots) {
  const Refs order = reachable(roots);
  std::vector<char> decides(size());
  for (auto ref = order.rbegin(); ref != order.rend(); ++ref) {
    const Node x = node(*ref);
    if (decides[index_of(*ref)]) keep_rounded(*ref);
    const bool all = decides[index_of(*ref)] || is_deciding(x.op);
    for (int k = 0; k < arity(x.op); ++k)
      decides[index_of(x.args[k])] |= all || (x.op == Op::kSelect && k == 0);
  }
}

Refs Graph::defer(Jacobian jacobian) {
  if (jacobian.y.size() * jacobian.columns() > kMaxNodes) throw TooLarge("its Jacobian has too many entries");
  Refs entries(jacobian.y.size() * jacobian.columns());
  const int number = static_cast<int>(jacobians_.size());
  jacobians_.push_back(std::move(jacobian));
  for (size_t i = 0; i < entries.size(); ++i)
    entries[i] = append({Op::kDerivative, {number, Ref(i), 0}, true});
  return entries;
}

Refs Graph::reachable(const Refs& roots) const {
  std::vector<char> needed(size());
  for (Ref root : roots) needed[index_of(root)] = true;
  Refs order;
  for (int i = size() - 1; i >= 0; --i) {
    if (!needed[i]) continue;
    order.push_back(2 * i);
    for (int k = 0; k < arity(nodes_[i].op); ++k) needed[index_of(nodes_[i].args[k])] = true;
  }
  std::reverse(order.begin(), order.end());
  return order;
}

}  // namespace solver::program
