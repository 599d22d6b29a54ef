// llama.cpp saves a server's slot as `ggsq` and a whole context as `ggsn`. llama_state.h reads such
// a file, stored_state.h understands one that is in an archive, and llama_restore.h writes it again
// for the build of llama.cpp that is to load it.

#include "format/records/row_io.h"
#include "tools/formats/cache_format.h"
#include "tools/formats/gguf/model_fit.h"
#include "tools/formats/llama/stored_state.h"

namespace kvtrie {
namespace {

Import import_llama(const Source& file, LlamaState&& read) {
  Import result;
  const LlamaState& state = result.llama.emplace(std::move(read));
  result.layout = layout_of(state, file.size());
  result.tokens = gather_tokens(file, result.layout);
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

class LlamaFormat final : public CacheFormat {
 public:
  bool has_name(std::string_view name) const override { return is_llama_format(name); }

  std::optional<Import> import(const Source& file) const override {
    LlamaReading reading = read_llama_state(file);
    if (reading.state) return import_llama(file, std::move(*reading.state));
    if (reading.cut_short) {
      Import result = Import::opaque(file, "is a truncated llama.cpp cache");
      result.info.cut_short = true;
      result.warning += "; it cannot be resumed";
      return result;
    }
    if (reading.problem.empty()) return std::nullopt;
    return Import::opaque(file, "looks like a llama.cpp cache, but " + reading.problem);
  }

  uint32_t restorable_tokens(SessionReader& reader, const Session& session, uint32_t wanted,
                             uint32_t window) const override {
    return StoredState::read(reader, session).restorable(wanted, window);
  }

  uint32_t servable_tokens(SessionReader& reader, const Session& session,
                           uint32_t wanted) const override {
    return StoredState::read_for_server(reader, session).restorable(wanted, 0);
  }

  std::string misfit(const GgufModel& model, const Import& import) const override {
    return kvtrie::misfit(model, *import.llama);
  }

  std::string misfit(const GgufModel& model, SessionReader& reader,
                     const Session& session) const override {
    const std::optional<LlamaState> state = read_stored_layout(reader, session);
    return state ? kvtrie::misfit(model, *state) : std::string();
  }
};

}  // namespace

const CacheFormat& llama_format() {
  static const LlamaFormat format;
  return format;
}

}  // namespace kvtrie
