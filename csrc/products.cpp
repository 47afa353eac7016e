#include "products.h"

#include <algorithm>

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
// Below this many values, preparing inputs takes less time than waking the other threads.
constexpr int64_t kParallelValues = 16 << 10;

struct Job : Product {
  Job(const Product& product, bool exact) : Product(product), plan(product.matrix, exact) {}

  Plan plan;
  int64_t input_offset = 0, output_offset = 0;
  int64_t task_tiles = 0, task_tokens = 0;
};

// Numbers the tasks of several jobs in one sequence.
class Tasks {
 public:
  void add(int64_t count) { ends_.push_back(total() + count); }
  int64_t total() const { return ends_.empty() ? 0 : ends_.back(); }

  void run(std::span<const Job> jobs, auto body, bool in_parallel = true) const {
    const auto one = [&](int64_t task) {
      const size_t job = std::ranges::upper_bound(ends_, task) - ends_.begin();
      body(jobs[job], task - (job ? ends_[job - 1] : 0), Workspace::mine());
    };
    if (in_parallel) return parallel_for(total(), one);
    for (int64_t task = 0; task < total(); ++task) one(task);
  }

 private:
  std::vector<int64_t> ends_;
};

void in_passes(std::span<const Product> products, bool exact, bool transposed, void (*run)(std::span<Job>)) {
  std::vector<Job> jobs;
  jobs.reserve(products.size());
  int64_t values = 0;
  for (const Product& product : products) {
    const int64_t width = product.matrix.layout->stored_columns + (transposed ? product.matrix.row_count : 0);
    const int64_t most = std::max<int64_t>(kPassValues / width / kTaskTokens * kTaskTokens, 48);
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

// The packed bytes of the panel that comes after this one, in a task or at the start of the next.
Upcoming after(const Plan& plan, const Run& run, int64_t tile, int64_t first_tile, int64_t end_tile, int64_t column) {
  if (++tile == end_tile) {
    column += kIntegerPanelColumns;
    column < run.column + run.columns ? tile = first_tile : column = run.column;
  }
  if (!plan.matrix.is_interleaved(tile)) return {nullptr, 0};
  const int64_t begin = plan.row_offset(run, column);
  const int64_t end = plan.row_offset(run, std::min(column + kIntegerPanelColumns, run.column + run.columns));
  return {plan.matrix.rows + kTileRows * (tile * plan.layout.row_bytes + begin), kTileRows * (end - begin)};
}

// y = sums[tile][token][16] * unit + bias
void write_outputs(const Job& job, const float* sums, int64_t first_tile, int64_t tiles, int64_t first_token,
                   int64_t tokens) {
  const Kernels& isa = job.plan.isa;
  const int64_t first_row = first_tile * kTileRows,
                rows = std::min(tiles * kTileRows, job.matrix.row_count - first_row);
  const float unit = job.plan.unit();
  float bias[kMostTaskTiles * kTileRows], outputs[kMostTaskTiles * kTileRows];
  std::fill_n(bias, tiles * kTileRows, 0.0f);
  if (job.bias.data) isa.to_floats(job.bias.at(0, first_row), job.bias.type, rows, bias);
  for (int64_t token = 0; token < tokens; ++token) {
    for (int64_t tile = 0; tile < tiles; ++tile) {
      const float* sum = sums + (tile * tokens + token) * kTileRows;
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
  const int64_t ahead = kTileRows * run.decoder->block_bytes + kPrefetchDistance;
  for (int64_t at = 0; at <= kTileRows * plan.layout.header_bytes; at += 64)
    __builtin_prefetch(next + ahead + at, 0, 1);
}

// The matrix is cut into kStreams parts, and a task takes the same tiles of each.
void gemv_task(const Job& job, const uint8_t* x, int64_t task, Workspace& workspace) {
  const Plan& plan = job.plan;
  const int64_t tiles = job.matrix.tile_count(), part = ceil_div(tiles, kStreams);
  const int64_t first = task * job.task_tiles, count = std::min(job.task_tiles, part - first);
  // Another core read these outputs' memory last, and taking it back is slow.
  for (int64_t tile = first; tile < tiles; tile += part) {
    for (int64_t i = 0; i < count; ++i) __builtin_prefetch(job.y.at(0, (tile + i) * kTileRows), 1);
  }
  float results[kStreams][kMostTaskTiles * kTileRows];
  for (int64_t i = 0; i < count; ++i) {
    float sums[kStreams][kTileRows] = {};
    for (const Run& run : plan.runs()) {
      Span spans[kStreams];
      for (int stream = 0; stream < kStreams; ++stream) {
        const int64_t tile = std::min(stream * part + first + i, tiles - 1);
        spans[stream] = plan.span(tile, run, run.column, run.columns, workspace, stream);
        if (!run.column && plan.layout.header_bytes) prefetch_past_next_header(plan, tile, run);
      }
      run.decoder->gemv(spans, x + run.input_offset, sums[0]);
    }
    for (int stream = 0; stream < kStreams; ++stream)
      std::copy_n(sums[stream], kTileRows, results[stream] + i * kTileRows);
  }
  for (int64_t stream = 0, tile = first; stream < kStreams && tile < tiles; ++stream, tile += part) {
    write_outputs(job, results[stream], tile, count, 0, 1);
  }
}

void gemm_task(const Job& job, const uint8_t* inputs, int64_t task, Workspace& workspace) {
  const Plan& plan = job.plan;
  const int64_t shares = ceil_div(job.tokens, job.task_tokens), first_tile = task / shares * job.task_tiles;
  const int64_t tiles = std::min(job.task_tiles, job.matrix.tile_count() - first_tile);
  const int64_t first_token = task % shares * job.task_tokens,
                tokens = std::min(job.task_tokens, job.tokens - first_token);
  const int64_t step = plan.rounds_inputs() ? kIntegerPanelColumns : kFloatPanelColumns, stride = plan.input_bytes();
  const uint8_t* x = inputs + first_token * stride;
  float* sums = workspace.sums.get<float>(tiles * tokens * kTileRows);
  std::fill_n(sums, tiles * tokens * kTileRows, 0.0f);
  for (const Run& run : plan.runs()) {
    const Decoder& decoder = *run.decoder;
    for (int64_t done = 0; done < run.columns; done += step) {
      const int64_t column = run.column + done, columns = std::min(step, run.columns - done);
      for (int64_t tile = first_tile; tile < first_tile + tiles; ++tile) {
        const Span span = plan.span(tile, run, column, columns, workspace);
        float* tile_sums = sums + (tile - first_tile) * tokens * kTileRows;
        if (plan.rounds_inputs()) {
          decoder.unpack(span, true, workspace.codes);
          decoder.gemm(workspace.codes, columns, x + run.input_offset + rounded_bytes(done, decoder.shape.group),
                       stride, tokens, tile_sums, after(plan, run, tile, first_tile, first_tile + tiles, column));
        } else {
          const float* floats = reinterpret_cast<const float*>(x) + column;
          plan.isa.float_gemm(plan.decode(run, span, workspace), columns, floats, stride / 4, tokens, tile_sums);
        }
      }
    }
  }
  write_outputs(job, sums, first_tile, tiles, first_token, tokens);
}

bool same_inputs(const Job& a, const Job& b) {
  return a.tokens == b.tokens && (a.tokens == 1 ? a.x.at(0) == b.x.at(0) : a.x == b.x) &&
         a.plan.takes_same_inputs(b.plan);
}

void multiply_pass(std::span<Job> jobs) {
  Tasks preparations, products;
  int64_t input_bytes = 0, input_values = 0, tiles = 0;
  for (const Job& job : jobs) tiles += job.matrix.tile_count();
  const int64_t tiles_for_balance = std::clamp<int64_t>(tiles / (16 * thread_count()), 1, 4);
  for (size_t i = 0; i < jobs.size(); ++i) {
    Job& job = jobs[i];
    const Job* twin = nullptr;
    for (size_t back = 1; back <= std::min<size_t>(i, 2); ++back)
      twin = same_inputs(job, jobs[i - back]) ? &jobs[i - back] : twin;
    job.input_offset = twin ? twin->input_offset : input_bytes;
    preparations.add(twin ? 0 : job.tokens);
    if (!twin) input_bytes += job.tokens * job.plan.input_bytes(), input_values += job.tokens * job.plan.layout.columns;
    if (is_direct(job)) {  // tasks of about 64 KB, small enough to even out the threads' ends
      job.task_tiles = std::clamp<int64_t>(4096 / kStreams / job.plan.layout.row_bytes, 1, kMostTaskTiles);
      products.add(ceil_div(job.matrix.tile_count(), kStreams * job.task_tiles));
    } else {
      job.task_tiles = tiles_for_balance, job.task_tokens = share_of(job.tokens, 1);
      products.add(ceil_div(job.matrix.tile_count(), job.task_tiles) * ceil_div(job.tokens, job.task_tokens));
    }
  }
  uint8_t* inputs = pass_memory(input_bytes);
  const auto prepare = [&](const Job& job, int64_t token, Workspace& workspace) {
    job.plan.prepare_input(job.x.at(token), job.x.type, inputs + job.input_offset + token * job.plan.input_bytes(),
                           workspace);
  };
  preparations.run(jobs, prepare, input_values > kParallelValues);
  products.run(jobs, [&](const Job& job, int64_t task, Workspace& workspace) {
    (is_direct(job) ? gemv_task : gemm_task)(job, inputs + job.input_offset, task, workspace);
  });
}

int64_t transposed_input_stride(const Job& job) { return round_up(job.matrix.row_count, 16) | 16; }

// One float panel's columns, for some tokens. Decoded tiles are turned so that columns lie across the lanes, and then
// the same GEMM serves.
void transposed_task(const Job& job, const float* x, float* y, int64_t task, Workspace& workspace) {
  constexpr int64_t kDepth = 8 * kTileRows;
  const Plan& plan = job.plan;
  const int64_t shares = ceil_div(job.tokens, job.task_tokens), x_stride = transposed_input_stride(job);
  const int64_t first_token = task % shares * job.task_tokens,
                tokens = std::min(job.task_tokens, job.tokens - first_token);
  const Run* run = plan.runs().data();
  int64_t panel = task / shares;
  for (; panel * kFloatPanelColumns >= run->columns; ++run) panel -= ceil_div(run->columns, kFloatPanelColumns);
  const int64_t column = run->column + panel * kFloatPanelColumns;
  const int64_t columns = std::min(kFloatPanelColumns, run->column + run->columns - column);

  float* sums = workspace.sums.get<float>(columns * tokens);
  float* turned = workspace.panels.get<float>(columns * kDepth);
  std::fill_n(sums, columns * tokens, 0.0f);
  for (int64_t first_row = 0; first_row < job.matrix.row_count; first_row += kDepth) {
    const int64_t depth = std::min(kDepth, job.matrix.row_count - first_row);
    for (int64_t row = 0; row < depth; row += kTileRows) {
      const float* values =
          plan.decode(*run, plan.span((first_row + row) / kTileRows, *run, column, columns, workspace), workspace);
      for (int64_t c = 0; c < columns; c += 16)
        transpose_words(values + 16 * c, 64, turned + c * kDepth + 16 * row, 64, 16, 16);
    }
    for (int64_t c = 0; c < columns; c += 16) {
      plan.isa.float_gemm(turned + c * kDepth, depth, x + first_token * x_stride + first_row, x_stride, tokens,
                          sums + c * tokens);
    }
  }
  for (int64_t token = 0; token < tokens; ++token) {
    float* row = y + (first_token + token) * plan.layout.stored_columns + column;
    for (int64_t c = 0; c < columns; c += 16) std::copy_n(sums + c * tokens + 16 * token, 16, row + c);
  }
}

void transposed_pass(std::span<Job> jobs) {
  Tasks rows, products;
  int64_t floats = 0;
  for (Job& job : jobs) {
    job.input_offset = floats;
    job.output_offset = floats + job.tokens * transposed_input_stride(job);
    floats = job.output_offset + job.tokens * job.plan.layout.stored_columns;
    int64_t panels = 0;
    for (const Run& run : job.plan.runs()) panels += ceil_div(run.columns, kFloatPanelColumns);
    job.task_tokens = share_of(job.tokens, ceil_div(2 * thread_count(), panels * jobs.size()));
    rows.add(job.tokens);
    products.add(panels * ceil_div(job.tokens, job.task_tokens));
  }
  float* memory = reinterpret_cast<float*>(pass_memory(4 * floats));
  rows.run(jobs, [&](const Job& job, int64_t token, Workspace&) {
    float* row = memory + job.input_offset + token * transposed_input_stride(job);
    job.plan.isa.to_floats(job.x.at(token), job.x.type, job.matrix.row_count, row);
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

void multiply(std::span<const Product> products, bool exact) { in_passes(products, exact, false, multiply_pass); }
void multiply_transposed(std::span<const Product> products) { in_passes(products, true, true, transposed_pass); }

}  // namespace packweight
