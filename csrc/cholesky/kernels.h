// Everything that is compiled once for each instruction set. These files include nothing themselves.
// clang-format off
#include "cholesky/simd.h"
#include "cholesky/segment.h"
#include "cholesky/panel.h"
#include "cholesky/factor.h"
#include "cholesky/solve.h"
#include "cholesky/inverse.h"
#include "cholesky/products.h"
