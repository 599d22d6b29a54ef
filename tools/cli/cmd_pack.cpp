#include <algorithm>
#include <map>

#include "tools/cli/measured_commit.h"
#include "tools/cli/names.h"
#include "tools/cli/pack_report.h"
#include "tools/interchange/importer.h"

namespace kvtrie {
namespace {

namespace fs = std::filesystem;

struct Input {
  fs::path path;
  std::string name;
  std::string sidecar_of;
  FileStatus status;
};

[[noreturn]] void refuse_changed(const fs::path& path, std::string_view outcome) {
  fail(ErrorKind::kIo, "{} changed while it was being packed, so {}; try again once it is written",
       path.string(), outcome);
}

// Finds and checks every input before anything is written.
class InputList {
 public:
  InputList(Context& context, const std::string& archive)
      : context_(context), archive_(context.files().status(archive)) {}

  void add(const fs::path& path, const std::optional<std::string>& name) {
    std::error_code ignored;
    if (!fs::is_directory(path, ignored))
      return add_with_sidecars(path, name.value_or(path.filename().string()));
    std::vector<fs::path> files = files_in(path, context_);
    std::erase_if(files,
                  [&](const fs::path& file) { return is_archive(context_.files().status(file)); });
    if (files.empty()) fail(ErrorKind::kInvalidArgument, "{} has no files to pack", path.string());
    for (const fs::path& file : files) {
      add_with_sidecars(file, (name ? *name + "/" : "") + file.lexically_relative(path).string());
    }
  }

  std::vector<Input> take() { return std::move(inputs_); }

 private:
  bool is_archive(const std::optional<FileStatus>& status) const {
    return archive_ && status && status->is_same_file(*archive_);
  }

  void add_with_sidecars(const fs::path& path, const std::string& name) {
    add_file(path, name, "");
    for (const std::string_view suffix : kSidecarSuffixes) {
      const fs::path sidecar = path.native() + std::string(suffix);
      std::error_code ignored;
      if (fs::is_regular_file(sidecar, ignored) && fs::file_size(sidecar, ignored) != 0 &&
          !is_archive(context_.files().status(sidecar))) {
        add_file(sidecar, name + std::string(suffix), name);
      }
    }
  }

  void add_file(const fs::path& path, const std::string& name, const std::string& sidecar_of) {
    const FileStatus status = context_.files().open(path, Access::kRead)->status();
    if (is_archive(status))
      fail(ErrorKind::kInvalidArgument, "{} is the archive itself, and cannot be packed into it",
           path.string());
    if (status.size_bytes == 0)
      fail(ErrorKind::kCorrupt, "{} is empty; the save that wrote it failed, so save it again",
           path.string());
    check_new_name(name);
    const auto [place, is_new] = by_name_.try_emplace(name, inputs_.size());
    if (is_new)
      return inputs_.push_back(
          {.path = path, .name = name, .sidecar_of = sidecar_of, .status = status});
    Input& other = inputs_[place->second];
    if (!other.status.is_same_file(status)) {
      fail(ErrorKind::kInvalidArgument,
           "{} and {} would both be named '{}'; pack their folder, or each with a --name",
           other.path.string(), path.string(), name);
    }
    if (!sidecar_of.empty()) other.sidecar_of = sidecar_of;
  }

  Context& context_;
  std::optional<FileStatus> archive_;
  std::vector<Input> inputs_;
  std::map<std::string, size_t> by_name_;
};

class Pack final : public Command {
 public:
  Usage usage() const override {
    return {
        "ARCHIVE INPUT...", 2, SIZE_MAX,
        "Adds files, or the files in a folder, as sessions, and creates the archive if need be. A "
        "session\n"
        "is named after its file, or its path inside the folder. Either all are added or none is.\n"
        "Packing the same bytes again adds nothing, but heals any damage to them.",
        "kvtrie pack chats.kvt slots/ --model model.gguf"};
  }

  void declare(Options& options) override {
    options.text("name", "NAME", name_,
                 "the session's name; for a folder, what its sessions' names begin with");
    options.flag("remove-source", remove_source_,
                 "delete each input once it is committed and verified");
    options.flag("no-measure", no_measure_,
                 "do not run --model to measure what the lossy codec did");
    run_.declare_storing(options);
  }

  void run(Operands operands, Context& context) override {
    if (name_ && operands.size() > 2)
      fail(ErrorKind::kInvalidArgument, "--name takes one input; pack the others separately");
    InputList list(context, operands[0]);
    for (const std::string& path : operands.subspan(1)) list.add(path, name_);
    const std::vector<Input> inputs = list.take();
    run_.identify_model(context, false);
    uint64_t total_bytes = 0;
    for (const Input& input : inputs) total_bytes += input.status.size_bytes;

    ArchiveWriter& archive = context.write(operands[0], true);
    std::vector<PackResult> results;
    PackJob job{.count = inputs.size(),
                .total_bytes = total_bytes,
                .pack = [&](size_t i, SessionWriter& writer) {
                  if (i == 0) warnings_.clear();
                  return pack(inputs[i], archive, writer, context);
                }};
    if (model_.model() && !no_measure_)
      job.open = [&](size_t i) { return context.files().open(inputs[i].path, Access::kRead); };
    const uint64_t bytes_added = commit_measured(run_, archive, job, results, context);
    for (const std::string& warning : warnings_) context.warn(warning);
    if (remove_source_) remove_sources(inputs, total_bytes, archive, context);
    for (const PackResult& result : results) report_session(context, result);
    report_totals(context, results, bytes_added);
    note_codecs(context, store_.coding, results);
  }

 private:
  PackResult pack(const Input& input, ArchiveWriter& archive, SessionWriter& writer,
                  Context& context) {
    const std::unique_ptr<File> file = context.files().open(input.path, Access::kRead);
    const auto check_unchanged = [&] {
      const std::optional<FileStatus> now = context.files().status(input.path);
      if (file->status() != input.status || now != input.status)
        refuse_changed(input.path, "nothing was stored");
    };
    Import import = import_file(*file);
    check_unchanged();
    if (import.llama) {
      model_.check_fit(*import.llama, input.path.string());
      std::vector<Token> tokens(import.llama->tokens);
      file->read(import.llama->tokens_offset, writable_bytes_of(tokens));
      model_.check_tokens(tokens, input.path.string());
    }
    SessionInfo& info = import.info;
    info.name = input.name;
    info.modified_ns = input.status.modified_ns;
    info.stored_s = now_s();
    info.labels = store_.labels;
    model_.apply_to(info.identity);
    store_.coding.check_fit(info.identity, import.layout, input.path.string());
    if (!input.sidecar_of.empty()) {
      info.labels[kSidecarLabel] = input.sidecar_of;
    } else if (!import.warning.empty()) {
      warnings_.push_back(fmt::format("{} {}", input.path.string(), import.warning));
    }
    PackResult result =
        writer.pack(*file, std::move(import.layout), std::move(info), store_.replace);
    check_unchanged();
    // The old save's sidecars would be wrong beside the new one. Its own are packed after it.
    for (const SessionEntry& stale : sidecars_of(archive, input.name)) {
      if (!result.was_present && store_.replace &&
          !context.files().status(input.path.native() + stale.name.substr(input.name.size()))) {
        writer.remove(stale.name);
      }
    }
    return result;
  }

  // Each committed session is decoded and compared with its source first.
  static void remove_sources(const std::vector<Input>& inputs, uint64_t total_bytes,
                             ArchiveWriter& archive, Context& context) {
    context.progress().begin("verifying", total_bytes);
    SessionReader reader(archive, context.workers());
    for (const Input& input : inputs) {
      const std::unique_ptr<File> file = context.files().open(input.path, Access::kRead);
      const FileStatus before = file->status();
      if (!reader.equals(archive.read_session(archive.require_session(input.name)), *file) ||
          context.files().status(input.path) != before) {
        refuse_changed(input.path, "it was not removed");
      }
      context.files().remove(input.path);
    }
    context.progress().end();
  }

  std::optional<std::string> name_;
  bool remove_source_ = false;
  bool no_measure_ = false;
  EngineRun run_;
  const StoreFlags& store_ = run_.store_flags();
  const ModelFlags& model_ = run_.model();
  std::vector<std::string> warnings_;
};

}  // namespace

std::unique_ptr<Command> make_pack() { return std::make_unique<Pack>(); }

}  // namespace kvtrie
