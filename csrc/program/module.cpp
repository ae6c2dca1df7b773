// The Python interface. Graph methods hold the GIL throughout, which is what makes a shared graph
// thread-safe.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "common/isa.h"
#include "program/assemble.h"
#include "program/bind_code.h"
#include "program/bind_lookups.h"
#include "program/bind_rows.h"
#include "program/bind_runner.h"
#include "program/bind_trees.h"
#include "program/rewrite.h"

namespace py = pybind11;

namespace solver::program {
namespace {

Refs checked_inputs(const Graph& graph, const Nodes& nodes) {
  const Refs refs = checked(graph, nodes);
  for (Ref ref : refs)
    if (is_negated(ref) || !is_source(graph.node(ref).op))
      throw std::invalid_argument("a node is not an input");
  return refs;
}

Op graph_operation(int opcode, size_t operands) {
  const Op op = static_cast<Op>(opcode);
  const bool fused = op == Op::kNegAdd || (is_product(op) && op != product_in(op));
  if (op < Op::kAdd || op > Op::kStop || fused || is_lookup(op) || int(operands) != arity(op))
    throw std::invalid_argument("not an operation of a graph, or the wrong number of operands");
  return op;
}

Ref make(Graph& graph, int opcode, const py::args& operands) {
  const Op op = graph_operation(opcode, operands.size());
  Ref args[3] = {kZero, kZero, kZero};
  for (size_t k = 0; k < operands.size(); ++k) args[k] = checked(graph, operands[k].cast<int64_t>());
  return graph.make(op, args[0], args[1], args[2]);
}

Nodes apply(Graph& graph, int opcode, const std::vector<Nodes>& operands) {
  const Op op = graph_operation(opcode, operands.size());
  Refs args[3];
  for (size_t k = 0; k < operands.size(); ++k) {
    if (shape_of(operands[k]) != shape_of(operands[0]))
      throw std::invalid_argument("operands differ in shape");
    args[k] = checked(graph, operands[k]);
  }
  for (Refs& arg : args) arg.resize(args[0].size(), kZero);
  return tabulate(shape_of(operands[0]),
                  [&](size_t i) { return graph.make(op, args[0][i], args[1][i], args[2][i]); });
}

Nodes sum(Graph& graph, const Nodes& terms) {
  Shape shape = shape_of(terms);
  if (shape.empty()) throw std::invalid_argument("there is no axis to sum over");
  const size_t count = shape.back();
  shape.pop_back();
  const Refs refs = checked(graph, terms);
  return tabulate(shape, [&](size_t i) { return graph.sum(refs.data() + i * count, count); });
}

std::vector<Nodes> rewritten(const Graph& graph, Rewriter& rewrite, const std::vector<Nodes>& outputs) {
  std::vector<Nodes> result;
  for (const Nodes& output : outputs) {
    const Refs refs = checked(graph, output);
    result.push_back(tabulate(shape_of(output), [&](size_t i) { return rewrite(refs[i]); }));
  }
  return result;
}

std::vector<Nodes> resolve(Graph& graph, const std::vector<Nodes>& outputs, const Nodes& zeros) {
  Rewriter rewrite(graph, checked_inputs(graph, zeros));
  return rewritten(graph, rewrite, outputs);
}

std::vector<Nodes> narrow_decisions(Graph& graph, const std::vector<Nodes>& outputs, const Nodes& unknowns) {
  Rewriter rewrite(graph);
  for (const Nodes& output : outputs)
    rewrite.narrow_decisions(checked(graph, output), checked_inputs(graph, unknowns));
  return rewritten(graph, rewrite, outputs);
}

// An instruction as nodes. A graph has no fused operations; assembling it finds them again, and no others.
Ref unfused(Graph& graph, Op op, Ref a, Ref b, Ref c) {
  if (op == Op::kNegAdd) return negate(graph.make(Op::kAdd, a, b));
  if (!is_product(op)) return graph.make(op, a, b, c);
  const Op plain = with_product(op, Op::kMul);
  const bool negative = plain == Op::kNegMul || plain == Op::kNegMulAdd || plain == Op::kNegMulSub;
  const Ref product = negate(graph.make(product_in(op), a, b), negative);
  if (arity(op) == 2) return graph.keep_rounded(product), product;
  return graph.make(Op::kAdd, product, negate(c, plain == Op::kMulSub || plain == Op::kNegMulSub));
}

// Adds `count` instances of a program to the graph. Operands and outputs are (count, size) nodes.
std::vector<Nodes> splice(Graph& graph, const Code& code, const std::vector<Nodes>& operands,
                          py::ssize_t count) {
  require(operands.size() == code.operand_sizes.size(), "the program takes another number of operands");
  require(code.accesses.empty(), "a program with look-ups cannot be spliced");
  std::vector<Refs> from;
  for (const Nodes& operand : operands) {
    require(operand.size() == count * code.operand_sizes[from.size()], "an operand has the wrong size");
    from.push_back(checked(graph, operand));
  }
  std::vector<Nodes> outputs;
  for (int64_t size : code.output_sizes) outputs.emplace_back(Shape{count, size});
  Refs registers(code.registers, kZero);
  for (py::ssize_t k = 0; k < count; ++k) {
    for (const auto& [op, target, a, b, c] : code.instructions) {
      if (op == Op::kStore) {
        outputs[target].mutable_at(k, b) = registers[a];
      } else if (op == Op::kLoad) {
        registers[target] = from[a][k * code.operand_sizes[a] + b];
      } else if (op == Op::kConstant) {
        registers[target] = graph.constant(code.constants[a]);
      } else {
        const auto operand = [&, op = op](int place, int number) {
          return place < arity(op) ? registers[number] : kZero;
        };
        registers[target] = unfused(graph, op, registers[a], operand(1, b), operand(2, c));
      }
    }
  }
  return outputs;
}

Code assemble_arrays(Graph& graph, const std::vector<Nodes>& operands, const std::vector<Nodes>& outputs,
                     const std::vector<int>& sums) {
  Rewriter symbolic(graph), values(graph, {}, true);
  std::vector<Refs> from, to;
  for (const Nodes& operand : operands) from.push_back(checked_inputs(graph, operand));
  for (const Nodes& output : outputs) to.push_back(values(symbolic(checked(graph, output))));
  Code code = assemble(graph, from, to);
  require(sums.size() <= to.size() &&
              std::all_of(sums.begin(), sums.end(), [&](int i) { return i < int(from.size()); }),
          "a sum names an output or an operand that does not exist");
  std::copy(sums.begin(), sums.end(), code.sums.begin());
  return code;
}

py::dict opcodes() {
  py::dict table;
  table["Constant"] = int(Op::kConstant), table["Load"] = int(Op::kLoad), table["Store"] = int(Op::kStore);
  table["Stop"] = int(Op::kStop);
#define X(name, ...) table[#name] = int(Op::k##name);
  SOLVER_ARITHMETIC(X)
#undef X
  return table;
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  module.attr("OPCODES") = opcodes();
  module.def("isa", isa_name);
  py::register_exception<TooLarge>(module, "TooLarge");

  bind_runner(module);
  bind_trees(module);
  module.def("sum_rows", sum_rows);

  py::class_<Code>(module, "Code")
      .def("run", run)
      .def_property_readonly("size", [](const Code& code) { return code.instructions.size(); })
      .def_readonly("registers", &Code::registers)
      .def_readonly("operand_sizes", &Code::operand_sizes)
      .def_readonly("output_sizes", &Code::output_sizes)
      .def_property_readonly(
          "constants",
          [](const Code& code) { return Numbers<double>(code.constants.size(), code.constants.data()); })
      .def_property_readonly("accesses",
                             [](const Code& code) {
                               return Numbers<int32_t>(
                                   Shape{py::ssize_t(code.accesses.size()), sizeof(Access) / sizeof(int32_t)},
                                   reinterpret_cast<const int32_t*>(code.accesses.data()));
                             })
      .def_property_readonly("instructions", [](const Code& code) {
        static_assert(sizeof(Instruction) == 5 * sizeof(int32_t));
        return Numbers<int32_t>(Shape{py::ssize_t(code.instructions.size()), 5},
                                reinterpret_cast<const int32_t*>(code.instructions.data()));
      });

  py::class_<Graph> graphs(module, "Graph");
  bind_lookups(module, graphs);
  graphs.def(py::init<>())
      .def("copy", [](const Graph& graph) { return graph; })
      .def("inputs",
           [](Graph& graph, const Shape& shape) {
             return tabulate(shape, [&](size_t) { return graph.input(); });
           })
      .def("constants",
           [](Graph& graph, const Numbers<double>& values) {
             return tabulate(shape_of(values), [&](size_t i) { return graph.constant(values.data()[i]); });
           })
      .def("values",
           [](const Graph& graph, const Nodes& nodes) -> std::optional<Numbers<double>> {
             const Refs refs = checked(graph, nodes);
             for (Ref ref : refs)
               if (!graph.is_constant(ref)) return std::nullopt;
             return tabulate<double>(shape_of(nodes), [&](size_t i) { return graph.value(refs[i]); });
           })
      .def("constant", &Graph::constant)
      .def("make", make)
      .def("apply", apply)
      .def("sum", sum)
      .def("round_before_decisions",
           [](Graph& graph, const Nodes& roots) { graph.round_before_decisions(checked(graph, roots)); })
      .def("jacobian",
           [](Graph& graph, const Nodes& y, const Nodes& x) {
             const Refs entries = graph.defer({checked(graph, y), checked_inputs(graph, x), {}});
             return tabulate({y.size(), x.size()}, [&](size_t i) { return entries[i]; });
           })
      .def("derivative_along",
           [](Graph& graph, const Nodes& y, const Nodes& x, const Nodes& direction) {
             require(x.size() && direction.size() == x.size(), "a direction has an entry for each input");
             const Refs entries =
                 graph.defer({checked(graph, y), checked_inputs(graph, x), checked(graph, direction)});
             return tabulate(shape_of(y), [&](size_t i) { return entries[i]; });
           })
      .def("splice", splice)
      .def("resolve", resolve)
      .def("narrow_decisions", narrow_decisions)
      .def("assemble", assemble_arrays, py::arg("operands"), py::arg("outputs"),
           py::arg("sums") = std::vector<int>());
}

}  // namespace solver::program
