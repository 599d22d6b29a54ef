#include "tools/cli/flags/pack_inputs.h"

#include <algorithm>
#include <set>

#include "tools/cli/paths.h"
#include "tools/formats/text/token_list.h"

namespace kvtrie {
namespace {

namespace fs = std::filesystem;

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
      add_with_sidecars(file,
                        (name ? *name + "/" : "") + file.lexically_relative(path).generic_string());
    }
  }

  void add(const ManifestEntry& entry, const fs::path& path) {
    const std::string name = entry.name.value_or(fs::path(entry.file).filename().string());
    add_with_sidecars(path, name);
    NewSession& input = inputs_[by_name_.at(name)];
    input.tokens = entry.tokens;
    input.labels = entry.labels;
  }

  std::vector<NewSession> take() { return std::move(inputs_); }

 private:
  bool is_archive(const std::optional<FileStatus>& status) const {
    return archive_ && status && status->is_same_file(*archive_);
  }

  void add_with_sidecars(const fs::path& path, const std::string& name) {
    add_file(path, name, "");
    for (const std::string_view suffix : kSidecarSuffixes) {
      const fs::path sidecar = path.string() + std::string(suffix);
      std::error_code ignored;
      if (fs::is_regular_file(sidecar, ignored) && fs::file_size(sidecar, ignored) != 0 &&
          !is_archive(context_.files().status(sidecar))) {
        add_file(sidecar, name + std::string(suffix), name);
      }
    }
  }

  void add_file(const fs::path& path, const std::string& name, const std::string& sidecar_of) {
    const FileStatus status = context_.files().open(path, Access::kRead)->status();
    if (is_archive(status)) refuse_own_archive(path);
    if (status.size_bytes == 0) refuse_empty(path.string());
    check_new_name(name);
    const auto [place, is_new] = by_name_.try_emplace(name, inputs_.size());
    if (is_new)
      return inputs_.push_back(
          {.name = name, .path = path, .status = status, .sidecar_of = sidecar_of});
    NewSession& other = inputs_[place->second];
    if (!other.status->is_same_file(status)) {
      fail(ErrorKind::kInvalidArgument,
           "{} and {} would both be named '{}'; pack their folder, or each with a --name",
           other.path.string(), path.string(), name);
    }
    if (!sidecar_of.empty()) other.sidecar_of = sidecar_of;
  }

  Context& context_;
  std::optional<FileStatus> archive_;
  std::vector<NewSession> inputs_;
  std::map<std::string, size_t> by_name_;
};

using FileId = std::pair<uint64_t, uint64_t>;

FileId id_of(const FileStatus& status) { return {status.device, status.inode}; }

// The manifest's files, and then the other inputs. It may name a file as it is named among those.
std::vector<NewSession> with_manifest(const fs::path& manifest,
                                      const std::vector<NewSession>& given, InputList list,
                                      Context& context) {
  std::map<std::string, fs::path> by_name;
  std::map<FileId, std::string> names;
  for (const NewSession& input : given) {
    by_name[input.name] = input.path;
    names[id_of(*input.status)] = input.name;
  }
  std::set<FileId> listed;
  if (const std::optional<FileStatus> own = context.files().status(manifest))
    listed.insert(id_of(*own));
  for (ManifestEntry& entry : read_manifest(manifest)) {
    fs::path path =
        by_name.contains(entry.file) ? by_name[entry.file] : manifest.parent_path() / entry.file;
    if (!context.files().status(path)) path = entry.file;
    const std::optional<FileStatus> status = context.files().status(path);
    if (!status)
      fail(ErrorKind::kIo, "line {} of {} names {}, which does not exist", entry.line,
           manifest.string(), entry.file);
    listed.insert(id_of(*status));
    if (!entry.name && names.contains(id_of(*status))) entry.name = names[id_of(*status)];
    list.add(entry, path);
  }
  for (const NewSession& input : given) {
    if (!listed.contains(id_of(*input.status)) && input.sidecar_of.empty())
      list.add(input.path, input.name);
  }
  return list.take();
}

}  // namespace

void InputFlags::declare(Options& options) {
  options.text("name", "NAME", name_,
               "the session's name; for a folder, what its sessions' names begin with");
  options.text("tokens", "FILE", tokens_,
               "the token ids of a file that has none: JSON, .npy, or numbers as text");
  options.text(
      "manifest", "FILE", manifest_,
      R"(JSON lines of {"file", "name", "tokens", "meta"}, for many files; it may stand for INPUT)");
}

std::vector<NewSession> InputFlags::find(const std::string& archive, Operands paths,
                                         Context& context) const {
  if (paths.empty() && !manifest_)
    fail(ErrorKind::kInvalidArgument, "usage: kvtrie pack ARCHIVE INPUT...; --help tells more");
  if (name_ && paths.size() != 1)
    fail(ErrorKind::kInvalidArgument, "--name takes one input; pack the others separately");
  InputList list(context, archive);
  for (const std::string& path : paths) list.add(path, name_);
  std::vector<NewSession> inputs = list.take();
  if (tokens_ && (manifest_ || inputs.size() != 1))
    fail(ErrorKind::kInvalidArgument,
         "--tokens is for one file; for several, give their tokens in a --manifest");
  if (tokens_) inputs.front().tokens = read_token_list(*tokens_);
  return manifest_ ? with_manifest(*manifest_, inputs, InputList(context, archive), context)
                   : inputs;
}

}  // namespace kvtrie
