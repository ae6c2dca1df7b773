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

template <class T>
Pointer<T> optional(py::handle tensor, const char* name, int64_t size) {
  return tensor.is_none() ? Pointer<T>() : Argument(tensor, name).as<T>(size);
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

  Matrix(const Structure& structure, const py::list& tensors, int64_t batch, bool optional = false) {
    require(batch >= 0, "the batch size is negative");
    if (optional && tensors.empty()) {
      for (const Group& group : structure.groups) groups.push_back({nullptr, group.costs, 0, group.width()});
      values.resize(groups.size());
      return;
    }
    require(tensors.size() == structure.groups.size(), "there must be one tensor of blocks for each group");
    for (const Group& group : structure.groups) {
      const py::object tensor = tensors[groups.size()];
      const Argument buffer(tensor, "blocks");
      const int64_t per_row = batch * group.costs * group.width(),
                    rows = per_row ? buffer.size() / per_row : 0;
      groups.push_back({nullptr, group.costs, narrow(rows), group.width()});
      values.push_back(buffer.as<const T>(per_row * rows));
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
  std::vector<Pointer<P>> read_residuals(const py::list& tensors, int64_t batch) {
    require(tensors.size() == groups.size(), "there must be one tensor of residuals for each group");
    std::vector<Pointer<P>> residuals;
    for (Blocks<T>& group : groups) {
      const py::object tensor = tensors[residuals.size()];
      const Argument buffer(tensor, "residuals");
      if (!group.width && batch && group.costs) group.rows = narrow(buffer.size() / (batch * group.costs));
      residuals.push_back(buffer.as<P>(batch * group.costs * group.rows));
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

void matvec(const Structure& structure, const py::list& blocks, py::handle x, const py::list& out,
            int64_t batch, int threads) {
  const Argument input(x, "x");
  with_dtype(input, [&](auto zero) {
    using T = decltype(zero);
    Matrix<T> matrix(structure, blocks, batch);
    const auto products = matrix.template read_residuals<T>(out, batch);
    const auto vector = input.as<const T>(batch * structure.size());
    const auto launch = [=, &structure](const Frame& f) {
      Numeric<T>::matvec(structure, {f.batch, f.threads}, matrix(f), vector(f), resolved(products, f));
    };
    input.submit(launch, batch, threads, [&] { return py::cast(&structure); });
  });
}

void rmatvec(const Structure& structure, const py::list& blocks, const py::list& residuals,
             py::handle gradient, py::handle diagonal, int64_t batch, int threads) {
  require(!gradient.is_none() || !diagonal.is_none(), "ask for the gradient, the diagonal or both");
  const Argument result(gradient.is_none() ? diagonal : gradient, "the result");
  with_dtype(result, [&](auto zero) {
    using T = decltype(zero);
    Matrix<T> matrix(structure, blocks, batch);
    const auto gradients = optional<T>(gradient, "gradient", batch * structure.size());
    const auto diagonals = optional<T>(diagonal, "diagonal", batch * structure.size());
    std::vector<Pointer<const T>> rs;
    if (!gradient.is_none()) rs = matrix.template read_residuals<const T>(residuals, batch);
    const auto launch = [=, &structure](const Frame& f) {
      Numeric<T>::rmatvec(structure, {f.batch, f.threads}, matrix(f), resolved(rs, f), gradients(f),
                          diagonals(f));
    };
    result.submit(launch, batch, threads, [&] { return py::cast(&structure); });
  });
}

// Only backward passes need it, and they are not recorded.
void outer(const Structure& structure, const std::vector<py::list>& us, const py::list& vs,
           const py::list& out, int64_t batch, int threads) {
  require(!us.empty() && us.size() == vs.size() && us.size() <= kOuterTerms,
          "it takes one or two pairs of factors");
  with_dtype(Argument(py::object(vs[0]), "a factor"), [&](auto zero) {
    using T = decltype(zero);
    Matrix<T> matrix(structure, out, batch);
    std::vector<std::vector<const T*>> left(us.size());
    std::vector<const T*> right;
    std::vector<T*> blocks;
    for (size_t t = 0; t < us.size(); ++t) {
      for (const auto& u : matrix.template read_residuals<const T>(us[t], batch)) left[t].push_back(u.fixed);
      right.push_back(Buffer(py::object(vs[t]), "a factor").as<const T>(batch * structure.size()));
    }
    for (const auto& block : matrix.values) blocks.push_back(const_cast<T*>(block.fixed));
    py::gil_scoped_release released;
    Numeric<T>::outer(structure, {batch, threads}, matrix.groups, left, right, blocks);
  });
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

  template <class T>
  using Kernels = Numeric<T>;
  const Symbolic& layout() const { return *this; }
};

// Gives an analysis, and its structure, the graph of another. The launches that have been recorded on the two
// then serve that graph, so the arrays that they take must keep their sizes.
void assign(Analysis& analysis, const Analysis& other) {
  const Structure &old = analysis.structure, &now = other.structure;
  const auto alike = [](const Group& a, const Group& b) {
    return a.costs == b.costs && a.width() == b.width();
  };
  require(old.size() == now.size() && other.storage <= analysis.storage &&
              std::equal(old.groups.begin(), old.groups.end(), now.groups.begin(), now.groups.end(), alike),
          "the other analysis has other sizes");
  const int64_t storage = analysis.storage;
  const_cast<Structure&>(old) = now;
  static_cast<Symbolic&>(analysis) = other;
  analysis.storage = storage;
}

struct Qr {
  const Structure& structure;
  const int64_t storage;
  explicit Qr(const Structure& structure)
      : structure(structure), storage(int64_t{structure.size()} * structure.size()) {}

  template <class T>
  using Kernels = DenseQr<T>;
  const Structure& layout() const { return structure; }
};

template <class Method>
void factor(const Method& method, const py::list& blocks, const py::list& hessians, py::handle damping,
            py::handle fixed, double tolerance, py::handle values, py::handle singular, py::handle ok,
            int64_t batch, int threads) {
  require(hessians.empty() || !std::is_same_v<Method, Qr>, "QR factors a Jacobian, not a Hessian");
  const Argument storage(values, "values");
  with_dtype(storage, [&](auto zero) {
    using T = decltype(zero);
    const int64_t unknowns = batch * method.structure.size();
    const bool curved = !hessians.empty();
    const Matrix<T> matrix(method.structure, blocks, batch, curved),
        hessian(method.structure, hessians, batch, true);
    for (const Blocks<T>& group : hessian.groups)
      require(!group.rows || group.rows == group.width, "a Hessian's blocks must be square");
    const auto added = optional<const T>(damping, "damping", unknowns);
    const auto deleted = optional<const bool>(fixed, "fixed", unknowns);
    const auto out = storage.as<T>(batch * method.storage);
    const auto flags = Argument(singular, "singular").as<bool>(unknowns);
    const auto status = Argument(ok, "ok").as<bool>(batch);
    const auto launch = [=, &method](const Frame& f) {
      const System<T> system{matrix(f), curved ? hessian(f) : std::vector<Blocks<T>>(), added(f), deleted(f),
                             static_cast<T>(tolerance)};
      Method::template Kernels<T>::factor(method.layout(), {f.batch, f.threads}, system, out(f), flags(f),
                                          status(f));
    };
    storage.submit(launch, batch, threads, [&] { return py::cast(&method); });
  });
}

template <class Method>
void solve(const Method& method, py::handle values, py::handle rhs, py::handle x, int64_t batch,
           int threads) {
  const Argument storage(values, "values"), input(rhs, "rhs");
  with_dtype(storage, [&](auto zero) {
    using T = decltype(zero);
    const auto factors = storage.as<const T>(batch * method.storage);
    const int64_t unknowns = batch * method.structure.size(),
                  columns = unknowns ? input.size() / unknowns : 0;
    const auto in = input.as<const T>(unknowns * columns);
    const auto out = Argument(x, "x").as<T>(unknowns * columns);
    const auto launch = [=, &method](const Frame& f) {
      Method::template Kernels<T>::solve(method.layout(), {f.batch, f.threads}, factors(f), in(f), columns,
                                         out(f));
    };
    storage.submit(launch, batch, threads, [&] { return py::cast(&method); });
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
      .def("matvec", &matvec)
      .def("outer", outer)
      .def("rmatvec", &rmatvec);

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
      .def("reserve", [](Analysis& analysis,
                         int64_t storage) { analysis.storage = std::max(analysis.storage, storage); })
      .def("assign", &assign)
      .def("factor", &factor<Analysis>)
      .def("solve", &solve<Analysis>)
      .def("invert", &invert);

  py::class_<Qr>(m, "Qr")
      .def(py::init<const Structure&>(), py::keep_alive<1, 2>())
      .def_readonly("storage", &Qr::storage)
      .def("factor", &factor<Qr>)
      .def("solve", &solve<Qr>);

  bind_schur(m);
}
