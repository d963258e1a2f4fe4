# Writes OUTPUT, a C++ file that holds the text of each of TEMPLATES.

set(cases "")
foreach(template IN LISTS TEMPLATES)
  get_filename_component(name "${template}" NAME_WE)
  file(READ "${template}" content)
  string(APPEND cases "  if (name == \"${name}\") return R\"template(${content})template\";\n")
endforeach()
file(WRITE "${OUTPUT}" "#include <stdexcept>
#include <string>
#include <string_view>

namespace stridewise::gpu {

std::string_view kernel_template(std::string_view name) {
${cases}  throw std::logic_error(\"no kernel template is named \" + std::string(name));
}

}  // namespace stridewise::gpu
")
