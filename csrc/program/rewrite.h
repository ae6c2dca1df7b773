// Rebuilds expressions with some inputs replaced by zero and the deferred Jacobians expanded.
#pragma once

#include <map>
#include <memory>
#include <set>

#include "program/graph.h"

namespace solver::program {

class Rewriter {
 public:
  // Stop-gradients may be dropped only from expressions that will never be differentiated.
  explicit Rewriter(Graph& graph, const Refs& zeros = {}, bool drop_stops = false);

  Ref operator()(Ref ref);
  Refs operator()(Refs refs);

  // Rounds to float32 each step towards a decision that none of the `unknowns` takes part in, such as a bin
  // or a mask that is computed from data. Run in float64, the expressions then decide as they do in float32.
  void narrow_decisions(const Refs& roots, const Refs& unknowns);

 private:
  Ref& image(Ref ref);
  Ref known(Ref ref) { return negate(image(ref), is_negated(ref)); }
  Ref derivative(int jacobian, int entry);

  Graph& graph_;
  const bool drop_stops_;
  Refs images_;
  std::set<Ref> narrowed_;
  std::map<int, Refs> jacobians_;
  std::unique_ptr<Rewriter>
      symbolic_;  // Keeps every input: what is differentiated must not be substituted first.
};

}  // namespace solver::program
