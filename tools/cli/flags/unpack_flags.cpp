#include "tools/cli/flags/unpack_flags.h"

#include "format/session/verify.h"
#include "tools/cli/names.h"
#include "tools/formats/cache_format.h"

namespace kvtrie {

void UnpackFlags::declare(Options& options) {
  options.number("prefix", conversion_.tokens, 1U, kMaxRows, "only the first N tokens");
  options.choice(
      "as", {"safetensors", "hdf5", "ggsq2", "ggsq3", "ggsq4"},
      [this](size_t i) {
        if (i < 2) format_ = static_cast<TensorFormat>(i);
        if (i >= 2) conversion_.version = static_cast<uint32_t>(i);
      },
      "write plain tensors of heads x tokens x channels, or a slot file of that version");
  options.number("streams", conversion_.streams, 1U, uint32_t{kMaxSections},
                 "for a server with -np N, or with 1 for a unified cache");
  options.choice(
      "transpose-v", {"off", "on"}, [this](size_t i) { conversion_.transposed = i == 1; },
      "on is for a server without flash attention");
  options.text("for", "FILE", sample_,
               "take the version, streams and layout from any slot file that the server wrote");
  run_.declare_engine(options);
}

void UnpackFlags::load(Context& context) {
  if (format_ && (conversion_.streams || conversion_.transposed || sample_))
    fail(ErrorKind::kInvalidArgument,
         "--streams, --transpose-v and --for are for slot files; leave them out, or --as");
  run_.identify_model(context, false);
  conversion_.rotation = run_.identity().rotation;
  conversion_.kv_heads = run_.identity().kv_heads;
  conversion_.window = run_.model().window();
  if (!sample_) return;
  LlamaReading reading = read_llama_state(*context.files().open(*sample_, Access::kRead));
  if (!reading.state || reading.state->whole_context) {
    fail(reading.cut_short ? ErrorKind::kCorrupt : ErrorKind::kUnsupported,
         "{} is no slot file that kvtrie can read{}; give --for one that the server saved",
         *sample_, reading.problem.empty() ? "" : ", as " + reading.problem);
  }
  if (reading.state->body.front().groups.empty() && !conversion_.transposed)
    context.warn(fmt::format(
        "{} is of an empty slot, which does not show whether V is transposed; it is left as it is",
        *sample_));
  conversion_.sample = std::move(reading.state);
}

bool UnpackFlags::converts() const {
  return format_ || conversion_.tokens || conversion_.version || conversion_.streams ||
         conversion_.transposed || sample_;
}

void UnpackFlags::write(Archive& archive, SessionReader& reader, const Session& session,
                        const OpenSink& open, Context& context) {
  refuse_if_it_needs_model(context.runtime(), session.info);
  if (session.info.is_tokens_only()) return recompute(archive, session.info.name, open, context);
  if (converts()) return convert(reader, session, open, context);
  reader.unpack(session, open(session.info.source_bytes));
}

void UnpackFlags::convert(SessionReader& reader, const Session& session, const OpenSink& open,
                          Context& context) const {
  run_.model().check_same(session.info);
  if (!format_ && !is_llama_format(session.info.format) && session.info.format != "opaque") {
    fail(ErrorKind::kUnsupported,
         "'{}' is not from llama.cpp, so it can be converted only --as safetensors or hdf5",
         session.info.name);
  }
  if (!format_) return convert_slot(reader, StoredState::read(reader, session), conversion_, open);
  const CacheView view(reader, session, run_.identity());
  if (!view.doubt().empty()) context.warn(fmt::format("'{}': {}", session.info.name, view.doubt()));
  export_tensors(reader, view, conversion_.tokens, *format_, open);
}

void UnpackFlags::recompute(Archive& archive, const std::string& name, const OpenSink& open,
                            Context& context) {
  StoredState stored = run_.read_named(archive, name, context);
  stored.tokens.resize(
      std::min<size_t>(stored.tokens.size(), conversion_.tokens.value_or(kMaxRows)));
  run_.compute(stored, false, context);
  const ByteView bytes = run_.conversation().save();
  warn_recomputed(context, name);
  if (!converts()) return open(bytes.size()).write(0, bytes);
  // Conversions read from an archive.
  const MemorySource file(bytes);
  Import import = import_file(file);
  import.info.name = name;
  import.info.identity = run_.identity();
  import.info.identity.rotation = run_.conversation().rotation();
  const std::unique_ptr<ArchiveWriter> scratch = context.draft(scratch_path());
  scratch->transact([&] {
    SessionWriter(*scratch, context.runtime(), {.level = 1})
        .pack(file, import.layout, import.info, true);
  });
  SessionReader reader(*scratch, context.runtime());
  convert(reader, scratch->read_session(scratch->require_session(name)), open, context);
}

}  // namespace kvtrie
