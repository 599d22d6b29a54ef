#include "tools/formats/cache_format.h"

#include <algorithm>

#include "tools/formats/gguf/model_fit.h"

namespace kvtrie {

// A cache can be cut short unless it has a recurrent state, or a window that has moved on.
uint32_t CacheFormat::restorable_tokens(SessionReader& /*reader*/, const Session& session,
                                        uint32_t wanted, uint32_t /*window*/) const {
  if (wanted == session.info.tokens) return wanted;
  const CacheLayout& layout = session.layout;
  const auto begins_at_start = [](const Section& section) { return section.first_position == 0; };
  const auto is_state = [](const Array& array) { return is_float(array.type); };
  const bool rewinds = layout.sections.size() > 1 &&
                       std::ranges::all_of(layout.sections, begins_at_start) &&
                       std::ranges::none_of(layout.arrays, is_state);
  return rewinds ? wanted : 0;
}

std::string CacheFormat::misfit(const GgufModel& model, const Import& import) const {
  return kvtrie::misfit(model, import.layout);
}

std::string CacheFormat::misfit(const GgufModel& model, SessionReader& /*reader*/,
                                const Session& session) const {
  return kvtrie::misfit(model, session.layout);
}

}  // namespace kvtrie
