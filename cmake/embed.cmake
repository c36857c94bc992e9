# Writes OUTPUT, which defines what cuda/runtime/compiler.h declares from FILES under ROOT.

set(entries "")
foreach(file IN LISTS FILES)
  file(RELATIVE_PATH name "${ROOT}" "${file}")
  string(REGEX REPLACE "^(src|include)/" "" name "${name}")
  file(READ "${file}" text)
  string(APPEND entries "    {\"${name}\", R\"narrowmm_source(${text})narrowmm_source\"},\n")
endforeach()

file(WRITE "${OUTPUT}" "#include \"cuda/runtime/compiler.h\"
namespace narrowmm::cuda {
static const EmbeddedSource kSources[] = {
${entries}};
std::span<const EmbeddedSource> embedded_sources() { return kSources; }
}
")
