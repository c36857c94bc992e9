// Everything that is fixed when a GEMM kernel is compiled, and the geometry that follows from it.
// Shared by host and device, so that the two cannot disagree.
//
// A block computes tiles of weight rows by tokens. A chunk is 128 bytes of each token, 64 or 128
// columns; a slab is the 64 weight rows that a warpgroup multiplies at once; a stage is the chunks
// that are loaded together.
#pragma once

#ifndef __CUDACC_RTC__
#include <compare>
#endif

#include "cuda/kernels/gemm/schedule/rounds.h"
#include "numerics/activations/activation_list.h"
#include "numerics/formats/format_list.h"
#include "numerics/packed_layout.h"

namespace narrowmm {

inline constexpr int kChunkBytes = 128;
inline constexpr int kScaleTileBytes = 512;  // 128 rows by 4 scales of ScaleLayout::k128x4
inline constexpr int kMailboxBytes = 16 + (kMostHandTiles + 1) * 16;  // two barriers and a hand

// A flipped tile is two blocks of weight rows, or one with a single slab, by this many tokens for
// each warpgroup. Any tokens after those of two warpgroups are its tail, which is not flipped.
inline constexpr int kFlippedBlockRows = 128;
inline constexpr int kFlippedWarpgroupTokens = 64;
inline constexpr int kFlippedTokens = 2 * kFlippedWarpgroupTokens;

constexpr int chunk_columns_of(Format element) {
  return element == formats::kE4m3Element ? 128 : 64;
}

enum class WeightSource : int32_t { kStrided, kPacked, kSparse };

// The scale of a row that serves `position`. Positions start on the border of the block that holds
// column 0, so of the phase only its whole blocks remain.
constexpr uint32_t scale_at_position(uint32_t position, uint32_t column_phase,
                                     uint32_t group_size) {
  return position / group_size + column_phase / group_size;
}

// Shuffled rows that a warp reads together are stored 8 or 16 apart, so in the same banks. The copy
// engine takes each 32 of them from that many `runs` in turn, which makes them neighbours.
constexpr int row_runs(int row_step) { return 4 / row_step; }
constexpr uint32_t regrouped_row(uint32_t stored, int runs) {
  const uint32_t spread = stored % 32 * runs;
  return stored / 32 * 32 + spread % 32 + spread / 32;
}

// What the problem decides.
struct GemmKind {
  Format weights = Format::kBf16;
  WeightSource source = WeightSource::kStrided;
  int group_size = 0;        // of the weights' scales; 0 if packed ones always go into the weights
  bool may_round = false;    // packed weights may take their scales all the same, and be rounded
  bool long_blocks = false;  // see numerics/packed_layout.h
  // Of each row of unpacked scales or metadata: 1, 4 or 16 bytes; kScaleTileBytes for whole tiles.
  int side_alignment = 1;
  bool regroups_rows = false;      // see regrouped_row()
  Format element = Format::kBf16;  // of the MMA: kBf16, kFp16 or formats::kE4m3Element
  bool fast_accum = false;
  bool batch_invariant = false;
  bool token_group_scales = false;
  bool token_row_scales = false;
  bool token_vector = false;     // a scale per token, or a route that must be checked
  bool channel_vectors = false;  // a bias or a channel scale
  bool shared_scales = false;    // a thread's two rows always lie in one block of scales
  ActivationKind activation = ActivationKind::kNone;
  bool plain_activation = false;  // no limit, beta or scale around it
  Format out = Format::kBf16;
  bool quantizes_groups = false;  // it stores `out` in the format of its tokens
  bool vector_loads = true;       // token rows are whole runs of 16 bytes
  bool vector_stores = true;      // output rows are whole, aligned runs of 8 channels
  bool hopper = true;
  bool adds_rows = false;  // to their tokens' sums; changes no geometry, so may follow the config

#ifndef __CUDACC_RTC__
  auto operator<=>(const GemmKind&) const = default;
#endif
};

// What the cost model or the tuner decides.
struct TileConfig {
  int tokens = 8;
  int warpgroups = 1;  // that multiply
  int slabs = 1;       // per warpgroup
  int chunks = 2;      // per stage
  int stages = 4;
  int blocks_per_sm = 1;
  int split = 1;         // blocks of a cluster that share a tile's columns
  bool flipped = false;  // tokens are the MMA's A operand; see gemm/mainloop/flipped.cuh
  bool paired = false;   // two blocks of a cluster each load half of the weights that both need

  constexpr int cluster_tiles() const { return paired ? 2 : 1; }
  constexpr int cluster_blocks() const { return cluster_tiles() * split; }
  constexpr int tail_tokens() const { return flipped ? tokens % kFlippedWarpgroupTokens : 0; }
  // The MMA then reads its A operand from shared memory, which leaves registers for more sums.
  constexpr bool flips_in_place() const { return flipped && (tail_tokens() != 0 || slabs == 1); }

#ifndef __CUDACC_RTC__
  auto operator<=>(const TileConfig&) const = default;
#endif
};

struct GemmGeometry {
  constexpr GemmGeometry(const GemmKind& kind, const TileConfig& tile)
      : rows(64 * tile.warpgroups * tile.slabs),
        channels(formats::activation_info(kind.activation).gated ? rows / 2 : rows),
        chunk_columns(chunk_columns_of(kind.element)) {
    size_weights(kind, tile);
    choose_instruction(kind, tile);
    choose_widths(kind, tile);
    share_registers(kind, tile);
    place_stages(kind, tile);
  }

  int rows = 0;      // weight rows of a tile, gate and up together
  int channels = 0;  // output columns of a tile
  int chunk_columns = 0;
  int row_chunk_bytes = 0;  // codes of one weight row
  int box_bytes = 0;        // of a strided row in one box, and its swizzle
  int side_bytes = 0;       // unpacked scales or sparse metadata of one row in a stage
  int side_units = 0;       // the aligned copies that cover them
  int side_unit_bytes = 4;
  bool side_in_boxes = false;  // the copy engine loads them
  bool side_in_tiles = false;  // it loads the whole 128x4 tiles that hold them
  int side_sharing = 1;        // rows that share them
  bool scales_after_mma = false;
  int chunk_scales = 1;             // that a row has in a chunk, if so
  bool rounds = false;              // its packed weights; see gemm/weights/row_bytes.cuh
  bool checks_balance = false;      // see gemm/mainloop/lopsided.cuh
  bool promotes = false;            // partial sums are added to FP32 sums by ordinary instructions
  bool rescales = false;            // see gemm/mainloop/rescaling.cuh
  bool interleaves_scales = false;  // see gemm/token_scales.cuh
  bool holds_groups = false;        // whole ones of its output, so that it can quantise them
  bool warp_mma = false;            // sums are made by mma.sync, not wgmma
  bool in_words = false;            // a lane takes 8 adjacent columns of every 32, see warp_mmas()
  bool promotes_in_halves = false;
  bool overlaps_parts = false;  // a chunk's first partial sum is added while its second is made
  int part_tokens = 0;          // of one partial sum
  int early_scale_groups = 0;   // of its tokens' scales, in eights, that load while it is made
  int widths[8] = {};           // of the MMA, widest first, so that a tile can fit its batch's rows
  int width_count = 0;
  int fixed_width = 0;               // of a first MMA, where one is too narrow for the tile
  bool loop_for_each_width = false;  // or else one loop, which branches round its MMAs

  int math_threads = 0;
  int loader_threads = 0;
  int threads = 0;
  int resident_blocks = 0;  // that an SM has registers for
  int needed_registers = 0;
  int math_registers = 0;
  int loader_registers = 0;

  // Shared memory. Each of the first four parts is an array of stages.
  int token_stage_bytes = 0;
  int weight_stage_bytes = 0;
  int side_stage_bytes = 0;
  int token_scale_stage_bytes = 0;
  int weights_at = 0;
  int side_at = 0;
  int token_scales_at = 0;
  int staging_at = 0;
  int groups_at = 0;  // see gemm/epilogue/groups.cuh
  int barriers_at = 0;
  int mailbox_at = 0;
  int shared_bytes = 0;

 private:
  constexpr void size_weights(const GemmKind& kind, const TileConfig& tile) {
    const formats::FormatInfo weights = formats::format_info(kind.weights);
    const int stage_columns = tile.chunks * chunk_columns;
    row_chunk_bytes =
        chunk_columns * weights.bits / (kind.source == WeightSource::kSparse ? 16 : 8);
    box_bytes = formats::at_most(tile.chunks * row_chunk_bytes, 128);
    weight_stage_bytes = rows * tile.chunks * row_chunk_bytes;
    if (kind.source == WeightSource::kPacked) {
      weight_stage_bytes = rows / packed::kPanelRows *
                           formats::packed_blocks(kind.weights, kind.long_blocks)
                               .chunk_offset(stage_columns / packed::kChunkColumns);
      // Scaling a narrow tile's few sums is quicker than scaling its weights.
      rounds = kind.may_round && (tile.tokens > 16 || kind.batch_invariant);
      scales_after_mma = kind.group_size != 0 && !rounds;
      checks_balance = rounds && kind.element == Format::kBf16;
    } else if (kind.source == WeightSource::kSparse) {
      side_bytes = stage_columns / 8;
    } else if (weights.has_scales() && kind.group_size != formats::kWholeRow) {
      side_bytes = (stage_columns + kind.group_size - 1) / kind.group_size * weights.scale_bytes;
      if (weights.group_rows > 1) side_sharing = 8;
      // A scale goes into the weights only if the MMA's type holds their product.
      const bool within_fp16 = weights.scale == formats::NumberType::kE4m3;
      const bool within_bf16 = within_fp16 || weights.scale == formats::NumberType::kE8m0;
      scales_after_mma = !(kind.element == Format::kFp16 ? within_fp16 : within_bf16);
    }
    if (side_bytes != 0) {
      const int spare = kind.side_alignment == 1 ? 4 - weights.scale_bytes : 0;
      side_in_boxes = kind.hopper && kind.side_alignment == 16;
      side_in_tiles = kind.side_alignment == kScaleTileBytes;
      side_unit_bytes = kind.side_alignment == 16 ? 16 : 4;
      side_units = (side_bytes + spare + side_unit_bytes - 1) / side_unit_bytes;
    }
    if (scales_after_mma) chunk_scales = formats::at_least(chunk_columns / kind.group_size, 1);
    // One ratio for each sum and chunk. Narrower tiles wait for memory, and with one slab ptxas
    // runs out of registers.
    rescales = kind.fast_accum && kind.hopper && !kind.batch_invariant && tile.tokens > 64 &&
               tile.slabs == 2 && kind.source == WeightSource::kPacked && chunk_scales == 1 &&
               scales_after_mma != kind.token_group_scales && tile.tokens % 16 == 0;
    promotes = !rescales && (scales_after_mma || kind.token_group_scales ||
                             (kind.element == formats::kE4m3Element && !kind.fast_accum));
  }

  // A narrow tile's time is a warp's chain of instructions, and mma.sync makes that shorter. Hopper
  // has it for dense 16-bit values. Its bits need not be those of wgmma.
  constexpr void choose_instruction(const GemmKind& kind, const TileConfig& tile) {
    const bool widens = kind.source == WeightSource::kStrided && row_chunk_bytes < kChunkBytes;
    warp_mma = !kind.hopper ||
               (tile.tokens <= (widens ? 16 : 8) && kind.element != formats::kE4m3Element &&
                kind.source != WeightSource::kSparse && !kind.batch_invariant);
    // That takes fewer instructions for each weight, and more reads of the tokens.
    in_words =
        warp_mma && widens && row_chunk_bytes == 32 && tile.tokens <= 16 && !kind.batch_invariant;
  }

  constexpr void choose_widths(const GemmKind& kind, const TileConfig& tile) {
    fixed_width = tile.tokens > 256 ? tile.tokens / 2 : 0;
    widths[width_count++] = tile.tokens - fixed_width;
    // Tiles are chosen with some room, so most fall a little below the top: the steps are finest
    // there.
    const int unit = widths[0] > 160 ? 16 : 8;
    for (int step = 0; step < 7; ++step) {
      const int units = step < 4 ? 1 : step < 6 ? 2 : 6;
      const int width = formats::at_least(widths[width_count - 1] - units * unit, 32);
      if (width < widths[width_count - 1]) widths[width_count++] = width;
    }
    // That nearly doubles the time to compile, and was timed to pay only here.
    loop_for_each_width = kind.source == WeightSource::kPacked && kind.group_size == 0 &&
                          !kind.token_group_scales && tile.tokens > 64 && tile.tokens <= 160 &&
                          tile.split == 1;
  }

  // Each of an SM's four schedulers has 512 registers a lane, handed to warps in eights.
  constexpr int registers_with(int blocks) const {
    return formats::at_most(512 / ((threads / 32 * blocks + 3) / 4) / 8 * 8, 248);
  }

  constexpr void share_registers(const GemmKind& kind, const TileConfig& tile) {
    math_threads = 128 * tile.warpgroups;
    const bool light_loads =
        kind.hopper && tile.tokens <= 16 &&
        (side_in_boxes || side_in_tiles || side_units * rows / side_sharing <= 256);
    loader_threads = light_loads ? 32 : 128;
    threads = math_threads + loader_threads;
    resident_blocks = tile.blocks_per_sm;
    math_registers = loader_registers = registers_with(resident_blocks);
    // A wide tile takes what the loading warpgroup can spare. That holds an address for every
    // sixteenth token.
    // With every register that the loaders can spare, packed weights' widest tile of four slabs
    // holds half of a slab's partial sums, and most of their tokens' scales.
    promotes_in_halves = promotes && kind.hopper && kind.source == WeightSource::kPacked &&
                         kind.element == formats::kE4m3Element && chunk_scales == 1 &&
                         tile.tokens == 144 && tile.warpgroups == 2 && tile.slabs == 2 &&
                         tile.chunks == 1 && tile.split == 1;
    const bool takes_all = tile.tail_tokens() != 0 || promotes_in_halves;
    const int loader_need = takes_all ? 40 : tile.tokens > 160 ? 72 : 56;
    if (kind.hopper && tile.tokens > 16 && math_registers > loader_need && math_registers < 248) {
      const int pool = math_registers * (tile.warpgroups + 1);
      math_registers = formats::at_most((pool - loader_need) / tile.warpgroups, 248) / 8 * 8;
      loader_registers = pool - math_registers * tile.warpgroups;
    }
    count_registers(kind, tile);
    // A narrow tile leaves room for the next kernel's blocks, which start loading early.
    while (tile.tokens <= 16 && resident_blocks < 2 * tile.blocks_per_sm &&
           registers_with(resident_blocks + 1) >= needed_registers) {
      math_registers = loader_registers = registers_with(++resident_blocks);
    }
  }

  // An estimate with which ptxas does not spill; scripts/compile-kernels checks it.
  constexpr void count_registers(const GemmKind& kind, const TileConfig& tile) {
    if (tile.flipped) {
      // The sums, the products of a block or of a stage, the tail's sums or A, and addresses.
      const int products = tile.slabs == 1 ? tile.chunks * rows / 2 : kFlippedBlockRows / 2;
      const int tail = tile.tail_tokens() == 0 ? 0 : tile.tail_tokens() + 8 * (chunk_scales - 1);
      needed_registers = rows / 2 + products + formats::at_least(tail, 16) + 16;
      return;
    }
    const bool is_packed = kind.source == WeightSource::kPacked;
    int held = tile.slabs * tile.tokens / 2 + 28;  // the sums, and addresses
    if (kind.source == WeightSource::kStrided && row_chunk_bytes < 128) held += 16;
    if (is_packed) held += row_chunk_bytes == 64 && (tile.tokens <= 32 || tile.chunks > 1) ? 20 : 8;
    // Wider scales and zero points are fetched ahead like the codes.
    const packed::Blocks blocks = formats::packed_blocks(kind.weights, kind.long_blocks);
    if (is_packed && blocks.scale_bytes + blocks.zero_point_bytes > 4) held += 4;
    if (is_packed && tile.slabs * tile.chunks > 2 && tile.tokens > 144) held += 8;
    if (checks_balance && tile.warpgroups == 4) held += 4;
    if (tile.tokens > 32 && tile.chunks == 4) held += 24;
    if (!kind.hopper || (tile.split > 1 && (is_packed || tile.tokens > 16))) held += 12;
    needed_registers = formats::at_least(held + 36, 72);  // two sets of fragments
    if (!promotes) return;
    if (!kind.hopper) held += 16;
    if (chunk_scales > 2) held += is_packed && !kind.hopper ? 32 : 8;
    // What these epilogues load ahead leaves room only for thirds beside the tokens' scales.
    const bool loads_ahead = kind.channel_vectors || kind.token_vector || kind.adds_rows;
    if (promotes_in_halves && kind.token_group_scales && loads_ahead) held += 8;
    // One set, and the widest partial sum that fits.
    for (int width = formats::at_most(tile.tokens, kind.hopper ? 80 : 56);
         width >= formats::at_most(tile.tokens, 32); width -= 8) {
      if (tile.tokens % width != 0) continue;
      part_tokens = width;
      needed_registers = formats::at_least(held + 16 + width / 2, 72);
      if (needed_registers <= math_registers) break;
    }
    if (part_tokens == 0) needed_registers = 256;
    overlaps_parts = chunk_scales == 2 && !warp_mma && !kind.token_group_scales &&
                     needed_registers + part_tokens / 2 <= math_registers;
    if (overlaps_parts) needed_registers += part_tokens / 2;
    early_scale_groups = formats::at_most(
        formats::at_least((math_registers - needed_registers) / 4, 1), part_tokens / 8);
    if (promotes_in_halves) early_scale_groups = formats::at_most(part_tokens / 8, 7);
  }

  constexpr void place_stages(const GemmKind& kind, const TileConfig& tile) {
    token_stage_bytes = tile.chunks * tile.tokens * kChunkBytes;
    const int side_rows = side_in_tiles ? (rows + 127) / 128 * 128 : rows / side_sharing;
    side_stage_bytes = rounds ? 2 * rows : side_rows * side_units * side_unit_bytes;
    if (kind.token_group_scales)
      token_scale_stage_bytes = (tile.chunks + (rescales ? 1 : 0)) * tile.tokens * 4;
    const bool packed_by_groups =
        kind.token_group_scales && kind.source == WeightSource::kPacked && tile.tokens % 16 == 0;
    interleaves_scales = packed_by_groups;
    holds_groups = tile.flipped || (packed_by_groups && kind.hopper && tile.warpgroups == 2 &&
                                    tile.slabs == 2 && channels == 128 && tile.split == 1);
    weights_at = tile.stages * token_stage_bytes;
    side_at = weights_at + tile.stages * weight_stage_bytes;
    token_scales_at = side_at + tile.stages * side_stage_bytes;
    staging_at = token_scales_at + tile.stages * token_scale_stage_bytes;
    groups_at = staging_at + math_threads * (tile.flipped ? 64 : 16);
    barriers_at = groups_at + (holds_groups && !tile.flipped ? tile.tokens * 24 : 0);
    mailbox_at = barriers_at + tile.stages * 16;
    shared_bytes = mailbox_at + 2 * kMailboxBytes;
  }
};

}  // namespace narrowmm
