#pragma once

#include "program/rewrite.h"

namespace solver::program {

// The entries of a Jacobian whose y holds no deferred derivative, evaluated where `at` says.
Refs differentiate(Graph& graph, const Jacobian& jacobian, Rewriter& at);

}  // namespace solver::program
