#pragma once

#include "tools/cli/flags/model_flags.h"

namespace kvtrie {

// The flags by which `list`, `copy` and `forget` select conversations.
class SelectionFlags {
 public:
  void declare(Options& options);
  bool is_given() const { return !filter_.is_empty(); }
  bool has_text() const { return filter_.text.has_value(); }

  // `ids` are those of conversations, or the names of sessions. The model must have been loaded.
  ConversationFilter filter(Operands ids, const ModelFlags& model) const;

 private:
  ConversationFilter filter_;
};

// A proxy creates its archive at its first save. Until then, this throws an error that says so.
void refuse_if_nothing_stored(const std::string& archive);

// Returns the selected conversations, and warns of what could not be searched.
std::vector<StoredConversation> select_conversations(Repository& repository,
                                                     const ConversationFilter& filter,
                                                     Context& context);
void warn_of_unsearched(const Conversations& found, Context& context);

}  // namespace kvtrie
