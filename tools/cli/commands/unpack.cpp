#include <set>

#include "format/os/file_names.h"
#include "format/os/spool.h"
#include "format/session/session_reader.h"
#include "format/session/verify.h"
#include "tools/cli/command.h"
#include "tools/cli/flags/unpack_flags.h"
#include "tools/cli/terminal/text.h"

namespace kvtrie {
namespace {

namespace fs = std::filesystem;

// This is NAME_MAX on the usual file systems.
constexpr size_t kLongestFileName = 255;

struct Output {
  SessionEntry session;
  fs::path path;
};

// Creates folders, and removes again those that stay empty.
class NewFolders {
 public:
  NewFolders() = default;
  NewFolders(const NewFolders&) = delete;
  NewFolders& operator=(const NewFolders&) = delete;
  ~NewFolders() {
    std::error_code ignored;
    for (auto folder = created_.rbegin(); folder != created_.rend(); ++folder)
      fs::remove(*folder, ignored);
  }

  void create(const fs::path& folder) {
    std::error_code error;
    if (fs::create_directory(folder, error)) created_.push_back(folder);
    if (error)
      fail(ErrorKind::kIo, "cannot create the folder {}: {}", folder.string(), error.message());
  }

  void keep() { created_.clear(); }

 private:
  std::vector<fs::path> created_;
};

// Standard output where the environment has only a function for it.
class PrintedStream final : public OutputStream {
 public:
  explicit PrintedStream(Context& context) : context_(context) {}
  void write(ByteView bytes) override { context_.print(text_of(bytes)); }

 private:
  Context& context_;
};

// Returns where the session goes in the folder. Its name comes from the archive, which is
// untrusted, so it may lead through no link.
fs::path path_in(const fs::path& folder, const std::string& name,
                 const std::set<std::string>& all_names) {
  const auto refuse = [&](ErrorKind kind, std::string_view why) {
    fail(kind, "'{}' cannot be unpacked into {}: {}; unpack it alone, with -o FILE",
         printable(name), folder.string(), why);
  };
  if (!is_safe_name(name)) refuse(ErrorKind::kUnsupported, "its name leads elsewhere");
  if (!is_literal_path(name)) refuse(ErrorKind::kUnsupported, "no file can have that name here");
  fs::path inner;
  for (const fs::path& part : fs::path(name)) {
    std::error_code ignored;
    if (part.native().size() > kLongestFileName)
      refuse(ErrorKind::kUnsupported, "its name is too long for a file");
    if (all_names.contains(inner.generic_string()))
      refuse(ErrorKind::kUnsupported, "another session has the name of its folder");
    if (!inner.empty() && fs::is_symlink(folder / inner, ignored))
      refuse(ErrorKind::kIo, "a symbolic link is in the way");
    inner /= part;
  }
  return folder / inner;
}

class Unpack final : public Command {
 public:
  Usage usage() const override {
    return {
        "ARCHIVE [NAME...] -o PATH", 1, SIZE_MAX,
        "With one name, PATH is the file to write, an existing folder, or - for standard "
        "output. With no\n"
        "name or several, PATH is a folder. A file appears only once it is whole and checked.\n"
        "The codecs model and tokens need --model. Of tokens it computes a slot file again.\n"
        "--prefix, --as, --streams, --transpose-v and --for rewrite a cache for another server.",
        "kvtrie unpack chats.kvt monday.bin -o slots/"};
  }

  void declare(Options& options) override {
    options.text("output,o", "PATH", output_, "where to write");
    options.flag("force,f", force_, "overwrite files");
    flags_.declare(options);
  }

  void run(Operands operands, Context& context) override {
    const std::string output = output_.value_or("");
    if (output.empty())
      fail(ErrorKind::kInvalidArgument, "unpack needs -o PATH, a file or folder to write");
    const bool one = operands.size() == 2;
    const bool to_stdout = output == "-" || output == "/dev/stdout";
    if (to_stdout && (!one || context.wants_json()))
      fail(ErrorKind::kInvalidArgument, "-o - takes one name, and no --json");
    if (to_stdout && context.environment().out_is_terminal && !force_) {
      fail(ErrorKind::kInvalidArgument,
           "a cache is binary, and standard output is a terminal; redirect it");
    }
    flags_.load(context);
    Archive& archive = context.read(operands[0]);
    std::error_code ignored;
    if (one && (to_stdout || fs::is_other(output, ignored)))
      return stream(archive, operands[1], output, to_stdout, context);

    const std::vector<SessionEntry> sessions = select_sessions(archive, operands.subspan(1), true);
    const bool to_folder =
        !one || fs::is_directory(output, ignored) || !fs::path(output).has_filename();
    std::set<std::string> names;
    for (const SessionEntry& session : sessions) names.insert(session.name);
    std::vector<Output> outputs;
    for (const SessionEntry& session : sessions) {
      outputs.push_back({.session = session,
                         .path = to_folder
                                     ? path_in(output, session.name, names)
                                     : fs::path(output + session.name.substr(operands[1].size()))});
      check_output(context.files(), archive, outputs.back().path, force_);
    }
    NewFolders folders;
    if (to_folder) folders.create(output);
    takes_all_ = operands.size() == 1;
    context.progress().begin("unpacking", source_bytes_of(archive, sessions));
    write_files(archive, outputs, to_folder ? fs::path(output) : fs::path(), folders, context);
    if (takes_all_ && (archive.health().commits_lost || archive.health().records_lost)) {
      fail(ErrorKind::kCorrupt,
           "{} has lost records, so sessions may be missing; all others were unpacked",
           operands[0]);
    }
    folders.keep();
  }

 private:
  // A session that is damaged, or of another model, does not stop the others.
  void write_files(Archive& archive, const std::vector<Output>& outputs, const fs::path& folder,
                   NewFolders& folders, Context& context) {
    SessionReader reader(archive, context.runtime());
    Json written = Json::array();
    std::vector<std::string> damaged;
    std::string cause;
    std::vector<std::string> without_model;
    std::exception_ptr mismatch;
    uint64_t total_bytes = 0;
    for (const Output& output : outputs) {
      try {
        const Session session = archive.read_session(output.session);
        fs::path parent = folder;
        for (const fs::path& part :
             fs::path(folder.empty() ? "" : output.session.name).parent_path())
          folders.create(parent /= part);
        const std::unique_ptr<File> file = context.files().create(output.path);
        const auto open = [&](uint64_t size) -> Sink& {
          file->allocate(size);
          return *file;
        };
        flags_.write(archive, reader, session, open, context);
        file->set_modified(session.info.modified_ns);
        if (!file->publish(force_)) refuse_existing(output.path);
        total_bytes += file->size();
        written.push_back({{"name", session.info.name},
                           {"path", output.path.string()},
                           {"source_bytes", session.info.source_bytes},
                           {"recomputed", session.info.is_tokens_only()}});
      } catch (const FreedError&) {
        if (!takes_all_) throw;
        context.warn(fmt::format("'{}' was evicted or replaced meanwhile, and is not unpacked",
                                 output.session.name));
      } catch (const Error& error) {
        if (error.kind() == ErrorKind::kModelMismatch) {
          if (!mismatch) mismatch = std::current_exception();
          without_model.push_back(output.session.name);
          continue;
        }
        if (error.kind() != ErrorKind::kCorrupt) throw;
        damaged.push_back(output.session.name);
        cause = error.what();
      }
    }
    context.progress().end();
    if (context.wants_json())
      context.print_json(
          {{"sessions", written}, {"damaged", damaged}, {"without_model", without_model}});
    if (!written.empty() || (damaged.empty() && !mismatch)) {
      context.report(fmt::format("Unpacked {} ({}) to {}", counted(written.size(), "session"),
                                 human_size(total_bytes), output_.value_or("")));
    }
    if (without_model.size() + damaged.size() > 1 && mismatch)
      context.warn(
          fmt::format("for want of their model, not unpacked: {}", list_names(without_model)));
    if (damaged.empty() && mismatch) std::rethrow_exception(mismatch);
    if (!damaged.empty()) {
      fail(ErrorKind::kCorrupt,
           "{} {} damaged ({}); pack the original again to heal it, or run `kvtrie repair`",
           list_names(damaged), damaged.size() == 1 ? "is" : "are", cause);
    }
  }

  // Writes one session to standard output, a device or a named pipe. A block holds some rows of
  // several planes, so the start of a file is complete only when nearly all of it is. The file is
  // therefore put together and checked before any of it is sent.
  void stream(Archive& archive, const std::string& name, const std::string& output, bool to_stdout,
              Context& context) {
    const SessionEntry entry = archive.require_session(name);
    const Session session =
        naming_damage("'" + name + "'", [&] { return archive.read_session(entry); });
    OutputStream* const out = to_stdout ? context.environment().out_stream : nullptr;
    if (const std::unique_ptr<File> file = out != nullptr ? out->as_empty_file() : nullptr) {
      decode_in_place(archive, session, *file, context);
      return out->skip_to_end();
    }
    std::optional<Spool> spool;
    const auto open = [&](uint64_t size) -> Sink& { return spool.emplace(size, context.files()); };
    decode(archive, session, open, context);
    std::unique_ptr<OutputStream> own;
    if (out == nullptr)
      own = to_stdout ? std::make_unique<PrintedStream>(context) : open_output_stream(output);
    spool->send(own ? *own : *out, [&] { context.progress().check_cancelled(); });
  }

  // Standard output that is redirected to an empty file needs no spool. After an error it is empty
  // again.
  void decode_in_place(Archive& archive, const Session& session, File& file, Context& context) {
    const auto open = [&](uint64_t size) -> Sink& {
      file.allocate(size);
      return file;
    };
    try {
      decode(archive, session, open, context);
    } catch (...) {
      file.truncate(0);
      throw;
    }
  }

  void decode(Archive& archive, const Session& session, const OpenSink& open, Context& context) {
    context.progress().begin("unpacking", session.info.source_bytes);
    SessionReader reader(archive, context.runtime());
    naming_damage("'" + session.info.name + "'",
                  [&] { flags_.write(archive, reader, session, open, context); });
    context.progress().end();
  }

  std::optional<std::string> output_;
  bool force_ = false;
  bool takes_all_ = false;
  UnpackFlags flags_;
};

}  // namespace

std::unique_ptr<Command> make_unpack() { return std::make_unique<Unpack>(); }

}  // namespace kvtrie
