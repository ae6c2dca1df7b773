// The Python boundary: checks every size and index, then releases the GIL. _native.pyi describes the
// interface.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "cholesky/numeric.h"
#include "cholesky/qr.h"
#include "common/isa.h"
#include "common/launch.h"

namespace py = pybind11;

namespace solver {
namespace {

using Integers = py::array_t<int64_t, py::array::c_style>;

void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

// A read-only view that keeps its owner alive: (n,) for integers and (n, fields) for records.
template <class Field, class Record>
py::array view(const std::vector<Record>& records, py::handle owner) {
  std::vector<py::ssize_t> shape{static_cast<py::ssize_t>(records.size())};
  if (!std::is_same_v<Field, Record>) shape.push_back(sizeof(Record) / sizeof(Field));
  py::array_t<Field> array(shape, reinterpret_cast<const Field*>(records.data()), owner);
  array.attr("setflags")(py::arg("write") = false);
  return array;
}

template <class Field, class Owner, class Record>
auto member(std::vector<Record> Owner::* records) {
  return [records](py::object self) { return view<Field>(self.cast<const Owner&>().*records, self); };
}

std::optional<Argument> optional(py::handle tensor, const char* name) {
  return tensor.is_none() ? std::nullopt : std::optional(Argument(tensor, name));
}

template <class T>
Pointer<T> if_given(const std::optional<Argument>& array, const Binding& binding, int64_t size) {
  return array ? array->as<T>(binding, size) : Pointer<T>();
}

template <class T>
std::vector<T*> resolved(const std::vector<Pointer<T>>& pointers, const Frame& frame) {
  std::vector<T*> arrays;
  for (const Pointer<T>& pointer : pointers) arrays.push_back(pointer(frame));
  return arrays;
}

// A Jacobian's or Hessian's blocks, for each group. An optional one that is not given has no rows.
template <class T>
struct Matrix {
  std::vector<Blocks<T>> groups;
  std::vector<Pointer<const T>> values;

  Matrix(const Structure& structure, const std::vector<Argument>& tensors, const Binding& binding,
         int64_t batch, bool optional = false) {
    require(batch >= 0, "the batch size is negative");
    if (optional && tensors.empty()) {
      for (const Group& group : structure.groups) groups.push_back({nullptr, group.costs, 0, group.width()});
      values.resize(groups.size());
      return;
    }
    require(tensors.size() == structure.groups.size(), "there must be one tensor of blocks for each group");
    for (const Group& group : structure.groups) {
      const Argument& buffer = tensors[groups.size()];
      const int64_t per_row = batch * group.costs * group.width(),
                    rows = per_row ? buffer.size(binding) / per_row : 0;
      groups.push_back({nullptr, group.costs, narrow(rows), group.width()});
      values.push_back(buffer.as<const T>(binding, per_row * rows));
    }
  }

  std::vector<Blocks<T>> operator()(const Frame& frame) const {
    std::vector<Blocks<T>> blocks = groups;
    for (size_t g = 0; g < blocks.size(); ++g) blocks[g].values = values[g](frame);
    return blocks;
  }

  // Residuals, or products of their shape. Blocks without columns do not tell their number of rows, so these
  // do.
  template <class P>
  std::vector<Pointer<P>> read_residuals(const std::vector<Argument>& tensors, const Binding& binding,
                                         int64_t batch) {
    require(tensors.size() == groups.size(), "there must be one tensor of residuals for each group");
    std::vector<Pointer<P>> residuals;
    for (Blocks<T>& group : groups) {
      const Argument& buffer = tensors[residuals.size()];
      if (!group.width && batch && group.costs)
        group.rows = narrow(buffer.size(binding) / (batch * group.costs));
      residuals.push_back(buffer.as<P>(binding, batch * group.costs * group.rows));
    }
    return residuals;
  }
};

Structure make_structure(const Integers& block_sizes, const std::vector<Integers>& groups) {
  require(block_sizes.ndim() == 1, "block_sizes must have one axis");
  std::vector<Members> members;
  for (const Integers& group : groups) {
    require(group.ndim() == 2, "a group must have two axes");
    members.push_back({group.data(), group.shape(0), group.shape(1)});
  }
  return Structure(block_sizes.data(), block_sizes.size(), members);
}

// Python's objects refer to their structure, so they cannot be paired with another.
struct BlockGraph : Graph {
  const Structure& structure;
  explicit BlockGraph(const Structure& structure) : Graph(structure), structure(structure) {}
};

struct Analysis : Symbolic {
  const Structure& structure;
  Analysis(const BlockGraph& graph, const EliminationTree& tree)
      : Symbolic(graph.structure, graph, tree), structure(graph.structure) {}
};

// The two ways to factor. They refer to a graph, and are cheap to copy.
struct Cholesky {
  const Symbolic& layout;
  const Structure& structure;
  int64_t storage;
  Cholesky(const Analysis& analysis)
      : layout(analysis), structure(analysis.structure), storage(analysis.storage) {}

  template <class T>
  using Kernels = Numeric<T>;
};

struct Qr {
  const Structure &layout, &structure;
  int64_t storage;
  explicit Qr(const Structure& structure)
      : layout(structure), structure(structure), storage(int64_t{structure.size()} * structure.size()) {}
  Qr(const Analysis& analysis) : Qr(analysis.structure) {}

  template <class T>
  using Kernels = DenseQr<T>;
};

// A kernel's first argument is a graph, in which it runs on tensors. Or it is this, and the kernel is
// recorded on placeholders, for whichever graph the recording will be bound to.
template <class Method>
struct Recorded {};

// `check(graph, binding)` gives the launch.
template <class Graph, class Check>
void submit(const Graph& graph, py::handle, int64_t batch, int threads, const Check& check) {
  run_now([&](const Binding& binding) { return check(graph, binding); }, batch, threads);
}

template <class Method, class Check>
void submit(const Recorded<Method>&, py::handle placeholder, int64_t, int, const Check& check) {
  record(placeholder, [check](const Binding& binding) {
    require(binding.analysis, "a sparse kernel needs an analysis");
    return check(*static_cast<const Analysis*>(binding.analysis), binding);
  });
}

const Structure& structure_of(const Structure& structure) { return structure; }
const Structure& structure_of(const Analysis& analysis) { return analysis.structure; }

template <class Self>
void matvec(const Self& self, const py::list& blocks, py::handle x, const py::list& out, int64_t batch,
            int threads) {
  const Argument input(x, "x");
  with_dtype(input, [&](auto zero) {
    using T = decltype(zero);
    const auto check = [input, batch, blocks = arguments(blocks, "blocks"),
                        out = arguments(out, "residuals")](const auto& graph, const Binding& binding) {
      const Structure& structure = structure_of(graph);
      Matrix<T> matrix(structure, blocks, binding, batch);
      auto products = matrix.template read_residuals<T>(out, binding, batch);
      return [&structure, matrix = std::move(matrix), products = std::move(products),
              vector = input.as<const T>(binding, batch * structure.size())](const Frame& f) {
        Numeric<T>::matvec(structure, {f.batch, f.threads}, matrix(f), vector(f), resolved(products, f));
      };
    };
    submit(self, x, batch, threads, check);
  });
}

template <class Self>
void rmatvec(const Self& self, const py::list& blocks, const py::list& residuals, py::handle gradient,
             py::handle diagonal, int64_t batch, int threads) {
  require(!gradient.is_none() || !diagonal.is_none(), "ask for the gradient, the diagonal or both");
  const auto gradients = optional(gradient, "gradient"), diagonals = optional(diagonal, "diagonal");
  with_dtype(gradients ? *gradients : *diagonals, [&](auto zero) {
    using T = decltype(zero);
    const auto check = [gradients, diagonals, batch, blocks = arguments(blocks, "blocks"),
                        residuals = arguments(residuals, "residuals")](const auto& graph,
                                                                       const Binding& binding) {
      const Structure& structure = structure_of(graph);
      Matrix<T> matrix(structure, blocks, binding, batch);
      std::vector<Pointer<const T>> rs;
      if (gradients) rs = matrix.template read_residuals<const T>(residuals, binding, batch);
      return [&structure, matrix = std::move(matrix), rs = std::move(rs),
              g = if_given<T>(gradients, binding, batch * structure.size()),
              d = if_given<T>(diagonals, binding, batch * structure.size())](const Frame& f) {
        Numeric<T>::rmatvec(structure, {f.batch, f.threads}, matrix(f), resolved(rs, f), g(f), d(f));
      };
    };
    submit(self, gradients ? gradient : diagonal, batch, threads, check);
  });
}

// Only backward passes need it, and they are not recorded.
void outer(const Structure& structure, const std::vector<py::list>& us, const py::list& vs,
           const py::list& out, int64_t batch, int threads) {
  require(!us.empty() && us.size() == vs.size() && us.size() <= kOuterTerms,
          "it takes one or two pairs of factors");
  with_dtype(Argument(py::object(vs[0]), "a factor"), [&](auto zero) {
    using T = decltype(zero);
    Matrix<T> matrix(structure, arguments(out, "blocks"), {}, batch);
    std::vector<std::vector<const T*>> left(us.size());
    std::vector<const T*> right;
    std::vector<T*> blocks;
    for (size_t t = 0; t < us.size(); ++t) {
      for (const auto& u : matrix.template read_residuals<const T>(arguments(us[t], "residuals"), {}, batch))
        left[t].push_back(u.fixed);
      right.push_back(Buffer(py::object(vs[t]), "a factor").as<const T>(batch * structure.size()));
    }
    for (const auto& block : matrix.values) blocks.push_back(const_cast<T*>(block.fixed));
    py::gil_scoped_release released;
    Numeric<T>::outer(structure, {batch, threads}, matrix.groups, left, right, blocks);
  });
}

template <class Method, class Self>
void factor(const Self& self, const py::list& blocks, const py::list& hessians, py::handle damping,
            py::handle fixed, double tolerance, py::handle values, py::handle singular, py::handle ok,
            int64_t batch, int threads) {
  const bool curved = !hessians.empty();
  require(!curved || !std::is_same_v<Method, Qr>, "QR factors a Jacobian, not a Hessian");
  const Argument storage(values, "values"), flags(singular, "singular"), status(ok, "ok");
  with_dtype(storage, [&](auto zero) {
    using T = decltype(zero);
    const auto check = [=, blocks = arguments(blocks, "blocks"), hessians = arguments(hessians, "blocks"),
                        damping = optional(damping, "damping"),
                        fixed = optional(fixed, "fixed")](const Method method, const Binding& binding) {
      const int64_t unknowns = batch * method.structure.size();
      Matrix<T> matrix(method.structure, blocks, binding, batch, curved),
          hessian(method.structure, hessians, binding, batch, true);
      for (const Blocks<T>& group : hessian.groups)
        require(!group.rows || group.rows == group.width, "a Hessian's blocks must be square");
      return
          [method, curved, tolerance, matrix = std::move(matrix), hessian = std::move(hessian),
           added = if_given<const T>(damping, binding, unknowns),
           deleted = if_given<const bool>(fixed, binding, unknowns),
           out = storage.as<T>(binding, batch * method.storage), pinned = flags.as<bool>(binding, unknowns),
           regular = status.as<bool>(binding, batch)](const Frame& f) {
            const System<T> system{matrix(f), curved ? hessian(f) : std::vector<Blocks<T>>(), added(f),
                                   deleted(f), static_cast<T>(tolerance)};
            Method::template Kernels<T>::factor(method.layout, {f.batch, f.threads}, system, out(f),
                                                pinned(f), regular(f));
          };
    };
    submit(self, values, batch, threads, check);
  });
}

template <class Method, class Self>
void solve(const Self& self, py::handle values, py::handle rhs, py::handle x, int64_t batch, int threads) {
  const Argument storage(values, "values"), input(rhs, "rhs"), output(x, "x");
  with_dtype(storage, [&](auto zero) {
    using T = decltype(zero);
    submit(self, values, batch, threads, [=](const Method method, const Binding& binding) {
      const int64_t unknowns = batch * method.structure.size(),
                    columns = unknowns ? input.size(binding) / unknowns : 0;
      return [method, columns, factors = storage.as<const T>(binding, batch * method.storage),
              in = input.as<const T>(binding, unknowns * columns),
              out = output.as<T>(binding, unknowns * columns)](const Frame& f) {
        Method::template Kernels<T>::solve(method.layout, {f.batch, f.threads}, factors(f), in(f), columns,
                                           out(f));
      };
    });
  });
}

void invert(const Analysis& analysis, py::handle values, const Integers& blocks, py::handle scratch,
            py::handle out, int64_t batch, int threads) {
  const std::vector<int32_t>& offsets = analysis.structure.pattern_offsets;
  std::vector<int32_t> column_of_unknown(analysis.size()), columns;
  for (int column = 0; column < analysis.size(); ++column)
    column_of_unknown[analysis.permutation[column]] = column;
  int size = 0;
  for (py::ssize_t i = 0; i < blocks.size(); ++i) {
    const int64_t block = blocks.data()[i];
    require(block >= 0 && block < static_cast<int64_t>(offsets.size()) - 1, "a block number is out of range");
    if (i == 0) size = offsets[block + 1] - offsets[block];
    require(offsets[block + 1] - offsets[block] == size, "the blocks must have one size");
    columns.push_back(column_of_unknown[offsets[block]]);
  }
  with_dtype(Argument(values, "values"), [&](auto zero) {
    using T = decltype(zero);
    const T* factors = Buffer(values, "values").as<const T>(batch * analysis.storage);
    T* inverse = Buffer(scratch, "scratch").as<T>(batch * analysis.storage);
    T* result = Buffer(out, "out").as<T>(batch * blocks.size() * size * size);
    py::gil_scoped_release release;
    Numeric<T>::invert(analysis, {batch, threads}, factors, columns, size, inverse, result);
  });
}

}  // namespace
}  // namespace solver

#include "cholesky/bind_schur.h"

PYBIND11_MODULE(_native, m) {
  using namespace solver;
  m.def("isa", &isa_name);

  py::class_<Structure>(m, "Structure")
      .def(py::init(&make_structure))
      .def("matvec", &matvec<Structure>)
      .def("outer", outer)
      .def("rmatvec", &rmatvec<Structure>);

  py::class_<BlockGraph>(m, "Graph")
      .def(py::init<const Structure&>(), py::keep_alive<1, 2>())
      .def_property_readonly(
          "starts",
          [](py::object self) { return view<int64_t>(self.cast<BlockGraph&>().neighbours.starts, self); })
      .def_property_readonly(
          "neighbours",
          [](py::object self) { return view<int32_t>(self.cast<BlockGraph&>().neighbours.items, self); })
      .def("critical_path",
           [](const BlockGraph& graph, const Integers& order) {
             py::gil_scoped_release release;
             return EliminationTree(graph.structure, graph, order.data(), order.size())
                 .critical_path(graph.structure);
           })
      .def("fill", [](const BlockGraph& graph, const Integers& order) {
        py::gil_scoped_release release;
        const EliminationTree tree(graph.structure, graph, order.data(), order.size());
        return std::pair(tree.nonzeros, tree.flops);
      });

  py::class_<Analysis>(m, "Symbolic")
      .def(py::init([](const Structure& structure, const BlockGraph& graph, const Integers& order) {
             require(&graph.structure == &structure, "the graph belongs to another structure");
             py::gil_scoped_release release;
             return new Analysis(graph, EliminationTree(structure, graph, order.data(), order.size()));
           }),
           py::keep_alive<1, 2>())
      .def_readonly("storage", &Analysis::storage)
      .def_property_readonly("permutation", member<int32_t, Analysis, int32_t>(&Analysis::permutation))
      .def_property_readonly("supernodes", member<int64_t, Analysis, Supernode>(&Analysis::supernodes))
      .def_property_readonly("rows", member<int32_t, Analysis, int32_t>(&Analysis::rows))
      .def_property_readonly("updates", member<int32_t, Analysis, Update>(&Analysis::updates))
      .def_property_readonly("runs", member<int32_t, Analysis, Run>(&Analysis::runs))
      .def_property_readonly("tiles", member<int32_t, Analysis, Tile>(&Analysis::tiles))
      .def_property_readonly("terms", member<int32_t, Analysis, Term>(&Analysis::terms))
      .def_property_readonly(
          "level_starts",
          [](py::object self) { return view<int64_t>(self.cast<Analysis&>().levels.starts, self); })
      .def_property_readonly(
          "levels", [](py::object self) { return view<int32_t>(self.cast<Analysis&>().levels.items, self); })
      .def_property_readonly("address", [](const Analysis& analysis) { return py::capsule(&analysis); })
      .def("factor", &factor<Cholesky, Analysis>)
      .def("solve", &solve<Cholesky, Analysis>)
      .def("invert", &invert);

  py::class_<Qr>(m, "Qr")
      .def(py::init<const Structure&>(), py::keep_alive<1, 2>())
      .def_readonly("storage", &Qr::storage)
      .def("factor", &factor<Qr, Qr>)
      .def("solve", &solve<Qr, Qr>);

  py::class_<Recorded<Cholesky>>(m, "RecordedCholesky", py::dynamic_attr())
      .def(py::init<>())
      .def("matvec", &matvec<Recorded<Cholesky>>)
      .def("rmatvec", &rmatvec<Recorded<Cholesky>>)
      .def("factor", &factor<Cholesky, Recorded<Cholesky>>)
      .def("solve", &solve<Cholesky, Recorded<Cholesky>>);

  py::class_<Recorded<Qr>>(m, "RecordedQr", py::dynamic_attr())
      .def(py::init<>())
      .def("factor", &factor<Qr, Recorded<Qr>>)
      .def("solve", &solve<Qr, Recorded<Qr>>);

  bind_schur(m);
}
