// The one copy of fmt's engine, which takes seconds to compile. Other files see only declarations.
#define FMT_HEADER_ONLY 1
#include <fmt/format.h>

// Every fmt::format ends in this function. Taking its address makes the compiler emit it.
[[gnu::used]] static std::string (*const kEngine)(fmt::string_view,
                                                  fmt::format_args) = fmt::vformat;
// Formatting a list of strings calls this one too.
[[gnu::used]] static bool (*const kEscapes)(uint32_t) = fmt::detail::is_printable;
