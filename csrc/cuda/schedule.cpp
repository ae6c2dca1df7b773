#include "cuda/schedule.h"

#include <algorithm>
#include <functional>
#include <tuple>

namespace solver::cuda {
namespace {

constexpr const char* kInconsistent = "the symbolic analysis is inconsistent";

bool within(int64_t begin, int64_t length, size_t size) {
  return begin >= 0 && length >= 0 && begin <= static_cast<int64_t>(size) - length;
}

class Builder {
 public:
  Builder(const Analysis& analysis, Schedule& out) : analysis_(analysis), out_(out) {
    cut_panels();
    place_tiles();
    sort_by_level();
    list_contributions();
    for (Level& level : out_.levels) {
      list_slabs(level);
      list_strips(level);
    }
  }

 private:
  // The rows of one patch that a source has.
  struct Band {
    int32_t band, source_row;
    uint16_t mask;
  };

  struct Share {
    int32_t target, column_band, row_band;
    Product product;
    auto patch() const { return std::tie(target, column_band, row_band); }
  };

  // The shares of one patch.
  struct Patch {
    const Share *begin, *end;
  };

  int32_t size() const { return narrowed(analysis_.permutation.size()); }

  // A panel's rows, as columns of the factor, starting with its own.
  const int32_t* rows(const Panel& panel) const { return analysis_.rows.data() + first_row_[panel.column]; }

  void cut_panels() {
    for (int32_t unknown : analysis_.permutation) require(unknown >= 0 && unknown < size(), kInconsistent);
    for (const Supernode& node : analysis_.supernodes) {
      require(node.column == static_cast<int64_t>(first_row_.size()) && node.width > 0 &&
                  node.width <= node.height && within(node.rows_begin, node.height, analysis_.rows.size()),
              kInconsistent);
      const int32_t *first = analysis_.rows.data() + node.rows_begin, *last = first + node.height;
      require(std::adjacent_find(first, last, std::greater_equal<>()) == last && first[0] == node.column &&
                  first[node.width - 1] == node.column + node.width - 1 && last[-1] < size(),
              kInconsistent);
      const int64_t offset = out_.panel_values, parts = (node.width + kPanelWidth - 1) / kPanelWidth;
      offsets_.push_back(offset);
      out_.panel_values += node.height * node.width;
      for (int64_t j = 0; j < node.width; ++j) {
        first_row_.push_back(node.rows_begin + j);
        out_.diagonals.push_back(offset + j * node.height + j);
      }
      for (int64_t part = 0; part < parts; ++part) {
        const int64_t begin = node.width * part / parts, end = node.width * (part + 1) / parts;
        out_.panels.push_back({out_.diagonals[node.column + begin], narrowed(node.height),
                               narrowed(node.column + begin), narrowed(end - begin),
                               narrowed(node.height - end), 0});
      }
    }
    require(first_row_.size() == analysis_.permutation.size(), kInconsistent);
  }

  void place_tiles() {
    for (const Tile& tile : analysis_.tiles) {
      require(within(tile.supernode, 1, offsets_.size()), kInconsistent);
      const Supernode& node = analysis_.supernodes[tile.supernode];
      const int64_t terms = int64_t{tile.terms_end} - tile.terms_begin;
      require(within(tile.row, tile.height, node.height) && within(tile.column, tile.width, node.width) &&
                  within(tile.terms_begin, terms, analysis_.terms.size()),
              kInconsistent);
      for (int32_t t = tile.terms_begin; t < tile.terms_end; ++t) {
        const Term& term = analysis_.terms[t];
        require(within(term.group, 1, analysis_.groups.size()), kInconsistent);
        const GroupShape& group = analysis_.groups[term.group];
        require(within(term.cost, 1, group.costs) && within(term.row, tile.height, group.width) &&
                    within(term.column, tile.width, group.width),
                kInconsistent);
      }
      const int32_t first = narrowed(out_.tile_of_entry.size());
      const int32_t end = narrowed(first + int64_t{tile.height} * tile.width);
      out_.tile_of_entry.resize(end, narrowed(out_.tiles.size()));
      for (int32_t entry = first; terms > kLongList && entry < end; ++entry)
        out_.long_entries.push_back(entry);
      out_.tiles.push_back({offsets_[tile.supernode] + tile.column * node.height + tile.row,
                            narrowed(node.height), tile.height, first, tile.terms_begin, tile.terms_end});
    }
  }

  void index_panels() {
    panel_of_column_.resize(size());
    for (size_t p = 0; p < out_.panels.size(); ++p)
      std::fill_n(panel_of_column_.begin() + out_.panels[p].column, out_.panels[p].width, narrowed(p));
  }

  // A panel's rows are all rows of its parent, the panel that its first row below the square belongs to.
  void sort_by_level() {
    index_panels();
    std::vector<int32_t> heights(out_.panels.size(), 0);
    int32_t count = 0;
    for (size_t p = 0; p < heights.size(); ++p) {
      count = std::max(count, heights[p] + 1);
      if (const Panel& panel = out_.panels[p]; panel.below) {
        int32_t& parent = heights[panel_of_column_[rows(panel)[panel.width]]];
        parent = std::max(parent, heights[p] + 1);
      }
    }
    HostLists<Panel> levels(count, [&](auto add) {
      for (size_t p = 0; p < heights.size(); ++p) add(heights[p], out_.panels[p]);
    });
    out_.panels = std::move(levels.items);
    index_panels();
    out_.levels.resize(count);
    for (int32_t i = 0; i < count; ++i)
      out_.levels[i].panels_begin = levels.starts[i], out_.levels[i].panels_end = levels.starts[i + 1];
  }

  void list_contributions() {
    for (Panel& panel : out_.panels) {
      panel.rows_begin = narrowed(out_.unknown_of_row.size());
      for (int32_t i = 0; i < panel.below; ++i)
        out_.unknown_of_row.push_back(analysis_.permutation[rows(panel)[panel.width + i]]);
    }
    narrowed(out_.unknown_of_row.size());
    out_.contributions = HostLists<int32_t>(size(), [&](auto add) {
      for (const Panel& panel : out_.panels)
        for (int32_t i = 0; i < panel.below; ++i) add(rows(panel)[panel.width + i], panel.rows_begin + i);
    });
  }

  void list_slabs(Level& level) {
    level.slabs_begin = narrowed(out_.slabs.size());
    for (int32_t p = level.panels_begin; p < level.panels_end; ++p) {
      const Panel& panel = out_.panels[p];
      for (int32_t row = 0; row == 0 || row < panel.below; row += kSlabRows - panel.width)
        out_.slabs.push_back({p, row});
      const int32_t* starts = out_.contributions.starts.data() + panel.column;
      level.width = std::max(level.width, panel.width);
      level.work = std::max({level.work, starts[panel.width] - starts[0],
                             narrowed(size_t(panel.width) * (panel.width + panel.below))});
    }
    level.slabs_end = narrowed(out_.slabs.size());
  }

  // The source's rows from `first` on, by their place in the target.
  void find_bands(const Panel& source, int32_t first, const Panel& target, std::vector<Band>& bands) const {
    bands.clear();
    const int32_t *begin = rows(target), *end = begin + target.width + target.below, *at = begin;
    for (int32_t i = first; i < source.width + source.below; ++i, ++at) {
      const int32_t row = rows(source)[i];
      if (at != end && *at != row) at = std::lower_bound(at, end, row);
      require(at != end && *at == row, kInconsistent);
      const int32_t place = static_cast<int32_t>(at - begin);
      if (bands.empty() || bands.back().band != place / kPatch) bands.push_back({place / kPatch, i, 0});
      bands.back().mask |= 1 << place % kPatch;
    }
  }

  void find_shares(const Panel& source, std::vector<Band>& bands, std::vector<Share>& shares) const {
    for (int32_t first = source.width, height = source.width + source.below; first < height;) {
      const int32_t t = panel_of_column_[rows(source)[first]];
      const Panel& target = out_.panels[t];
      find_bands(source, first, target, bands);
      for (auto column = bands.begin(); column != bands.end() && column->band * kPatch < target.width;
           ++column) {
        const int own = std::min(kPatch, target.width - column->band * kPatch);
        const auto columns = static_cast<uint16_t>(column->mask & ((1 << own) - 1));
        for (auto row = column; columns && row != bands.end(); ++row)
          shares.push_back({t, column->band, row->band,
                            Product{source.offset, source.stride, source.width, row->source_row,
                                    column->source_row, row->mask, columns}});
      }
      while (first < height && rows(source)[first] < target.column + target.width) ++first;
    }
  }

  static bool continues(const Patch& above, const Patch& below) {
    return std::equal(above.begin, above.end, below.begin, below.end, [](const Share& a, const Share& b) {
      const Product &p = a.product, &q = b.product;
      return std::tuple(a.target, a.column_band, a.row_band + 1, p.source, p.rows, p.columns, p.column,
                        p.row + __builtin_popcount(p.rows)) ==
             std::tuple(b.target, b.column_band, b.row_band, q.source, q.rows, q.columns, q.column, q.row);
    });
  }

  Strips join(const std::vector<Patch>& patches) {
    const int32_t begin = narrowed(out_.strips.size());
    for (size_t i = 0; i < patches.size(); ++i) {
      if (i > 0 && continues(patches[i - 1], patches[i])) continue;
      const Share& first = *patches[i].begin;
      const Panel& target = out_.panels[first.target];
      Strip strip{target.offset + (int64_t{first.column_band} * target.stride + first.row_band) * kPatch,
                  target.stride,
                  narrowed(i),
                  narrowed(out_.products.size()),
                  0,
                  0,
                  0};
      for (const Share* share = patches[i].begin; share != patches[i].end; ++share) {
        out_.products.push_back(share->product);
        strip.rows |= share->product.rows;
        strip.columns |= share->product.columns;
      }
      strip.products_end = narrowed(out_.products.size());
      out_.strips.push_back(strip);
    }
    return {begin, narrowed(out_.strips.size()), narrowed(patches.size())};
  }

  void list_strips(Level& level) {
    std::vector<Band> bands;
    std::vector<Share> shares;
    for (int32_t p = level.panels_begin; p < level.panels_end; ++p)
      find_shares(out_.panels[p], bands, shares);
    std::stable_sort(shares.begin(), shares.end(),
                     [](const Share& a, const Share& b) { return a.patch() < b.patch(); });
    std::vector<Patch> short_ones, long_ones;
    for (const Share *begin = shares.data(), *last = begin + shares.size(), *end; begin != last;
         begin = end) {
      end = std::find_if(begin, last, [&](const Share& share) { return share.patch() != begin->patch(); });
      (end - begin > kLongPatch ? long_ones : short_ones).push_back({begin, end});
    }
    level.short_strips = join(short_ones);
    level.long_strips = join(long_ones);
  }

  const Analysis& analysis_;
  Schedule& out_;
  std::vector<int64_t> offsets_;    // Of each supernode's values.
  std::vector<int64_t> first_row_;  // Where each column's diagonal is in `analysis_.rows`.
  std::vector<int32_t> panel_of_column_;
};

}  // namespace

Schedule::Schedule(const Analysis& analysis) { Builder(analysis, *this); }

int64_t Schedule::bytes() const {
  const auto sum = [](const auto&... tables) { return ((tables.size() * sizeof(tables[0])) + ...); };
  return sum(diagonals, tiles, tile_of_entry, long_entries, levels, panels, slabs, strips, products,
             unknown_of_row, contributions.starts, contributions.items);
}

}  // namespace solver::cuda
