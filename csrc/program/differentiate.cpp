// Differentiation by vertex elimination (Griewank and Walther, Evaluating Derivatives, chapter 9).
//
// Each edge of the graph is labelled with its partial derivative. Eliminating a vertex joins its predecessors
// to its successors by the chain rule; when only inputs and outputs remain, the labels are the Jacobian.
// Forward and reverse mode are two orders of elimination. The labels are folded first, so the orders compete
// on their real cost.
#include "program/differentiate.h"

#include <algorithm>
#include <limits>
#include <optional>
#include <queue>
#include <unordered_map>

#include "program/assemble.h"
#include "program/singularities.h"

namespace solver::program {
namespace {

// The derivative of a node with respect to its operand k. At kinks it is the one that torch chooses.
Ref partial(Graph& g, Ref ref, int k, Rewriter& at) {
  const Node node = g.node(ref);
  if (node.op == Op::kAdd || node.op == Op::kNarrow) return kOne;
  if (is_product(node.op)) return at(node.args[1 - k]);
  if (node.op == Op::kSelect) return g.select(at(node.args[0]), k == 1 ? kOne : kZero, k == 1 ? kZero : kOne);
  const Ref a = at(node.args[0]), b = at(node.args[1]), value = at(ref);
  const auto inverse = [&](Ref x) { return g.make(Op::kDiv, kOne, x); };
  const auto square = [&](Ref x) { return g.multiply(x, x); };
  const auto one_minus_square = [&](Ref x) { return g.multiply(g.add(kOne, negate(x)), g.add(kOne, x)); };
  const auto sign = [&](Ref x) {
    return g.add(g.make(Op::kLess, kZero, x), negate(g.make(Op::kLess, x, kZero)));
  };
  switch (node.op) {
    case Op::kDiv:
      return k == 0 ? inverse(b) : negate(g.multiply(value, inverse(b)));
    case Op::kAbs:
      return sign(a);
    case Op::kCopySign:
      return k == 0 ? g.multiply(sign(a), sign(value)) : kZero;
    case Op::kMax:
      return g.select(k == 0 ? g.make(Op::kLess, a, b) : g.make(Op::kLess, b, a), kZero,
                      g.select(g.make(Op::kEqual, a, b), g.constant(0.5), kOne));
    case Op::kFmod:
      return k == 0 ? kOne : g.make(Op::kRound, g.make(Op::kDiv, g.add(value, negate(a)), b));
    case Op::kSqrt:
      return g.multiply(g.constant(0.5), inverse(value));
    case Op::kHypot:
      return g.select(value, g.make(Op::kDiv, k == 0 ? a : b, value), kZero);
    case Op::kPow:
      if (k == 0) {
        // At b = 0 only a = 0 needs the mask; elsewhere it would lose the mixed second derivative.
        const Ref slope = g.multiply(b, g.make(Op::kPow, a, g.add(b, negate(kOne))));
        return g.is_constant(b) ? slope : g.select(b, slope, g.select(a, slope, kZero));
      }
      return g.select(g.select(a, g.select(value, kZero, kOne), g.make(Op::kLessEqual, kZero, b)), kZero,
                      g.multiply(value, g.make(Op::kLog, a)));
    case Op::kExp:
      return value;
    case Op::kExpm1:
      return g.make(Op::kExp, a);  // Far below zero, value + 1 has no digits left.
    case Op::kLog:
      return inverse(a);
    case Op::kLog1p:
      return inverse(g.add(kOne, a));
    case Op::kSin:
      return g.make(Op::kCos, a);
    case Op::kCos:
      return negate(g.make(Op::kSin, a));
    case Op::kTan:
      return g.add(kOne, square(value));
    case Op::kAsin:
    case Op::kAcos:
      return negate(inverse(g.make(Op::kSqrt, one_minus_square(a))), node.op == Op::kAcos);
    case Op::kAtan2: {
      const Ref radius = g.add(square(a), square(b));
      return g.multiply(k == 0 ? b : negate(a), inverse(g.select(radius, radius, g.constant(INFINITY))));
    }
    case Op::kSinh:
      return g.make(Op::kCosh, a);
    case Op::kCosh:
      return g.make(Op::kSinh, a);
    case Op::kTanh:
      return g.add(kOne, negate(square(value)));
    case Op::kAsinh:
      return inverse(g.make(Op::kSqrt, g.add(square(a), kOne)));
    case Op::kAcosh:
      return inverse(g.make(Op::kSqrt, negate(one_minus_square(a))));
    case Op::kAtanh:
      return inverse(one_minus_square(a));
    case Op::kErf:
    case Op::kErfc:
      return negate(g.multiply(g.constant(M_2_SQRTPI), g.make(Op::kExp, negate(square(a)))),
                    node.op == Op::kErfc);
    default:
      throw std::logic_error("an operation has no derivative rule");
  }
}

struct Edge {
  int from, to;
  Ref label;
  bool saturates = false;  // The label is zero where an operation along the edge has an infinite argument.
};

// A branch that was not taken, or a saturated operation, contributes nothing, even beside an infinite slope.
Edge chain(Graph& g, const Edge& a, const Edge& b) {
  const bool saturates = a.saturates || b.saturates;
  const bool masks = saturates || g.node(a.label).masked || g.node(b.label).masked;
  return {a.from, b.to, g.multiply(a.label, b.label, masks ? Op::kMaskedMul : Op::kMul), saturates};
}

// Vertices are numbered inputs first, then intermediates with operands first, then outputs.
struct Linearization {
  int inputs, intermediates, outputs;
  std::vector<Edge> edges;
};

Linearization linearize(Graph& g, const Jacobian& jacobian, Rewriter& at) {
  const Refs order = g.reachable(jacobian.y);
  std::vector<char> varies(g.size()), matters(g.size());
  std::vector<int> vertex(g.size(), -1);
  for (Ref x : jacobian.x) varies[index_of(x)] = true;
  for (Ref ref : order) {
    const Node node = g.node(ref);
    for (int k = 0; node.differentiable && k < arity(node.op); ++k)
      varies[index_of(ref)] |= varies[index_of(node.args[k])];
  }

  Singularities singular(g, order, varies, at);
  std::vector<Edge> partials;
  for (Ref y : jacobian.y) matters[index_of(y)] = true;
  for (auto ref = order.rbegin(); ref != order.rend(); ++ref) {
    if (!matters[index_of(*ref)] || !varies[index_of(*ref)]) continue;
    const Node node = g.node(*ref);
    for (int k = node.op == Op::kSelect; k < arity(node.op); ++k) {
      if (!varies[index_of(node.args[k])]) continue;
      const Ref slope = singular.finite_where_held(node, k, partial(g, *ref, k, at));
      const Ref label = negate(singular.flat_where_saturated(*ref, k, slope), is_negated(node.args[k]));
      if (label == kZero) continue;
      matters[index_of(node.args[k])] = true;
      partials.push_back({index_of(node.args[k]), index_of(*ref), label, singular.saturates(*ref, k)});
    }
  }

  Linearization result{int(jacobian.columns()), 0, int(jacobian.y.size()), {}};
  for (int i = 0; i < int(jacobian.x.size()); ++i) {
    if (vertex[index_of(jacobian.x[i])] >= 0)
      throw std::invalid_argument("a Jacobian's inputs must be distinct");
    const int own = jacobian.direction.empty() ? i : result.inputs + result.intermediates++;
    vertex[index_of(jacobian.x[i])] = own;
    if (own != i) result.edges.push_back({0, own, at(jacobian.direction[i])});
  }
  for (auto edge = partials.rbegin(); edge != partials.rend(); ++edge) {
    if (vertex[edge->from] < 0) continue;
    if (vertex[edge->to] < 0) vertex[edge->to] = result.inputs + result.intermediates++;
    result.edges.push_back({vertex[edge->from], vertex[edge->to], edge->label, edge->saturates});
  }
  for (int i = 0; i < result.outputs; ++i)
    if (const Ref y = jacobian.y[i]; vertex[index_of(y)] >= 0)
      result.edges.push_back(
          {vertex[index_of(y)], result.inputs + result.intermediates + i, negate(kOne, is_negated(y))});
  return result;
}

enum class Order { kGreedy, kForward, kReverse };

class Elimination {
 public:
  Elimination(Graph& graph, const Linearization& problem)
      : graph_(graph),
        first_(problem.inputs),
        last_(first_ + problem.intermediates),
        vertices_(last_ + problem.outputs) {
    for (const Edge& edge : problem.edges) connect(edge);
  }

  size_t products() const { return products_; }

  // The Jacobian, unless it takes more than `budget` products.
  std::optional<Refs> run(Order order, size_t budget) {
    using Candidate = std::pair<int64_t, int>;
    std::priority_queue<Candidate, std::vector<Candidate>, std::greater<>> queue;
    const auto priority = [&](int v) -> int64_t {
      const int64_t in = vertices_[v].in_degree, out = vertices_[v].out_degree;
      return order == Order::kForward ? v : order == Order::kReverse ? -v : in * out;
    };
    const auto offer = [&](int v) {
      if (v >= first_ && v < last_) queue.emplace(priority(v), v);
    };
    for (int v = first_; v < last_; ++v) offer(v);
    while (!queue.empty()) {
      const auto [cost, v] = queue.top();
      queue.pop();
      if (vertices_[v].gone || cost != priority(v)) continue;
      products_ += size_t(vertices_[v].in_degree) * vertices_[v].out_degree;
      if (products_ > budget) return std::nullopt;
      eliminate(v);
      if (order != Order::kGreedy) continue;
      for (int e : vertices_[v].in) offer(edges_[e].from);
      for (int e : vertices_[v].out) offer(edges_[e].to);
    }
    Refs entries((vertices_.size() - last_) * first_, kZero);
    for (int e = 0; e < int(edges_.size()); ++e)
      if (const Edge& edge = edges_[e]; edge.from < first_ && edge.to >= last_)
        entries[size_t(edge.to - last_) * first_ + edge.from] = summed(e).label;
    return entries;
  }

 private:
  struct Vertex {
    std::vector<int> in, out;  // Edges, including those whose other end is gone.
    int in_degree = 0, out_degree = 0;
    bool gone = false;
  };

  void connect(const Edge& edge) {
    const int from = edge.from, to = edge.to;
    const auto [place, fresh] = edge_from_ends_.try_emplace(int64_t(from) << 32 | to, int(edges_.size()));
    if (!fresh) {
      terms_[place->second].push_back(edge.label);
      edges_[place->second].saturates |= edge.saturates;
      return;
    }
    edges_.push_back(edge), terms_.push_back({edge.label});
    vertices_[from].out.push_back(place->second), ++vertices_[from].out_degree;
    vertices_[to].in.push_back(place->second), ++vertices_[to].in_degree;
  }

  // A label is summed by halves. In one long chain, its terms would wait in registers for their turn.
  const Edge& summed(int e) {
    edges_[e].label = graph_.sum(terms_[e].data(), terms_[e].size());
    return edges_[e];
  }

  void eliminate(int v) {
    auto &in = vertices_[v].in, &out = vertices_[v].out;
    in.erase(std::remove_if(in.begin(), in.end(), [&](int e) { return vertices_[edges_[e].from].gone; }),
             in.end());
    out.erase(std::remove_if(out.begin(), out.end(), [&](int e) { return vertices_[edges_[e].to].gone; }),
              out.end());
    vertices_[v].gone = true;
    for (int e : in) --vertices_[summed(e).from].out_degree;
    for (int f : out) --vertices_[summed(f).to].in_degree;
    for (int e : in)
      for (int f : out)
        if (const Edge edge = chain(graph_, edges_[e], edges_[f]); edge.label != kZero) connect(edge);
  }

  Graph& graph_;
  const int first_, last_;  // The range of the intermediates.
  std::vector<Vertex> vertices_;
  std::vector<Edge> edges_;
  std::vector<Refs> terms_;  // Of each edge's label.
  std::unordered_map<int64_t, int> edge_from_ends_;
  size_t products_ = 0;
};

}  // namespace

Refs differentiate(Graph& graph, const Jacobian& jacobian, Rewriter& at) {
  const Linearization problem = linearize(graph, jacobian, at);
  const Refs values = at(jacobian.y);
  const bool tall = problem.inputs <= problem.outputs;
  Refs best;
  size_t best_size = std::numeric_limits<size_t>::max(), budget = size_t(1) << 22;
  for (Order order :
       {tall ? Order::kForward : Order::kReverse, Order::kGreedy, tall ? Order::kReverse : Order::kForward}) {
    Elimination elimination(graph, problem);
    const std::optional<Refs> entries = elimination.run(order, budget);
    if (!entries) continue;
    budget = std::min(budget, 2 * elimination.products());
    Refs roots = values;
    roots.insert(roots.end(), entries->begin(), entries->end());
    if (const size_t size = count_instructions(graph, roots); size < best_size)
      best = *entries, best_size = size;
  }
  if (best_size == std::numeric_limits<size_t>::max())
    throw TooLarge("its derivatives need too many scalar operations");
  return best;
}

}  // namespace solver::program
