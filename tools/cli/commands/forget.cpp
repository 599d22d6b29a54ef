#include "tools/cli/flags/selection_flags.h"
#include "tools/cli/report/conversation_report.h"
#include "tools/library/session_texts.h"
#include "tools/serve/proxy_files.h"
#include "tools/serve/training/training_progress.h"

namespace kvtrie {
namespace {

// Returns a sentence for each place in which the text may still be.
std::vector<std::string> remains_of(const ForgetReport& report, std::span<const Cleared> answers) {
  std::vector<std::string> lines;
  if (std::ranges::count(answers, Cleared::kFailed) != 0)
    lines.emplace_back("a server could not be cleared, as its proxy's log explains; restart it");
  if (std::ranges::count(answers, Cleared::kSlotsErased) != 0) {
    lines.emplace_back(
        "the slots of a server behind --upstream were erased, but its own cache in memory may "
        "keep the text until it is restarted");
  } else if (report.has_upstreams) {
    lines.emplace_back(
        "a server that was used with --upstream may keep the text in its memory until it is "
        "restarted");
  }
  for (const std::string& model : report.profiled_models) {
    lines.push_back(fmt::format(
        "the profile of {} stays; it has no text, but may have statistics of this one", model));
  }
  return lines;
}

// Returns the start of the user's first message in each conversation, unless that is commonplace.
std::set<std::string> openings_of(Repository& repository,
                                  std::span<const StoredConversation> conversations) {
  constexpr size_t kFewestBytes = 60;
  constexpr size_t kMostBytes = 200;
  SessionTexts texts(repository.read(), repository.runtime());
  std::set<std::string> openings;
  for (const StoredConversation& conversation : conversations) {
    const std::optional<Transcript> text = texts.read(conversation.latest);
    if (!text || text->first_user_message() == text->messages().size()) continue;
    const std::string_view words = text->words(text->first_user_message());
    if (words.size() >= kFewestBytes)
      openings.emplace(words.substr(0, std::min(kMostBytes, words.size() / 2)));
  }
  return openings;
}

// An edit may have become a conversation of its own, which an id does not reach.
void tell_of_copies(Repository& repository, const std::set<std::string>& openings,
                    std::vector<std::string>& remains) {
  std::set<std::string> ids;
  for (const std::string& opening : openings) {
    for (const StoredConversation& other : repository.conversations({.text = opening}).selected)
      ids.insert(other.id);
  }
  if (ids.empty()) return;
  remains.push_back(
      fmt::format("its first words are also in {}, which may be an edit of it; --grep takes every "
                  "conversation with a text",
                  list_names({ids.begin(), ids.end()})));
}

class Forget final : public Command {
 public:
  Usage usage() const override {
    return {"ARCHIVE [ID...]", 1, SIZE_MAX,
            "Removes the conversations for which all that is given holds, and erases every byte "
            "that no other\n"
            "needs. A session's name stands for its whole conversation. Any `serve` of the archive "
            "first stores\n"
            "what its server holds, and then starts that again, or erases the slots of an "
            "--upstream.",
            "kvtrie forget chats.kvt --grep 'tax return' --dry-run"};
  }

  void declare(Options& options) override {
    selection_.declare(options);
    options.flag("dry-run", dry_run_, "show which conversations, and change nothing");
    model_.declare_reader(options);
  }

  void run(Operands operands, Context& context) override {
    if (operands.size() == 1 && !selection_.is_given())
      fail(ErrorKind::kInvalidArgument,
           "nothing was forgotten; give an id, --grep, --older-than or --of-model");
    if (model_.is_given() && !selection_.has_text())
      fail(ErrorKind::kInvalidArgument,
           "--model only reads the text for --grep; --of-model selects a model's conversations");
    model_.load(context);
    ConversationFilter filter = selection_.filter(operands.subspan(1), model_);
    Repository& repository = context.open(operands[0]);
    if (dry_run_ || !filter.ids.empty()) refuse_if_nothing_stored(operands[0]);
    if (dry_run_) return print({.forgotten = repository.conversations(filter)}, {}, context);

    // A server may hold a text that is not stored yet. But no server is disturbed for a wrong id,
    // or for an age that nothing has reached.
    std::set<std::string> openings;
    if (!filter.ids.empty() || filter.unused_since_s) {
      Conversations stored = repository.conversations(filter);
      if (stored.selected.empty() && !filter.text)
        return print({.forgotten = std::move(stored)}, {}, context);
      if (!filter.ids.empty())
        openings = retry_if_freed([&] { return openings_of(repository, stored.selected); });
      // What the proxies are about to store may take the place of sessions, or change an id.
      if (!filter.ids.empty())
        std::ranges::copy(session_names(stored.selected), std::back_inserter(filter.ids));
      filter.skips_missing = true;
    }
    ClearingOrder order(repository.path());
    if (order.proxies() != 0)
      context.note(
          "waiting for `serve` to finish its replies, store its slots and clear its server; new "
          "requests wait meanwhile");
    const std::vector<Cleared> answers = order.wait([&] {
      if (context.is_interrupted())
        fail(ErrorKind::kInterrupted, "interrupted, so nothing was forgotten");
    });
    TrainingProgress::clear_all(repository.path());
    const ForgetReport report =
        repository.exists() || order.proxies() == 0 ? repository.forget(filter) : ForgetReport();
    std::vector<std::string> remains = remains_of(report, answers);
    tell_of_copies(repository, openings, remains);
    print(report, remains, context);
    if (std::ranges::count(answers, Cleared::kFailed) != 0)
      fail(ErrorKind::kIo, "the archive has forgotten it, but not every server has");
  }

 private:
  void print(const ForgetReport& report, const std::vector<std::string>& remains,
             Context& context) const {
    const std::vector<StoredConversation>& selected = report.forgotten.selected;
    const uint64_t freed_bytes =
        report.bytes_before - std::min(report.bytes_before, report.bytes_after);
    warn_of_unsearched(report.forgotten, context);
    if (context.wants_json()) {
      return context.print_json({{"conversations", json_of(selected)},
                                 {"bytes_freed", freed_bytes},
                                 {"unsearched_sessions", report.forgotten.unsearched},
                                 {"remains", remains},
                                 {"dry_run", dry_run_}});
    }
    if (dry_run_ || !context.is_quiet()) context.print(conversation_table(selected));
    const std::string count = fmt::format("{} ({})", counted(selected.size(), "conversation"),
                                          counted(session_names(selected).size(), "session"));
    context.report(selected.empty() ? "No conversation matches"
                   : dry_run_
                       ? "Would forget " + count
                       : fmt::format("Forgot {}, which freed {}", count, human_size(freed_bytes)));
    for (const std::string& line : remains) context.warn(line);
  }

  SelectionFlags selection_;
  bool dry_run_ = false;
  ModelFlags model_;
};

}  // namespace

std::unique_ptr<Command> make_forget() { return std::make_unique<Forget>(); }

}  // namespace kvtrie
