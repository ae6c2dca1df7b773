#include "program/rewrite.h"

#include <algorithm>

#include "program/differentiate.h"

namespace solver::program {

constexpr Ref kUnknown = -1;

Rewriter::Rewriter(Graph& graph, const Refs& zeros, bool drop_stops)
    : graph_(graph), drop_stops_(drop_stops) {
  for (Ref zero : zeros) image(zero) = kZero;
  if (!zeros.empty()) symbolic_ = std::make_unique<Rewriter>(graph);
}

Ref& Rewriter::image(Ref ref) {
  if (index_of(ref) >= static_cast<int>(images_.size())) images_.resize(graph_.size(), kUnknown);
  return images_[index_of(ref)];
}

Ref Rewriter::derivative(int number, int entry) {
  if (!jacobians_.count(number)) {
    Jacobian jacobian = graph_.deferred(number);
    // Rebuilding y could replace a read by an equal one, so whoever names reads in x has resolved y already.
    const auto is_read = [&](Ref x) { return graph_.node(x).op == Op::kRead; };
    if (std::none_of(jacobian.x.begin(), jacobian.x.end(), is_read))
      jacobian.y = (symbolic_ ? *symbolic_ : *this)(jacobian.y);
    jacobians_[number] = differentiate(graph_, jacobian, *this);
  }
  return jacobians_[number][entry];
}

Ref Rewriter::operator()(Ref root) {
  if (image(root) != kUnknown) return known(root);
  // An explicit stack, since a graph can be as deep as it is large.
  for (Refs stack{root}; !stack.empty();) {
    const Ref ref = positive(stack.back());
    Node node = graph_.node(ref);
    if (node.op == Op::kSelect && image(node.args[0]) != kUnknown && graph_.is_constant(known(node.args[0])))
      node.args[1] = node.args[2] = node.args[known(node.args[0]) == kZero ? 2 : 1];
    int ready = 0;
    for (; ready < arity(node.op) && image(node.args[ready]) != kUnknown; ++ready)
      node.args[ready] = known(node.args[ready]);
    if (ready < arity(node.op)) {
      stack.push_back(node.args[ready]);
      continue;
    }
    const Ref result = node.op == Op::kDerivative ? derivative(node.args[0], node.args[1])
                       : ready == 0               ? ref
                       : is_lookup(node.op)       ? graph_.look_up(node.op, graph_.access(ref), node.args[0],
                                                                   node.args[1], node.args[2])
                       : node.op == Op::kStop && drop_stops_
                           ? node.args[0]
                           : graph_.make(node.op, node.args[0], node.args[1], node.args[2]);
    if (node.rounded) graph_.keep_rounded(result);
    image(ref) = narrowed_.count(ref) ? graph_.make(Op::kNarrow, result) : result;
    stack.pop_back();
  }
  return known(root);
}

Refs Rewriter::operator()(Refs refs) {
  for (Ref& ref : refs) ref = (*this)(ref);
  return refs;
}

void Rewriter::narrow_decisions(const Refs& roots, const Refs& unknowns) {
  const Refs order = graph_.reachable(roots);
  std::vector<char> varies(graph_.size()), decides(graph_.size());
  for (Ref unknown : unknowns) varies[index_of(unknown)] = true;
  for (Ref ref : order) {
    const Node x = graph_.node(ref);
    for (int k = 0; k < arity(x.op); ++k) varies[index_of(ref)] |= varies[index_of(x.args[k])];
  }
  for (auto ref = order.rbegin(); ref != order.rend(); ++ref) {
    const Node x = graph_.node(*ref);
    // Copies and look-ups round nothing, and may hold an address. An exponential that was rounded to zero
    // would keep its slope, which would no longer cancel that of a root.
    const bool copies = is_source(x.op) || is_lookup(x.op) || x.op == Op::kSelect || x.op == Op::kStop;
    if (decides[index_of(*ref)] && !copies && x.op != Op::kExp) narrowed_.insert(*ref);
    const bool all = decides[index_of(*ref)] || (is_deciding(x.op) && !varies[index_of(*ref)]);
    for (int k = 0; k < arity(x.op); ++k) {
      const int operand = index_of(x.args[k]);
      decides[operand] |= all || (x.op == Op::kSelect && k == 0 && !varies[operand]);
    }
  }
}

}  // namespace solver::program
