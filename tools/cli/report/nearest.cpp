#include "tools/cli/report/nearest.h"

#include <algorithm>

#include "format/session/session_reader.h"
#include "tools/cli/terminal/json.h"
#include "tools/cli/terminal/text.h"

namespace kvtrie {
namespace {

struct NearSession {
  std::string name;
  size_t tokens = 0;
  std::optional<double> bits;
};

std::vector<NearSession> neighbours_of(Archive& archive, const Session& session, Context& context) {
  SessionReader reader(archive, context.runtime());
  const std::vector<Token> tokens = reader.read_tokens(session);
  std::vector<NearSession> found;
  for (const SessionEntry& entry : archive.sessions()) {
    const bool sound =
        entry.name == session.info.name || survives_damage([&] {
          const Session other = archive.read_session(entry);
          if (!other.info.has_tokens_in_trie() ||
              !other.info.identity.is_same_model(session.info.identity))
            return;
          const std::vector<Token> theirs = reader.read_tokens(other);
          const auto common =
              static_cast<size_t>(std::ranges::mismatch(tokens, theirs).in1 - tokens.begin());
          const Session& measured = session.surprisals.size() >= common ? session : other;
          if (common != 0)
            found.push_back({entry.name, common, prefix_bits(measured.surprisals, common)});
        });
    if (!sound) context.warn(fmt::format("'{}' is damaged, and is passed over", entry.name));
  }
  std::ranges::stable_sort(found, std::greater(), &NearSession::tokens);
  return found;
}

}  // namespace

void print_nearest(Archive& archive, const std::string& name, size_t most, Context& context) {
  const Session session = archive.read_session(archive.require_session(name));
  if (!session.info.tokens || !session.info.has_tokens_in_trie())
    fail(ErrorKind::kUnsupported, "'{}' has no tokens in the trie, so nothing is near it", name);
  std::vector<NearSession> found = neighbours_of(archive, session, context);
  found.resize(std::min(found.size(), most));
  Json list = Json::array();
  std::vector<std::vector<std::string>> rows;
  for (const NearSession& one : found) {
    list.push_back({{"name", one.name},
                    {"common_tokens", one.tokens},
                    {"prefix_bits", one.bits ? Json(*one.bits) : Json()}});
    rows.push_back({printable(one.name), counted(one.tokens, "token") + " in common",
                    one.bits ? fmt::format("d = {:.0f} bits", *one.bits) : "d is not recorded"});
  }
  if (context.wants_json()) return context.print_json({{"name", name}, {"nearest", list}});
  context.print(format_table(rows, {1, 2}));
  if (found.empty())
    context.note(fmt::format("no other session of its model begins as '{}' does", name));
  if (!found.empty() && !found.front().bits)
    context.note("`kvtrie label --surprisal --model` records how likely a session's tokens are");
}

}  // namespace kvtrie
