#include "products.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "plan.h"
#include "threads.h"
#include "tiling.h"

namespace packweight {
namespace {

// A task's activations for one panel (256 tokens of 512 rounded or 256 float columns) stay in the second-level cache
// while it takes them through its tiles.
constexpr int64_t kTaskTokens = 256, kIntegerPanelColumns = 512, kMostTaskTiles = 8;
// Long inputs are taken in passes of about this many values, which bounds the memory that a thread keeps.
constexpr int64_t kPassValues = 4 << 20;

struct Job : Product {
  Job(const Product& product, bool exact) : Product(product), plan(product.matrix, exact, product.tokens) {}

  Plan plan;
  int64_t input_offset = 0, output_offset = 0;
  int64_t first_piece = 0, first_remainder = 0, remainder_count = 0;
  const Job* twin = nullptr;  // an earlier job with the same prepared inputs
  int64_t task_tiles = 0, task_tokens = 0;
  bool in_shorts = false;  // a transposed product in 16-bit integers
};

// Numbers the tasks of several jobs in one sequence.
class Tasks {
 public:
  void add(int64_t count) { ends_.push_back(total() + count); }
  int64_t total() const { return ends_.empty() ? 0 : ends_.back(); }

  void run(std::span<const Job> jobs, auto body, int64_t values = kPieceValues) const {
    const auto one = [&](int64_t task) {
      const size_t job = std::ranges::upper_bound(ends_, task) - ends_.begin();
      body(jobs[job], task - (job ? ends_[job - 1] : 0), Workspace::mine());
    };
    parallel_for(total(), values, one);
  }

 private:
  std::vector<int64_t> ends_;
};

void in_passes(std::span<const Product> products, bool exact, bool transposed, auto run) {
  std::vector<Job> jobs;
  jobs.reserve(products.size());
  int64_t values = 0;
  for (const Product& product : products) {
    const int64_t width = product.matrix.layout->stored_columns + (transposed ? product.matrix.row_count : 0);
    const int64_t most = std::max<int64_t>(kPassValues / width / kTaskTokens * kTaskTokens, transposed ? 144 : 48);
    for (int64_t first = 0; first < product.tokens; first += most) {
      Product piece = product;
      piece.x = product.x.from(first), piece.y = product.y.from(first),
      piece.tokens = std::min(most, product.tokens - first);
      if (values && values + piece.tokens * width > kPassValues) run(jobs), jobs.clear(), values = 0;
      jobs.emplace_back(piece, exact);
      values += piece.tokens * width;
    }
  }
  if (values) run(jobs);
}

// Equal shares of at most about kTaskTokens, in whole batches for every instruction set.
int64_t share_of(int64_t tokens, int64_t least_shares) {
  return std::min(tokens, round_up(ceil_div(tokens, std::max(least_shares, ceil_div(tokens, kTaskTokens))), 24));
}

uint8_t* pass_memory(int64_t bytes) {
  thread_local Scratch scratch;
  return scratch.get<uint8_t>(bytes);
}

Upcoming bytes_of(const Plan& plan, const Run& run, int64_t tile, int64_t column, int64_t columns) {
  if (!plan.matrix.is_interleaved(tile)) return {nullptr, 0};
  const int64_t begin = plan.row_offset(run, column), end = plan.row_offset(run, column + columns);
  return {plan.matrix.rows + kTileRows * (tile * plan.layout.row_bytes + begin), kTileRows * (end - begin)};
}

// The packed bytes of the panel that comes after this one, in a task or at the start of the next.
Upcoming after(const Plan& plan, const Run& run, int64_t tile, int64_t first_tile, int64_t end_tile, int64_t column) {
  if (++tile == end_tile) {
    column += kIntegerPanelColumns;
    column < run.column + run.columns ? tile = first_tile : column = run.column;
  }
  return bytes_of(plan, run, tile, column, std::min(kIntegerPanelColumns, run.column + run.columns - column));
}

// y = sums[tile][token][16] * unit + bias
void write_outputs(const Job& job, const float* sums, int64_t tile_stride, int64_t first_tile, int64_t tiles,
                   int64_t first_token, int64_t tokens) {
  constexpr int64_t kTokensAhead = 8;
  const Kernels& isa = job.plan.isa;
  const int64_t first_row = first_tile * kTileRows,
                rows = std::min(tiles * kTileRows, job.matrix.row_count - first_row);
  const float unit = job.plan.unit();
  float bias[kMostTaskTiles * kTileRows], outputs[kMostTaskTiles * kTileRows];
  std::fill_n(bias, tiles * kTileRows, 0.0f);
  if (job.bias.data) isa.to_floats(job.bias.at(0, first_row), job.bias.type, rows, bias);
  for (int64_t token = 0; token < tokens; ++token) {
    // The tokens' rows lie too far apart for the hardware to see what comes next.
    for (int64_t tile = 0; token + kTokensAhead < tokens && tile < tiles; ++tile)
      prefetch_to_write(job.y.at(first_token + token + kTokensAhead, first_row + tile * kTileRows));
    for (int64_t tile = 0; tile < tiles; ++tile) {
      const float* sum = sums + (tile * tile_stride + token) * kTileRows;
      for (int i = 0; i < kTileRows; ++i) outputs[tile * kTileRows + i] = sum[i] * unit + bias[tile * kTileRows + i];
    }
    isa.from_floats(outputs, job.y.type, rows, job.y.at(first_token + token, first_row));
  }
}

// One token needs no panel, unless integer codes have to become floats.
bool is_direct(const Job& job) {
  return job.tokens == 1 && (job.plan.rounds_inputs() || !job.plan.runs()[0].decoder->shape.group);
}

// The GEMV's own prefetching runs on into the next tile's header, and so falls short of the blocks behind that.
void prefetch_past_next_header(const Plan& plan, int64_t tile, const Run& run) {
  const uint8_t* next = plan.matrix.rows + (tile + 1) * kTileRows * plan.layout.row_bytes;
  const int64_t ahead = kTileRows * run.decoder->block_bytes + plan.isa.streams.distance;
  for (int64_t at = 0; at <= kTileRows * plan.layout.header_bytes; at += 64)
    __builtin_prefetch(next + ahead + at, 0, 1);
}

struct Remainder : Remainders::One {
  int32_t token;
};

// A job's prepared rows, and their remainders by column.
struct Inputs {
  const uint8_t* rows;
  std::span<const Remainder> remainders;
};

// One token's remainders in one block, as that block's input, which is otherwise zero.
struct RemainderBlock {
  const Run* run;
  int64_t column, row_offset;
  alignas(4) uint8_t x[rounded_bytes(kFloatPanelColumns, 16)];
};

std::span<const RemainderBlock> remainder_blocks(const Plan& plan, std::span<const Remainder> remainders,
                                                 Scratch& scratch) {
  RemainderBlock* const blocks = scratch.get<RemainderBlock>(remainders.size());
  size_t count = 0;
  for (const Remainder& one : remainders) {
    const Run& run = plan.runs()[one.run];
    const int size = run.decoder->block_values, group = run.decoder->shape.group;
    const int within = int(one.column - run.column) % size;
    if (!count || blocks[count - 1].column != one.column - within) {
      RemainderBlock& block = blocks[count++];
      block.run = &run, block.column = one.column - within, block.row_offset = plan.row_offset(run, block.column);
      std::fill_n(block.x, rounded_bytes(size, group), 0);
    }
    std::copy_n(one.rounded, group + sizeof(GroupScale), blocks[count - 1].x + rounded_bytes(within, group));
  }
  return {blocks, count};
}

// The matrix is cut into a part for each stream, and a task takes the same tiles of each.
void gemv_task(const Job& job, Inputs inputs, int64_t task, Workspace& workspace) {
  const Plan& plan = job.plan;
  const int streams = plan.isa.streams.count;
  const int64_t tiles = job.matrix.tile_count(), part = ceil_div(tiles, streams);
  const int64_t first = task * job.task_tiles, count = std::min(job.task_tiles, part - first);
  for (int64_t tile = first; tile < tiles; tile += part) {
    for (int64_t i = 0; i < count; ++i) prefetch_to_write(job.y.at(0, (tile + i) * kTileRows));
  }
  alignas(64) float results[kMostTaskTiles][Streams::kMost][kTileRows];
  std::memset(results, 0, count * sizeof *results);
  // Short rows would feel the cost of finding each span again.
  const bool is_regular = plan.runs().size() == 1 && !plan.layout.header_bytes && job.matrix.is_interleaved(tiles - 1);
  const auto blocks = remainder_blocks(plan, inputs.remainders, workspace.panels);
  Span spans[Streams::kMost];
  int64_t own[Streams::kMost];
  for (int64_t i = 0; i < count; ++i) {
    float (&sums)[Streams::kMost][kTileRows] = results[i];
    for (const Run& run : plan.runs()) {
      for (int stream = 0; stream < streams; ++stream) {
        const int64_t tile = std::min(stream * part + first + i, tiles - 1);
        if (is_regular && i) {
          spans[stream].blocks += (tile - own[stream]) * kTileRows * plan.layout.row_bytes;
        } else {
          spans[stream] = plan.span(tile, run, run.column, run.columns, workspace, stream);
          if (!run.column && plan.layout.header_bytes) prefetch_past_next_header(plan, tile, run);
        }
        own[stream] = tile;
      }
      run.decoder->gemv(spans, inputs.rows + run.input_offset, sums[0]);
    }
    for (const auto& [run, column, row_offset, x] : blocks) {
      Span parts[Streams::kMost];
      for (int stream = 0; stream < streams; ++stream) {
        const int size = run->decoder->block_values;
        Span& part = parts[stream] =
            is_regular ? spans[stream] : plan.span(own[stream], *run, column, size, workspace, stream);
        if (is_regular) part.blocks += kTileRows * row_offset, part.column = column, part.columns = size;
      }
      run->decoder->gemv(parts, x, sums[0]);
    }
  }
  for (int64_t stream = 0, tile = first; stream < streams && tile < tiles; ++stream, tile += part) {
    write_outputs(job, results[0][stream], Streams::kMost, tile, count, 0, 1);
  }
}

void gemm_task(const Job& job, Inputs inputs, int64_t task, Workspace& workspace) {
  const Plan& plan = job.plan;
  const int64_t shares = ceil_div(job.tokens, job.task_tokens), first_tile = task / shares * job.task_tiles;
  const int64_t tiles = std::min(job.task_tiles, job.matrix.tile_count() - first_tile);
  const int64_t first_token = task % shares * job.task_tokens,
                tokens = std::min(job.task_tokens, job.tokens - first_token);
  const int64_t step = plan.rounds_inputs() ? kIntegerPanelColumns : kFloatPanelColumns, stride = plan.input_bytes();
  const uint8_t* x = inputs.rows + first_token * stride;
  float* sums = workspace.sums.get<float>(tiles * tokens * kTileRows);
  std::fill_n(sums, tiles * tokens * kTileRows, 0.0f);
  for (const Run& run : plan.runs()) {
    const Decoder& decoder = *run.decoder;
    for (int64_t done = 0; done < run.columns; done += step) {
      const int64_t column = run.column + done, columns = std::min(step, run.columns - done);
      const auto from = [&](int64_t at) {
        return std::ranges::lower_bound(inputs.remainders, at, {}, &Remainder::column);
      };
      const std::span remainders(from(column), from(column + columns));
      for (int64_t tile = first_tile; tile < first_tile + tiles; ++tile) {
        const Span span = plan.span(tile, run, column, columns, workspace);
        float* tile_sums = sums + (tile - first_tile) * tokens * kTileRows;
        if (plan.rounds_inputs()) {
          decoder.unpack(span, true, workspace.codes);
          decoder.gemm(workspace.codes, columns, x + run.input_at(column), stride, tokens, tile_sums,
                       after(plan, run, tile, first_tile, first_tile + tiles, column));
          for (const Remainder& one : remainders) {
            if (one.token < first_token || one.token >= first_token + tokens) continue;
            const int group = decoder.shape.group, index = (one.column - column) >> std::countr_zero(unsigned(group));
            decoder.gemm(workspace.codes + index * panel_bytes(group), group, one.rounded, 0, 1,
                         tile_sums + (one.token - first_token) * kTileRows, {});
          }
        } else {
          const float* floats = reinterpret_cast<const float*>(x) + column;
          plan.isa.float_gemm(plan.decode(run, span, workspace), columns, floats, stride / 4, tokens, tile_sums);
        }
      }
    }
  }
  write_outputs(job, sums, tokens, first_tile, tiles, first_token, tokens);
}

bool same_inputs(const Job& a, const Job& b) {
  return a.tokens == b.tokens && (a.tokens == 1 ? a.x.at(0) == b.x.at(0) : a.x == b.x) &&
         a.plan.takes_same_inputs(b.plan);
}

std::vector<Remainder> list_remainders(std::span<Job> jobs, const Remainders* of_pieces) {
  std::vector<Remainder> listed;
  for (Job& job : jobs) {
    job.first_remainder = job.twin ? job.twin->first_remainder : std::ssize(listed);
    for (int64_t index = 0, pieces = job.plan.piece_count(); !job.twin && index < job.tokens * pieces; ++index) {
      const Remainders& own = of_pieces[job.first_piece + index];
      for (const Remainders::One& one : std::span(own.each, own.count))
        listed.push_back({one, int32_t(index / pieces)});
    }
    job.remainder_count = job.twin ? job.twin->remainder_count : std::ssize(listed) - job.first_remainder;
    if (!job.twin) std::ranges::sort(std::span(listed).subspan(job.first_remainder), {}, &Remainder::column);
  }
  return listed;
}

void multiply_pass(std::span<Job> jobs) {
  Tasks preparations, products;
  int64_t input_bytes = 0, input_values = 0, tiles = 0, pieces = 0;
  for (const Job& job : jobs) tiles += job.matrix.tile_count();
  const int64_t tiles_for_balance = std::clamp<int64_t>(tiles / (16 * thread_count()), 1, 4);
  for (size_t i = 0; i < jobs.size(); ++i) {
    Job& job = jobs[i];
    const Job*& twin = job.twin;
    for (size_t back = 1; back <= std::min<size_t>(i, 2); ++back)
      twin = same_inputs(job, jobs[i - back]) ? &jobs[i - back] : twin;
    job.input_offset = twin ? twin->input_offset : input_bytes;
    job.first_piece = pieces;
    preparations.add(twin ? 0 : job.tokens * job.plan.piece_count());
    pieces = preparations.total();
    if (!twin) input_bytes += job.tokens * job.plan.input_bytes(), input_values += job.tokens * job.plan.layout.columns;
    if (is_direct(job)) {  // tasks of about 128 KB, small enough to even out the threads' ends
      const int streams = job.plan.isa.streams.count;
      job.task_tiles = std::clamp<int64_t>(8192 / streams / job.plan.layout.row_bytes, 1, kMostTaskTiles);
      products.add(ceil_div(job.matrix.tile_count(), streams * job.task_tiles));
    } else {
      job.task_tiles = tiles_for_balance, job.task_tokens = share_of(job.tokens, 1);
      products.add(ceil_div(job.matrix.tile_count(), job.task_tiles) * ceil_div(job.tokens, job.task_tokens));
    }
  }
  uint8_t* rows = pass_memory(input_bytes + pieces * sizeof(Remainders));
  Remainders* remainders = reinterpret_cast<Remainders*>(rows + input_bytes);
  const auto prepare = [&](const Job& job, int64_t index, Workspace& workspace) {
    const int64_t token = index / job.plan.piece_count(), piece = index % job.plan.piece_count();
    uint8_t* row = rows + job.input_offset + token * job.plan.input_bytes();
    job.plan.prepare_input(job.x.at(token), job.x.type, piece, row, remainders[job.first_piece + index], workspace);
  };
  preparations.run(jobs, prepare, input_values / pieces);
  const std::vector<Remainder> listed = list_remainders(jobs, remainders);
  products.run(jobs, [&](const Job& job, int64_t task, Workspace& workspace) {
    const Inputs inputs{rows + job.input_offset, std::span(listed).subspan(job.first_remainder, job.remainder_count)};
    (is_direct(job) ? gemv_task : gemm_task)(job, inputs, task, workspace);
  });
}

// The inputs of a transposed job are [kTurnedRows rows][token][words], so that a task reads them in order.
int64_t input_words(const Job& job) { return job.in_shorts ? kShortRowWords : kTurnedRows; }

void prepare_transposed_input(const Job& job, int64_t token, float* inputs) {
  const Kernels& isa = job.plan.isa;
  for (int64_t row = 0; row < job.matrix.row_count; row += kTurnedRows) {
    const int64_t rows = std::min(kTurnedRows, job.matrix.row_count - row);
    float* words = inputs + (row / kTurnedRows * job.tokens + token) * input_words(job);
    if (job.in_shorts) {
      float values[kTurnedRows];
      isa.to_floats(job.x.at(token, row), job.x.type, rows, values);
      std::fill(values + rows, values + kTurnedRows, 0.0f);
      isa.transposed.round_to_shorts(values, words);
    } else {
      isa.to_floats(job.x.at(token, row), job.x.type, rows, words);
    }
  }
}

// One float panel's columns, for some tokens. Decoded tiles are turned so that columns lie across the lanes.
void transposed_task(const Job& job, const float* inputs, float* y, int64_t task, Workspace& workspace) {
  const Plan& plan = job.plan;
  const TransposedKernels& isa = plan.isa.transposed;
  const int64_t shares = ceil_div(job.tokens, job.task_tokens), width = isa.columns;
  const int64_t first_token = task % shares * job.task_tokens,
                tokens = std::min(job.task_tokens, job.tokens - first_token);
  const Run* run = plan.runs().data();
  int64_t panel = task / shares;
  for (; panel * kFloatPanelColumns >= run->columns; ++run) panel -= ceil_div(run->columns, kFloatPanelColumns);
  const int64_t column = run->column + panel * kFloatPanelColumns;
  const int64_t columns = std::min(kFloatPanelColumns, run->column + run->columns - column);

  const auto gemm = job.in_shorts ? isa.short_gemm : isa.float_gemm;
  float* sums = workspace.sums.get<float>(columns * tokens);
  float* turned = workspace.panels.get<float>(columns * kTurnedRows);
  std::fill_n(sums, columns * tokens, 0.0f);
  for (int64_t first_row = 0; first_row < job.matrix.row_count; first_row += kTurnedRows) {
    const int64_t rows = std::min(kTurnedRows, job.matrix.row_count - first_row);
    for (int64_t row = 0; row < rows; row += kTileRows) {
      const Span span = plan.span((first_row + row) / kTileRows, *run, column, columns, workspace);
      isa.turn(plan.decode(*run, span, workspace), columns, row, turned);
    }
    const float* x = inputs + (first_row / kTurnedRows * job.tokens + first_token) * input_words(job);
    // The tiles lie too far apart for the hardware to see what comes next.
    int64_t next_tile = (first_row + kTurnedRows) / kTileRows;
    for (int64_t c = 0; c < columns; c += width) {
      const Upcoming upcoming = c % 32 ? Upcoming{} : bytes_of(plan, *run, next_tile++, column, columns);
      gemm(turned + c * kTurnedRows, rows, x, tokens, sums + c * tokens, upcoming);
    }
  }
  for (int64_t token = 0; token < tokens; ++token) {
    float* row = y + (first_token + token) * plan.layout.stored_columns + column;
    for (int64_t c = 0; c < columns; c += width) std::copy_n(sums + c * tokens + width * token, width, row + c);
  }
}

void transposed_pass(std::span<Job> jobs, bool exact) {
  constexpr int64_t kLeastShortTokens = 24;  // fewer do not repay the rounding of the weights
  Tasks rows, products;
  int64_t floats = 0;
  for (Job& job : jobs) {
    job.in_shorts =
        !exact && job.plan.isa.transposed.short_gemm && job.y.type != Float::f32 && job.tokens >= kLeastShortTokens;
    job.input_offset = floats;
    job.output_offset =
        floats + round_up(job.tokens * ceil_div(job.matrix.row_count, kTurnedRows) * input_words(job), 16);
    floats = job.output_offset + job.tokens * job.plan.layout.stored_columns;
    int64_t panels = 0;
    for (const Run& run : job.plan.runs()) panels += ceil_div(run.columns, kFloatPanelColumns);
    job.task_tokens = share_of(job.tokens, ceil_div(2 * thread_count(), panels * jobs.size()));
    rows.add(job.tokens);
    products.add(panels * ceil_div(job.tokens, job.task_tokens));
  }
  float* memory = reinterpret_cast<float*>(pass_memory(4 * floats));
  rows.run(jobs, [&](const Job& job, int64_t token, Workspace&) {
    prepare_transposed_input(job, token, memory + job.input_offset);
  });
  products.run(jobs, [&](const Job& job, int64_t task, Workspace& workspace) {
    transposed_task(job, memory + job.input_offset, memory + job.output_offset, task, workspace);
  });
  rows.run(jobs, [&](const Job& job, int64_t token, Workspace& workspace) {
    float* row = memory + job.output_offset + token * job.plan.layout.stored_columns;
    job.plan.finish_row(row, job.y.type, job.y.at(token), workspace);
  });
}

}  // namespace

void multiply(std::span<const Product> products, bool exact) {
  with_threads([&] { in_passes(products, exact, false, multiply_pass); });
}

void multiply_transposed(std::span<const Product> products, bool exact) {
  with_threads([&] { in_passes(products, true, true, [&](std::span<Job> jobs) { transposed_pass(jobs, exact); }); });
}

}  // namespace packweight
