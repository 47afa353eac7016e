// The operations on a pass's rows that all layers share.
#include "engine/pass.h"

#include <cmath>
#include <numeric>

namespace packweight::engine {

void Products::add(const Projection& projection, int64_t expert, const Rows& x, const Rows& y, int64_t tokens) {
  int64_t column = 0;
  for (const Linear& layer : projection.layers) {
    const auto bias = [&](int64_t first) {
      return layer.bias ? Rows{const_cast<void*>(layer.bias.at(expert * layer.outputs + first)), layer.bias.type, 0}
                        : Rows{};
    };
    int64_t done = 0;
    for (const Matrix& matrix : layer.packed) {
      packed_.push_back({matrix.expert(expert), x, columns_from(y, column + done), tokens, bias(done)});
      done += matrix.row_count;
    }
    if (layer.packed.empty())
      dense_.push_back({layer.dense.expert(expert), x, columns_from(y, column), tokens, bias(0)});
    for (size_t turn = 0; turn < layer.low_rank.size(); ++turn) {
      const LowRank& term = layer.low_rank[turn];
      terms_.push_back({{term.down.expert(expert), x, {}, tokens},
                        {term.up.expert(expert), {}, columns_from(y, column), tokens, {}, term.scale, true},
                        turn});
    }
    column += layer.outputs;
  }
  if (!projection.order.empty()) reorderings_.push_back({&projection, y, tokens});
}

void Products::run() {
  int64_t values = 0;
  size_t turns = 0;
  for (const Term& term : terms_)
    values += term.down.tokens * term.down.matrix.rows, turns = std::max(turns, term.turn + 1);
  float* inner = inner_.get<float>(values);
  for (Term& term : terms_) {
    term.down.y = term.up.x = {inner, Float::f32, term.down.matrix.rows};
    inner += term.down.tokens * term.down.matrix.rows;
    dense_.push_back(term.down);
  }
  if (!dense_.empty()) multiply_dense(dense_);
  if (!packed_.empty()) multiply(packed_, false);
  for (size_t turn = 0; turn < turns; ++turn) {
    dense_.clear();
    for (const Term& term : terms_) {
      if (term.turn == turn) dense_.push_back(term.up);
    }
    multiply_dense(dense_);
  }
  for (const auto& [projection, y, tokens] : reorderings_) {
    const int64_t outputs = projection->outputs;
    const int32_t* order = projection->order.data();
    float* copy = inner_.get<float>(tokens * outputs);
    const Rows rows = y;
    for_pieces(tokens, outputs, [&](int64_t row, int64_t column, int64_t count) {
      std::copy_n(rows.floats(row, column), count, copy + row * outputs + column);
    });
    for_pieces(tokens, outputs, [&](int64_t row, int64_t column, int64_t count) {
      float* result = rows.floats(row);
      for (int64_t i = column; i < column + count; ++i) result[i] = copy[row * outputs + order[i]];
    });
  }
  clear();
}

void Products::clear() { packed_.clear(), dense_.clear(), terms_.clear(), reorderings_.clear(); }

const float* floats_of(const Vector& vector, int64_t first, int64_t count, Scratch& scratch) {
  if (!vector) return nullptr;
  if (vector.type == Float::f32) return static_cast<const float*>(vector.at(first));
  float* floats = scratch.get<float>(count);
  kernels().to_floats(vector.at(first), vector.type, count, floats);
  return floats;
}

namespace {

void weigh(const Norm& norm, float squares, const float* x, int64_t column, int64_t count, float* result) {
  const float* weight =
      floats_of(norm.weight, norm.weight ? column % norm.weight.size : 0, count, Workspace::mine().row);
  const float factor = norm.factor / std::sqrt(squares / norm.size + norm.epsilon);
  kernels().layers.weigh(x, factor, weight, norm.offset, count, result);
}

}  // namespace

void apply_norm(const Norm& norm, const float* x, int64_t column, int64_t count, float* result) {
  if (!norm && x != result) std::copy_n(x, count, result);
  for (int64_t i = 0; norm && i < count; i += norm.size) {
    weigh(norm, kernels().layers.sum_squares(x + i, norm.size), x + i, column + i, norm.size, result + i);
  }
}

Rows Pass::rows_in(Scratch& scratch, int64_t columns, int64_t count) const {
  return {scratch.get<float>((count < 0 ? tokens : count) * columns), Float::f32, columns};
}

void Pass::project(const Projection& projection, const Rows& x, const Rows& y) {
  buffers.products.add(projection, 0, x, y, tokens);
  buffers.products.run();
}

Rows Pass::project(const Projection& projection, const Rows& x, Scratch& scratch) {
  const Rows y = rows_in(scratch, projection.outputs);
  project(projection, x, y);
  return y;
}

void Pass::normalise(const Norm& norm, const Rows& x, const Rows& y, int64_t columns) {
  if (!norm && x == y) return;
  const int64_t size = norm ? norm.size : columns, groups = columns / size, pieces = ceil_div(size, kPieceValues);
  if (!norm || pieces == 1 || tokens * groups >= thread_count()) {
    return parallel_for(tokens * groups, size, [&](int64_t index) {
      const int64_t row = index / groups, column = index % groups * size;
      apply_norm(norm, x.floats(row, column), column, size, y.floats(row, column));
    });
  }
  // A few wide rows are shared in pieces.
  std::vector<float> squares(tokens * groups * pieces);
  for_pieces(tokens * groups, size, [&](int64_t index, int64_t at, int64_t count) {
    squares[index * pieces + at / kPieceValues] =
        isa.sum_squares(x.floats(index / groups, index % groups * size + at), count);
  });
  for_pieces(tokens * groups, size, [&](int64_t index, int64_t at, int64_t count) {
    const int64_t row = index / groups, column = index % groups * size + at;
    const float sum = std::accumulate(&squares[index * pieces], &squares[index * pieces] + pieces, 0.0f);
    weigh(norm, sum, x.floats(row, column), column, count, y.floats(row, column));
  });
}

void Pass::add(const Rows& x, float factor, const Rows& sums, int64_t columns) {
  for_pieces(tokens, columns, [&](int64_t row, int64_t column, int64_t count) {
    isa.add_scaled(x.floats(row, column), factor, count, sums.floats(row, column));
  });
}

void Pass::scale(const Rows& x, float factor, int64_t columns) {
  if (factor == 1) return;
  for_pieces(tokens, columns, [&](int64_t row, int64_t column, int64_t count) {
    isa.weigh(x.floats(row, column), factor, nullptr, 0, count, x.floats(row, column));
  });
}

void Pass::gate(Gating gating, const Rows& gates, const Rows& ups, const Rows& results, int64_t rows, int64_t columns) {
  for_pieces(rows, columns, [&](int64_t row, int64_t column, int64_t count) {
    isa.gate(gating, gates.floats(row, column), ups.floats(row, column), count, results.floats(row, column));
  });
}

const Segment& Pass::segment_of(int64_t row) const {
  return std::ranges::upper_bound(segments, row, {}, &Segment::row)[-1];
}

}  // namespace packweight::engine
