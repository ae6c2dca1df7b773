// Selected inversion: the entries of Z = inv(A) where the factor has entries, from the roots down. Compiled
// once for each instruction set.
//
// For a supernode with square L1, the rest of its panel L2, and the rows R of L2, let Y = L2 inv(L1). Then
// Z2 = -Z(R, R) Y and Z1 = inv(L1)' inv(L1) - Y' Z2. The rows R are a clique, so its ancestors hold all of
// Z(R, R).

template <class T>
void transpose(const T* from, int64_t stride, int rows, int columns, T* to) {
  for (int64_t i = 0; i < rows; ++i)
    for (int64_t j = 0; j < columns; ++j) to[i * columns + j] = from[j * stride + i];
}

template <class T>
void gather_clique(const Symbolic& symbolic, const int32_t* rows, int64_t count, const T* inverse, T* clique,
                   int32_t* places) {
  for (int64_t j = 0; j < count;) {
    const Supernode& owner = symbolic.supernodes[symbolic.supernode_of_column(rows[j])];
    const int32_t* owner_rows = symbolic.rows.data() + owner.rows_begin;
    for (int64_t i = j, place = rows[j] - owner.column; i < count; ++i, ++place) {
      while (owner_rows[place] != rows[i]) ++place;
      places[i] = static_cast<int32_t>(place);
    }
    for (; j < count && places[j] < owner.width; ++j) {
      const T* column = inverse + owner.panel + places[j] * owner.height;
      for (int64_t i = j; i < count; ++i) clique[j * count + i] = column[places[i]];
    }
  }
  constexpr int64_t kStrip = 8;  // Mirroring in strips uses the whole of each cache line that it reads.
  for (int64_t first = 0; first < count; first += kStrip) {
    const int64_t end = std::min(first + kStrip, count);
    for (int64_t j = 0; j < end; ++j)
      for (int64_t i = std::max(first, j + 1); i < end; ++i) clique[i * count + j] = clique[j * count + i];
  }
}

template <class T>
void invert_supernode(const Symbolic& symbolic, const Supernode& node, const T* values, T* inverse,
                      InverseScratch<T>& scratch) {
  const int64_t height = node.height, width = node.width, below = height - width;
  const T* panel = values + node.panel;
  T* out = inverse + node.panel;
  T* upper = scratch.reserve(2 * width * width + 2 * below * width + below * below, below);
  T *negated = upper + width * width, *y = negated + width * width, *y_transposed = y + below * width;
  T* clique = y_transposed + below * width;
  std::memset(upper, 0, sizeof(T) * (y_transposed - upper));
  std::memset(out, 0, sizeof(T) * height * width);

  for (int64_t j = 0; j < width; ++j) {  // Column j of inv(L1)' is row j of inv(L1).
    T* __restrict column = upper + j * width;
    column[j] = 1;
    for (int64_t k = 0; k < j; ++k)
      for (int64_t i = 0; i <= k; ++i) column[i] -= panel[k * height + j] * upper[k * width + i];
    for (int64_t i = 0; i <= j; ++i) negated[j * width + i] = -(column[i] *= panel[j * height + j]);
  }
  subtract(out, height, upper, width, negated, width, width, width, width);
  if (!below) return;

  subtract(y, below, panel + width, height, negated, width, below, width, width);
  transpose(y, below, below, width, y_transposed);
  gather_clique(symbolic, symbolic.rows.data() + node.rows_begin + width, below, inverse, clique,
                scratch.places.data());
  subtract(out + width, height, clique, below, y_transposed, width, below, width, below);
  transpose(out + width, height, below, width, y);
  subtract(out, height, y_transposed, width, y, width, width, width, below);
}
