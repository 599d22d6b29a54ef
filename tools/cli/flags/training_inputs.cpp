#include "tools/cli/flags/training_inputs.h"

#include "format/session/verify.h"
#include "tools/cli/paths.h"
#include "tools/formats/text/text_file.h"

namespace kvtrie {
namespace {

namespace fs = std::filesystem;

void add_file(const fs::path& path, const std::string& output, bool has_model,
              TrainingInputs& inputs, Context& context) {
  const std::unique_ptr<File> file = context.files().open(path, Access::kRead);
  const std::optional<FileStatus> taken = context.files().status(output);
  if (taken && taken->is_same_file(file->status()))
    fail(ErrorKind::kInvalidArgument, "{} is both an input and the output", path.string());
  if (file->size() == 0) fail(ErrorKind::kInvalidArgument, "{} is empty", path.string());
  if (has_archive_magic(*file)) return inputs.archives.push_back(path);
  const LlamaReading reading = read_llama_state(*file);
  if (reading.state) return inputs.caches.push_back(path);
  if (reading.cut_short) fail(ErrorKind::kCorrupt, "{} is a truncated cache", path.string());
  if (!reading.problem.empty())
    fail(ErrorKind::kUnsupported, "{} looks like a cache, but {}", path.string(), reading.problem);
  if (const Import import = import_file(*file); import.info.format != "opaque") {
    if (import.layout.sections.empty())
      fail(ErrorKind::kUnsupported, "{} has no K and V to train on", path.string());
    return inputs.caches.push_back(path);
  }
  if (!has_model) {
    fail(ErrorKind::kInvalidArgument, "{} is no cache, and training on text needs --model",
         path.string());
  }
  inputs.texts.emplace_back(path, read_text_file(path));
}

void add_input(const fs::path& path, const std::string& output, bool has_model,
               TrainingInputs& inputs, Context& context) {
  if (std::error_code ignored; !fs::is_directory(path, ignored))
    return add_file(path, output, has_model, inputs, context);
  const std::vector<fs::path> files = files_in(path, context);
  if (files.empty()) fail(ErrorKind::kInvalidArgument, "{} has no files", path.string());
  for (const fs::path& file : files) {
    try {
      add_file(file, output, has_model, inputs, context);
    } catch (const Error& error) {
      if (error.kind() == ErrorKind::kIo || error.kind() == ErrorKind::kInterrupted) throw;
      context.warn(fmt::format("{}; it is left out", error.what()));
    }
  }
}

}  // namespace

TrainingInputs read_training_inputs(Operands operands, const std::string& output, bool has_model,
                                    Context& context) {
  TrainingInputs inputs;
  for (const std::string& operand : operands)
    add_input(operand, output, has_model, inputs, context);
  return inputs;
}

}  // namespace kvtrie
