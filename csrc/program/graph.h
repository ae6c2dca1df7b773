// A graph of scalar operations in which equal subexpressions are one node and constants are folded on entry.
#pragma once

#include <array>
#include <cstddef>
#include <map>
#include <stdexcept>
#include <vector>

#include "program/lookup.h"

namespace solver::program {

// Twice a node's index, plus one for its negative. Negation is free, and a - b shares its node with b - a.
using Ref = int32_t;
using Refs = std::vector<Ref>;
constexpr Ref kZero = 0, kOne = 2;

inline int index_of(Ref ref) { return ref >> 1; }
inline bool is_negated(Ref ref) { return ref & 1; }
inline Ref positive(Ref ref) { return ref & ~1; }
inline Ref negate(Ref ref, bool really = true) { return ref == kZero ? ref : ref ^ Ref(really); }

struct TooLarge : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Operands precede their node. A constant keeps its bits in args, and a derivative its Jacobian and entry.
struct Node {
  Op op;
  Ref args[3];
  bool differentiable = false;  // A gradient can flow from here to an input.
  bool masked = false;          // A branch that was not taken can make this exactly zero.
  bool boolean = false;         // The value is 0 or 1.
  bool rounded = false;         // A product that no addition may absorb.
  int detail = 0;  // Of a look-up, the number of its access. Of an input that is a table, its size.
};

// Whether nothing in a graph determines the node's value, so that derivatives can be taken with respect to
// it.
inline bool is_source(Op op) { return op == Op::kLoad || op == Op::kRead; }

// Whether an operand's last bit can decide which branch the operation takes, or whether it is finite.
bool is_deciding(Op op);

// The derivatives of y with respect to the inputs x, row by row. Given a `direction`, which is like x, it has
// one column: the derivative along that.
struct Jacobian {
  Refs y, x, direction;

  size_t columns() const { return direction.empty() ? x.size() : 1; }
};

class Graph {
 public:
  Graph();

  Ref input();
  Ref constant(double value);
  Ref make(Op op, Ref a, Ref b = kZero, Ref c = kZero);
  Ref add(Ref a, Ref b);
  Ref multiply(Ref a, Ref b, Op op = Op::kMul);
  Ref select(Ref condition, Ref a, Ref b);
  Ref sum(const Ref* terms, size_t count);

  // An input that stands for a whole operand of `size` scalars. Only look-ups may use it.
  Ref table(int size);
  int table_size(Ref ref) const { return node(ref).op == Op::kLoad ? node(ref).detail : 0; }
  Ref look_up(Op op, const Access& access, Ref a, Ref b = kZero, Ref c = kZero);
  Access access(Ref lookup) const { return accesses_[node(lookup).detail]; }

  // Keeps a product out of fused multiply-adds, and does nothing to any other node.
  void keep_rounded(Ref ref);
  // The same for each product whose last bit can decide whether a root is finite, or which branch it takes.
  // Fused, a * a - b * b is not zero for a = b.
  void round_before_decisions(const Refs& roots);

  // Placeholders, which a Rewriter expands once it is known which inputs are zero.
  Refs defer(Jacobian jacobian);
  const Jacobian& deferred(int number) const { return jacobians_[number]; }

  int size() const { return static_cast<int>(nodes_.size()); }
  Node node(Ref ref) const { return nodes_[index_of(ref)]; }  // By value: any addition moves the nodes.
  bool is_constant(Ref ref) const { return node(ref).op == Op::kConstant; }
  double value(Ref constant) const;

  // The nodes that the roots are computed from, operands first.
  Refs reachable(const Refs& roots) const;

 private:
  Ref append(const Node& node);
  Ref intern(Op op, Ref a, Ref b, Ref c, int detail = 0);
  size_t bucket(const Node& node) const;
  Ref divide(Ref a, Ref b);
  Ref power(Ref a, Ref b);
  bool is_power_of_two(Ref ref) const;

  std::vector<Node> nodes_;
  std::vector<int> table_;  // Open addressing; -1 is free.
  std::vector<Jacobian> jacobians_;
  std::vector<Access> accesses_;
  std::map<std::array<int32_t, 8>, int> access_numbers_;
};

}  // namespace solver::program
