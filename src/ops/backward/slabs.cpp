#include "ops/backward/slabs.h"

#include <algorithm>

namespace narrowmm::ops {
namespace {

using cpu::divide_up;
using cpu::round_up;

constexpr int64_t kValueBytes = 2;
constexpr int64_t kRowMultiple = 64;   // values: rows then start on a cache line
constexpr int64_t kSlabColumns = 256;  // at least, and in multiples: a GEMM's widest tile

// The size of the fewest nearly equal parts of `count` that are at most `most`.
int64_t even_part(int64_t count, int64_t most) {
  return divide_up(count, divide_up(count, std::max<int64_t>(most, 1)));
}

// The same matrices from a later batch and column on.
Matrix moved(Matrix matrix, int64_t batches, int64_t columns) {
  const int64_t bytes =
      batches * matrix.batch_stride_bytes + columns * formats::format_info(matrix.format).bits / 8;
  if (matrix.data != nullptr) matrix.data = static_cast<char*>(matrix.data) + bytes;
  return matrix;
}

}  // namespace

Matrix take_aligned(cpu::Arena& arena, int64_t batches, int64_t rows, int64_t columns) {
  Matrix matrix = arena.take_matrix(Format::kBf16, batches, rows, round_up(columns, kRowMultiple));
  matrix.columns = columns;
  return matrix;
}

int64_t slab_budget(int32_t asked, const Projection& gate, const Projection& up) {
  if (asked != 0) return asked;
  const Matrix& weights = up.weights;
  const int64_t bytes =
      weights.batches * (gate.weights.rows + weights.rows) * weights.columns * kValueBytes;
  return std::clamp<int64_t>(bytes / 4, int64_t{16} << 20, int64_t{1} << 30);
}

Slabs::Slabs(const Context& context, const Projection& gate, const Projection& up,
             const SlabProduct& whole, int64_t budget_bytes)
    : context_(context), gate_(gate), up_(up), whole_(whole) {
  const int64_t columns = up.weights.columns;
  const int64_t room = budget_bytes / (round_up(whole.x.columns, kRowMultiple) * kValueBytes);
  batches_ = even_part(up.weights.batches, room / columns);
  const int64_t runs = even_part(divide_up(columns, kSlabColumns), room / kSlabColumns);
  columns_ = room >= columns ? columns : std::min(runs * kSlabColumns, columns);
}

template <class Visitor>
void Slabs::for_each_slab(const Matrix& memory, const Visitor& visit) const {
  const Matrix& weights = up_.weights;
  for (int64_t batch = 0; batch < weights.batches; batch += batches_) {
    for (int64_t column = 0; column < weights.columns; column += columns_) {
      SlabProduct product = whole_;
      product.first_batch = static_cast<int32_t>(batch);
      product.slab = memory;
      product.slab.batches = std::min(batches_, weights.batches - batch);
      product.slab.rows = std::min(columns_, weights.columns - column);
      product.out = moved(product.out, 0, column);
      product.out.columns = product.slab.rows;
      if (!product.is_grouped()) {
        product.x = moved(product.x, batch, 0);
        product.out = moved(product.out, batch, 0);
        product.x.batches = product.out.batches = product.slab.batches;
      }
      visit(product, static_cast<int32_t>(column));
    }
  }
}

int64_t Slabs::backend_bytes(const Matrix& memory) const {
  int64_t bytes = 0;
  if (context_.backend == Backend::kCpu) return bytes;
  for_each_slab(memory, [&](const SlabProduct& product, int32_t /*column*/) {
    bytes = std::max(bytes, cuda::scratch_bytes(context_, product));
  });
  return bytes;
}

int64_t Slabs::workspace_bytes() const {
  cpu::Arena arena;
  arena.take<std::byte>(backend_bytes(take_aligned(arena, batches_, columns_, whole_.x.columns)));
  return arena.bytes_needed();
}

void Slabs::multiply(Workspace workspace) const {
  cpu::Arena arena(workspace);
  const Matrix memory = take_aligned(arena, batches_, columns_, whole_.x.columns);
  const int64_t bytes = backend_bytes(memory);
  const Workspace rest{arena.take<std::byte>(bytes), bytes};
  const int64_t gate_rows = gate_.weights.rows;
  for_each_slab(memory, [&](const SlabProduct& product, int32_t column) {
    const auto expand = [&](const Projection& projection, int64_t first, int64_t rows) {
      Matrix part = moved(product.slab, 0, first);
      part.columns = rows;
      run_step(context_, formats::Transposition{projection.weights, projection.channel_scale,
                                                product.first_batch, column, product.counts, part});
    };
    if (gate_rows != 0) expand(gate_, 0, gate_rows);
    expand(up_, gate_rows, memory.columns - gate_rows);
    run_step(context_, product, rest);
  });
}

}  // namespace narrowmm::ops
