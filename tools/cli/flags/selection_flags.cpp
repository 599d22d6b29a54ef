#include "tools/cli/flags/selection_flags.h"

#include "tools/cli/terminal/text.h"
#include "tools/serve/proxy_files.h"

namespace kvtrie {
namespace {

// A variable that a script has left unset must not select everything.
Options::Setter filled_text(std::string_view flag, std::optional<std::string>& target) {
  return [flag, &target](const std::string& word) {
    if (word.empty()) fail(ErrorKind::kInvalidArgument, "{} needs some text", flag);
    target = word;
  };
}

}  // namespace

void SelectionFlags::declare(Options& options) {
  options.value("grep", "TEXT", filled_text("--grep", filter_.text),
                "only conversations that have this text, whatever its case and spacing");
  options.value(
      "older-than", "AGE",
      [this](const std::string& word) {
        filter_.unused_since_s = now_s() - parse_age(word, "--older-than");
      },
      "only those that have not been used for so long, such as 12h or 7d");
  options.value("of-model", "NAME", filled_text("--of-model", filter_.model),
                "only those of the model with this name, or in the file of this name");
}

ConversationFilter SelectionFlags::filter(Operands ids, const ModelFlags& model) const {
  ConversationFilter filter = filter_;
  filter.ids.assign(ids.begin(), ids.end());
  if (model.is_given()) filter.reader = &model.spec();
  return filter;
}

void refuse_if_nothing_stored(const std::string& archive) {
  std::error_code ignored;
  if (!std::filesystem::exists(archive, ignored) &&
      std::filesystem::exists(serving_folder(archive), ignored))
    fail(ErrorKind::kIo,
         "nothing is stored in {} yet; `serve` saves a chat once it has been idle for some seconds",
         archive);
}

std::vector<StoredConversation> select_conversations(Repository& repository,
                                                     const ConversationFilter& filter,
                                                     Context& context) {
  Conversations found = repository.conversations(filter);
  warn_of_unsearched(found, context);
  return std::move(found.selected);
}

void warn_of_unsearched(const Conversations& found, Context& context) {
  if (found.unsearched == 0) return;
  context.warn(fmt::format(
      "{} could not be searched, for want of tokens or of a vocabulary; --model gives the latter",
      counted(found.unsearched, "session")));
}

}  // namespace kvtrie
