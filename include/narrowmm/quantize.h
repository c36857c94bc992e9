// Conversions between number formats, and between layouts of one format.
#pragma once

#include "narrowmm/context.h"
#include "narrowmm/matrix.h"

namespace narrowmm {

// A contiguous row-major view with linear scales and null pointers, for the caller to fill in.
Matrix describe(Format format, int64_t batches, int64_t rows, int64_t columns,
                int32_t group_size = 32);

struct QuantizeOptions {
  // kFp8 and kNvfp4: measure out.global_scale and write it, or read it as given.
  bool measure_global_scale = true;
  // A given global scale is the encode scale, which divides on decoding.
  bool global_scale_encodes = false;
  // 4-bit formats: of the scales near each block's usual one, take that of least squared error.
  bool search = false;
};

// `in` is FP32, BF16 or FP16; `out` is row-major, with any scale layout. Same bits on each backend.
void quantize(const Context& context, const Matrix& in, const Matrix& out,
              const QuantizeOptions& options = {});

// `in` has any format and layout; `out` is row-major FP32, BF16 or FP16.
void dequantize(const Context& context, const Matrix& in, const Matrix& out);

// Copies codes and block scales, unchanged in value, between any two layouts of one format: it
// packs, unpacks, shuffles, tiles scales and expands sparse rows. Global scales are not touched.
void convert(const Context& context, const Matrix& in, const Matrix& out);
// Compiles and loads what convert() needs. No pointer is followed.
void prepare_convert(const Context& context, const Matrix& in, const Matrix& out);

// The view, with null `data` and `scales`, in which `weights` run fastest with tokens in
// `token_format`. Give it batches * batch_stride_bytes at `data` (16-byte aligned), and, unless it
// is kPacked16 or kPacked8, linear scales; then convert() into it. Whether MXFP4 is exact in FP8
// depends on its scales, so that one pair reads them and waits for the stream.
Matrix packed_view(const Context& context, const Matrix& weights, Format token_format);

}  // namespace narrowmm
