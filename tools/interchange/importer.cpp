#include "tools/interchange/importer.h"

namespace kvtrie {

Import import_file(const Source& file) {
  LlamaReading reading = read_llama_state(file);
  Import result;
  if (!reading.state) {
    result.layout = opaque_layout(file.size());
    result.info.format = "opaque";
    result.info.cut_short = reading.cut_short;
    if (reading.cut_short) {
      result.warning =
          "is a truncated llama.cpp cache, so pack stores it as opaque bytes; it cannot be resumed";
    } else if (reading.problem.empty()) {
      result.warning = "is in no format that kvtrie knows, so pack stores it as opaque bytes";
    } else {
      result.warning =
          fmt::format("looks like a llama.cpp cache, but {}, so pack stores it as opaque bytes",
                      reading.problem);
    }
    return result;
  }
  const LlamaState& state = result.llama.emplace(std::move(*reading.state));
  result.layout = layout_of(state, file.size());
  result.info.format = state.format();
  result.info.identity.rotation = state.rotation();
  const std::vector<Section>& sections = result.layout.sections;
  if (sections.size() > 1 && !sections[1].sliding && sections[1].order.size() > 1)
    result.info.origin = Origin::kShifted;
  if (state.tail_bytes != 0) {
    result.warning = fmt::format(
        "ends in {} bytes of no known meaning, which are kept as opaque bytes", state.tail_bytes);
  }
  return result;
}

}  // namespace kvtrie
