// Fills lines of generated text.
#pragma once

#include <sstream>
#include <string>

namespace stridewise {

// Breaks text into lines of up to 100 columns that start with `prefix`.
inline std::string wrapped(const std::string& paragraph, const std::string& prefix) {
  std::istringstream words(paragraph);
  std::string result;
  std::string line;
  for (std::string word; words >> word;) {
    if (!line.empty() && prefix.size() + line.size() + 1 + word.size() > 100) {
      result += prefix + line + "\n";
      line.clear();
    }
    line += (line.empty() ? "" : " ") + word;
  }
  return result + prefix + line + "\n";
}

}  // namespace stridewise
