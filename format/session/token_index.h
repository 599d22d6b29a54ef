#pragma once

#include <functional>

#include "format/container/archive.h"
#include "format/session/session_reader.h"

namespace kvtrie {

uint32_t common_length(std::span<const Token> a, std::span<const Token> b);

struct PrefixMatch {
  Session session;
  uint32_t tokens = 0;
};

// Finds sessions by their tokens: for each model, a compressed trie whose nodes are entries of the
// index (spec, "The table of tokens"). An operation costs one lookup for each branch on its path,
// however many sessions there are. It only proposes sessions, whose tokens are then compared.
class TokenIndex {
 public:
  // Fills the table again if the index has been rebuilt.
  TokenIndex(Archive& archive, SessionReader& reader);

  // Reads every edge; if one does not lead down, rebuilds the index.
  static void check(Archive& archive);

  void add(const SessionInfo& info, std::span<const Token> tokens);
  void remove(const SessionInfo& info, std::span<const Token> tokens);

  // Whether another session of that model begins with these tokens and goes on.
  bool is_continued(const ModelIdentity& identity, std::span<const Token> tokens);

  // How many tokens a session can supply, of the `common` that it shares with the prompt.
  using Usable = std::function<uint32_t(const Session&, uint32_t common)>;
  // The session that supplies the most, if any does. Damaged sessions are passed over.
  std::optional<PrefixMatch> longest_prefix(const ModelIdentity& identity,
                                            std::span<const Token> prompt, const Usable& usable);
  // The same for a writer, which cannot rebuild a damaged index here.
  std::optional<PrefixMatch> search(const ModelIdentity& identity, std::span<const Token> prompt,
                                    const Usable& usable);

 private:
  struct Node {
    uint32_t depth = 0;
    uint64_t hash = 0;  // of the model and the tokens that lead here
    bool operator==(const Node&) const = default;
  };
  struct Stored {
    Session session;
    std::vector<Token> tokens;
  };
  // Stops the walk by returning false.
  using Visit = std::function<bool(const Stored&)>;

  static Node advance(Node node, std::span<const Token> tokens, size_t depth);
  static Node read_edge(uint32_t from_depth, std::string_view value);
  void refill();
  std::optional<Node> edge(Node from, Token token);
  void put_edge(Node from, Token token, Node to);
  // The nodes that `tokens` pass through, from the root.
  std::vector<Node> path_of(const ModelIdentity& identity, std::span<const Token> tokens);
  std::optional<IndexEntry> entry_of(Node node, uint64_t from);
  bool visit_sessions_at(Node node, int& budget, const Visit& visit);
  void visit_sessions_below(Node node, int& budget, const Visit& visit);
  Node split(Node from, Node to, std::span<const Token> tokens);
  Archive& archive_;
  SessionReader& reader_;
};

}  // namespace kvtrie
