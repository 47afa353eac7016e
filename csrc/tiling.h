// Between plain rows and tiles; see formats/tiling.py.
#pragma once

#include "matrix.h"

namespace packweight {

// to[j][i] = from[i][j] for 32-bit words. Strides are in bytes.
void transpose_words(const void* from, int64_t from_stride, void* to, int64_t to_stride, int64_t rows, int64_t columns);

// Bytes [begin, end) of up to 16 plain rows into a tile. They must be the header, or whole blocks.
void interleave(const Layout& layout, const uint8_t* rows, int row_count, int64_t begin, int64_t end, uint8_t* tile);

// One row, as plain bytes.
void copy_row(const Matrix& matrix, int64_t row, uint8_t* result);

// A stack of matrices into the arrangement that it does not have.
void rearrange(const Matrix& stack, int64_t experts, uint8_t* result);

}  // namespace packweight
