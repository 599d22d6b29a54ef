#include "tools/library/file_export.h"

#include <fmt/ranges.h>

#include <algorithm>

namespace kvtrie {

FileExport::FileExport(const ExportSettings& settings, const ModelSpec& model, FileSystem& files,
                       Notices notices)
    : model_(model),
      notices_(std::move(notices)),
      converts_(settings.format || settings.prefix_tokens || settings.streams ||
                settings.transposed || settings.sample),
      slot_{.tokens = settings.prefix_tokens,
            .streams = settings.streams,
            .transposed = settings.transposed,
            .rotation = model.identity().rotation,
            .kv_heads = model.identity().kv_heads,
            .window = model.window()} {
  if (const std::optional<std::string>& format = settings.format) {
    if (std::ranges::count(kExportFormats, *format) == 0) {
      fail(ErrorKind::kInvalidArgument, "the format is one of {}, not '{}'",
           fmt::join(kExportFormats, ", "), *format);
    }
    if (format->starts_with("ggsq")) {
      slot_.version = format->back() - '0';
    } else {
      tensors_ = *format == "hdf5" ? TensorFormat::kHdf5 : TensorFormat::kSafetensors;
    }
  }
  if (settings.prefix_tokens == 0U)
    fail(ErrorKind::kInvalidArgument, "a prefix has 1 token or more");
  if (const uint32_t streams = settings.streams.value_or(1); streams < 1 || streams > kMaxSections)
    fail(ErrorKind::kInvalidArgument, "there are 1 to {} streams, not {}", kMaxSections, streams);
  if (tensors_ && (settings.streams || settings.transposed || settings.sample)) {
    fail(ErrorKind::kInvalidArgument,
         "streams, a transposed V and a server's sample are for slot files, and not for {}",
         *settings.format);
  }
  if (settings.sample) read_sample(*settings.sample, files);
}

void FileExport::read_sample(const std::string& path, FileSystem& files) {
  LlamaReading reading = read_llama_state(*files.open(path, Access::kRead));
  if (!reading.state || reading.state->whole_context) {
    fail(reading.cut_short ? ErrorKind::kCorrupt : ErrorKind::kUnsupported,
         "{} is no slot file that kvtrie can read{}; give one that the server saved", path,
         reading.problem.empty() ? "" : ", as " + reading.problem);
  }
  if (reading.state->body.front().groups.empty() && !slot_.transposed) {
    notices_.warn(fmt::format(
        "{} is of an empty slot, which does not show whether V is transposed; it is left as it is",
        path));
  }
  slot_.sample = std::move(reading.state);
}

void FileExport::write(SessionReader& reader, const Session& session, const OpenSink& open) const {
  const SessionInfo& info = session.info;
  if (info.is_tokens_only())
    fail(ErrorKind::kUnsupported, "'{}' has only its tokens, and no file", info.name);
  if (!converts_) return reader.unpack(session, open(info.source_bytes));
  model_.check_same(info);
  if (tensors_) {
    const CacheView view(reader, session, model_.identity());
    if (!view.doubt().empty()) notices_.warn(fmt::format("'{}': {}", info.name, view.doubt()));
    return export_tensors(reader, view, slot_.tokens, *tensors_, open);
  }
  if (!is_llama_format(info.format) && info.format != kOpaqueFormat) {
    fail(ErrorKind::kUnsupported, Remedy::kConvertToTensors,
         "'{}' is not from llama.cpp, so it can be converted only to plain tensors", info.name);
  }
  convert_slot(reader, StoredState::read(reader, session), slot_, open);
}

}  // namespace kvtrie
