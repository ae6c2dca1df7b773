// A pattern's tables on one device, and the checked calls that use them.
#pragma once

#include <algorithm>

#include "cuda/queue.h"

namespace solver::cuda {

template <class T>
std::vector<Blocks<T>> read_blocks(const Queue& queue, const std::vector<GroupShape>& shapes,
                                   const py::list& tensors, int64_t batch) {
  require(tensors.size() == shapes.size(), "there must be one tensor of blocks for each group");
  std::vector<Blocks<T>> groups;
  for (const auto [costs, width] : shapes) {
    const py::object tensor = tensors[groups.size()];
    const auto rows = tensor.attr("size")(2).cast<int64_t>();
    groups.push_back({queue.buffer(tensor, "blocks").as<const T>(batch * costs * rows * width), nullptr,
                      costs, rows, width});
  }
  return groups;
}

template <class T>
T* read_residuals(const Queue& queue, const std::vector<Blocks<T>>& groups, const py::list& tensors, size_t g,
                  int64_t batch) {
  require(tensors.size() == groups.size(), "there must be one tensor of residuals for each group");
  return queue.buffer(py::object(tensors[g]), "residuals").as<T>(batch * groups[g].costs * groups[g].rows);
}

template <class T>
Outputs allowing_for_tall_costs(Outputs outputs, const std::vector<Blocks<T>>& groups) {
  if (std::any_of(groups.begin(), groups.end(), [](const Blocks<T>& g) { return g.rows > kTallCost; }))
    outputs.long_count = outputs.count;
  return outputs;
}

class DeviceProducts : Resident {
 public:
  // `columns` holds a (costs, width) array of unknowns for each group.
  DeviceProducts(const Queue& queue, int64_t size, const std::vector<py::array_t<int32_t>>& columns)
      : Resident(queue), size_(size) {
    std::vector<std::vector<int32_t>> unknowns;
    for (const py::array& group : columns) {
      require(group.ndim() == 2, "a group's columns must have two axes");
      shapes_.push_back({narrowed(group.shape(0)), narrowed(group.shape(1))});
      columns_.push_back(keep(unknowns.emplace_back(records<int32_t>(group))));
    }
    uses_ = keep(HostLists<Column>(size, [&](auto add) {
      for (int32_t g = 0; g < narrowed(shapes_.size()); ++g) {
        const int32_t* unknown = unknowns[g].data();
        for (int32_t cost = 0; cost < shapes_[g].costs; ++cost)
          for (int32_t column = 0; column < shapes_[g].width; ++column)
            add(*unknown++, Column{g, cost, column});
      }
    }));
  }

  void matvec(Queue& queue, const py::list& blocks, py::handle x, const py::list& out, int64_t batch) const {
    use(queue);
    const Buffer input = queue.buffer(x, "x");
    with_dtype(input, [&](auto zero) {
      using T = decltype(zero);
      const auto groups = read_blocks<T>(queue, shapes_, blocks, batch);
      for (size_t g = 0; g < groups.size(); ++g)
        Products<T>::multiply(queue.stream, batch, groups[g], columns_[g], input.as<const T>(batch * size_),
                              size_, read_residuals(queue, groups, out, g, batch));
    });
  }

  void rmatvec(Queue& queue, const py::list& blocks, const py::list& residuals, py::handle gradient,
               py::handle diagonal, int64_t batch) const {
    use(queue);
    require(!gradient.is_none() || !diagonal.is_none(), "ask for the gradient, the diagonal or both");
    with_dtype(queue.buffer(gradient.is_none() ? diagonal : gradient, "the result"), [&](auto zero) {
      using T = decltype(zero);
      auto groups = read_blocks<T>(queue, shapes_, blocks, batch);
      for (size_t g = 0; g < groups.size() && !gradient.is_none(); ++g)
        groups[g].residuals = read_residuals(queue, groups, residuals, g, batch);
      ItemLists<Column> uses = uses_;
      uses.outputs = allowing_for_tall_costs(uses.outputs, groups);
      Groups<T> table{};
      queue.fill(table, groups);
      Products<T>::sum_columns(queue.stream, batch, table, uses,
                               queue.optional<T>(gradient, "gradient", batch * size_),
                               queue.optional<T>(diagonal, "diagonal", batch * size_));
    });
  }

 private:
  int64_t size_;
  std::vector<GroupShape> shapes_;
  std::vector<const int32_t*> columns_;
  ItemLists<Column> uses_;
};

class DeviceCholesky : Resident {
 public:
  // `shapes` is (groups, 2): costs and width. `symbolic` has the arrays of the CPU extension's `Symbolic`.
  // `check_memory` is told the tables' bytes before they are copied.
  DeviceCholesky(const Queue& queue, py::handle shapes, py::handle symbolic, py::handle check_memory)
      : Resident(queue) {
    const Analysis analysis{records<GroupShape, int64_t>(shapes),
                            records<int32_t>(symbolic.attr("permutation")),
                            records<int32_t>(symbolic.attr("rows")),
                            records<Supernode, int64_t>(symbolic.attr("supernodes")),
                            records<Tile, int32_t>(symbolic.attr("tiles")),
                            records<Term, int32_t>(symbolic.attr("terms"))};
    const Schedule schedule = [&] {
      py::gil_scoped_release released;
      return Schedule(analysis);
    }();
    check_memory(schedule.bytes() + analysis.permutation.size() * sizeof(int32_t) +
                 analysis.terms.size() * sizeof(Term));
    shapes_ = analysis.groups;
    levels_ = schedule.levels;
    plan_.size = analysis.permutation.size();
    plan_.panel_values = schedule.panel_values;
    plan_.storage = plan_.panel_values + 2 * plan_.size;
    plan_.rows_below = schedule.unknown_of_row.size();
    plan_.permutation = keep(analysis.permutation);
    plan_.diagonals = keep(schedule.diagonals);
    plan_.entries = {narrowed(schedule.tile_of_entry.size()), narrowed(schedule.long_entries.size()),
                     keep(schedule.long_entries)};
    plan_.tile_of_entry = keep(schedule.tile_of_entry);
    plan_.tiles = keep(schedule.tiles);
    plan_.terms = keep(analysis.terms);
    plan_.panels = keep(schedule.panels);
    plan_.slabs = keep(schedule.slabs);
    plan_.strips = keep(schedule.strips);
    plan_.products = keep(schedule.products);
    plan_.unknown_of_row = keep(schedule.unknown_of_row);
    plan_.contribution_starts = keep(schedule.contributions.starts);
    plan_.contributions = keep(schedule.contributions.items);
    plan_.level_count = narrowed(levels_.size());
    plan_.levels = keep(levels_);
    plan_.host_levels = levels_.data();
  }
  DeviceCholesky(const DeviceCholesky&) = delete;

  int64_t storage() const { return plan_.storage; }
  int levels() const { return plan_.level_count; }

  void factor(Queue& queue, const py::list& blocks, const py::list& hessians, py::handle damping,
              py::handle fixed, double tolerance, py::handle values, py::handle singular, py::handle ok,
              int64_t batch) const {
    use(queue);
    const Buffer storage = queue.buffer(values, "values");
    with_dtype(storage, [&](auto zero) {
      using T = decltype(zero);
      const int64_t unknowns = batch * plan_.size;
      std::vector<Blocks<T>> groups, squares;
      if (!blocks.empty() || hessians.empty()) groups = read_blocks<T>(queue, shapes_, blocks, batch);
      if (!hessians.empty()) squares = read_blocks<T>(queue, shapes_, hessians, batch);
      for (const Blocks<T>& group : squares)
        require(!group.rows || group.rows == group.width, "a Hessian's blocks must be square");
      Factorisation plan = plan_;
      plan.entries = allowing_for_tall_costs(plan.entries, groups);
      System<T> system{{},
                       {},
                       queue.optional<const T>(damping, "damping", unknowns),
                       queue.optional<const bool>(fixed, "fixed", unknowns),
                       static_cast<T>(tolerance)};
      queue.fill(system.groups, groups);
      queue.fill(system.hessians, squares);
      T* out = storage.as<T>(batch * plan.storage);
      bool* flags = queue.buffer(singular, "singular").as<bool>(unknowns);
      bool* status = queue.buffer(ok, "ok").as<bool>(batch);
      py::gil_scoped_release released;
      cuda::factor(queue.stream, batch, plan, system, out, flags, status);
    });
  }

  // It takes as many right-hand sides at once as `scratch_values` allow, and at least one.
  void solve(Queue& queue, py::handle values, py::handle rhs, py::handle x, int64_t batch,
             int64_t scratch_values) const {
    use(queue);
    const Buffer storage = queue.buffer(values, "values"), input = queue.buffer(rhs, "rhs");
    with_dtype(storage, [&](auto zero) {
      using T = decltype(zero);
      const int64_t unknowns = batch * plan_.size, count = unknowns ? input.size() / unknowns : 0;
      const T* factors = storage.as<const T>(batch * plan_.storage);
      const T* in = input.as<const T>(unknowns * count);
      T* out = queue.buffer(x, "x").as<T>(unknowns * count);
      const int64_t each = batch * plan_.rows_below;
      const int64_t at_once = std::max<int64_t>(1, std::min(count, scratch_values / (each + 1)));
      T* scratch = queue.scratch<T>(at_once * each);
      py::gil_scoped_release released;
      cuda::solve(queue.stream, batch, plan_, factors, in, count, at_once, scratch, out);
    });
  }

 private:
  std::vector<GroupShape> shapes_;
  std::vector<Level> levels_;
  Factorisation plan_;
};

}  // namespace solver::cuda
