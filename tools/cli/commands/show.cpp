#include "tools/cli/flags/selection_flags.h"
#include "tools/cli/report/conversation_report.h"
#include "tools/cli/terminal/text.h"
#include "tools/library/session_texts.h"

namespace kvtrie {
namespace {

class Show final : public Command {
 public:
  Usage usage() const override {
    return {"ARCHIVE ID_OR_NAME", 2, 2,
            "Prints the text as the model saw it, with the marks of its chat template. An id, or "
            "its first four\n"
            "digits, gives a conversation as it was left. If prompts have missed it, notes say "
            "where.",
            "kvtrie show chats.kvt 3f9a"};
  }

  void declare(Options& options) override { model_.declare_reader(options); }

  void run(Operands operands, Context& context) override {
    model_.load(context);
    retry_if_freed([&] { show(operands, context); });
  }

 private:
  void show(Operands operands, Context& context) const {
    Archive& archive = context.read(operands[0]);
    const ConversationFilter filter = SelectionFlags().filter(operands.subspan(1), model_);
    std::vector<std::string> sessions{operands[1]};
    std::string name = operands[1];
    if (!archive.find_session(name)) {
      const StoredConversation conversation =
          find_conversations(archive, context.runtime(),
                             measure_footprint(archive, archive.sessions()), filter)
              .selected.at(0);
      sessions = conversation.sessions;
      name = conversation.latest;
    }
    SessionTexts texts(archive, context.runtime(), filter.reader);
    const std::optional<Transcript> transcript = texts.read(name);
    if (!transcript) refuse_without_text(archive.read_info(archive.require_session(name)));

    const std::string_view text = transcript->text();
    if (!context.wants_json())
      context.print(printable(text, true) + (text.ends_with('\n') ? "" : "\n"));
    Json misses = Json::array();
    for (const Miss& miss : ServingRecord::read(archive).misses) {
      if (std::ranges::count(sessions, miss.session) == 0) continue;
      const std::string quotation = texts.quote(miss);
      misses.emplace_back(json_of(miss))["text"] = quotation;
      if (!context.wants_json())
        context.note(fmt::format("a prompt missed at \"{}\": {}", quotation, miss.reason));
    }
    if (context.wants_json())
      context.print_json({{"session", name}, {"text", text}, {"misses", misses}});
  }

  [[noreturn]] void refuse_without_text(const SessionInfo& info) const {
    if (!info.tokens || !info.has_tokens_in_trie())
      fail(ErrorKind::kUnsupported, "'{}' has no list of tokens to read its text from", info.name);
    if (!model_.is_given())
      fail(ErrorKind::kInvalidArgument, Remedy::kGiveModel,
           "the archive lacks the vocabulary of the model that '{}' belongs to", info.name);
    if (info.identity.is_known() && info.identity.weights != model_.spec().identity().weights)
      model_.spec().check_same(info);
    fail(ErrorKind::kUnsupported, "{} has no vocabulary that can be read",
         model_.settings().path.value_or(""));
  }

  ModelFlags model_;
};

}  // namespace

std::unique_ptr<Command> make_show() { return std::make_unique<Show>(); }

}  // namespace kvtrie
