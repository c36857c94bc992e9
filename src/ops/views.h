// Checks of single views, and of views against each other's memory.
#pragma once

#include <array>

#include "core/error.h"
#include "narrowmm/context.h"
#include "narrowmm/matrix.h"

namespace narrowmm::ops {

const char* name_of(Format format);
const char* name_of(Layout layout);
// "[rows, columns]", after the batches if there are several.
std::string shape_of(const Matrix& matrix);

// What a check is about, for its message.
struct Name {
  const char* function;
  const char* argument;
};

void check_context(const char* function, const Context& context);
// For calls that launch or read, as opposed to plan.
void check_runnable(const char* function, const Context& context);
void check_range(Name name, int64_t value, int64_t least, int64_t most);

bool is_empty(const Matrix& matrix);
bool is_float(Format format);
int64_t row_bytes(const Matrix& matrix);

// Everything but the pointers.
void check_view(Name name, const Matrix& matrix);
// For a known format that values are to be rounded to.
void check_quantizable(Name name, Format format);
void check_row_major(Name name, const Matrix& matrix);
void check_float(Name name, Format format);
// A row-major view in FP32, BF16 or FP16.
void check_float_view(Name name, const Matrix& matrix);
void check_shape(Name name, const Matrix& matrix, int64_t batches, int64_t rows, int64_t columns,
                 const char* why);
void check_vector(Name name, const Vector& vector);
void check_pointer(Name name, const void* pointer, int alignment_bytes);
void check_readable(Name name, const Matrix& matrix);
void check_writable(Name name, const Matrix& matrix);
void check_workspace_size(const char* function, Workspace workspace, int64_t needed_bytes);

// Rows of `width` bytes, `stride` bytes apart, that lie between two addresses.
struct Memory {
  uintptr_t begin = 0;
  uintptr_t end = 0;
  int64_t width = 0;
  int64_t stride = 0;  // 0 if any byte between them may be used
};

Memory memory_of(const Matrix& matrix);
// Its block scales, zero points and metadata.
std::array<Memory, 3> side_memory_of(const Matrix& matrix);
Memory memory_of(const void* data, int64_t bytes);
Memory memory_of(const Vector& vector, int64_t batches, int64_t length);
void check_apart(Name written, const Memory& memory, const char* other, const Memory& others);

}  // namespace narrowmm::ops
