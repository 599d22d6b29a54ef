#pragma once

#include <array>
#include <memory>
#include <string>
#include <vector>

#include "format/hash/digest.h"
#include "format/os/file.h"

namespace kvtrie {

// These are the tables of the spec's "The index". Their values are stored, and must not change.
enum class IndexTable : uint8_t {
  kBlocks,
  kSegments,
  kSessions,
  kUses,
  kEdges,
  kAnchors,
  kTokens,
  kProfiles,
  kProfileChoices,
  kFreedSpace,
  kNotes
};

// Keys order by table, then by the digest as a number.
struct IndexKey {
  static constexpr size_t kBytes = 17;
  static constexpr size_t kNibbles = 2 * kBytes;
  std::array<uint8_t, kBytes> bytes{};

  IndexKey() = default;
  IndexKey(IndexTable table, Digest digest);

  IndexTable table() const { return static_cast<IndexTable>(bytes[0] >> 4); }
  Digest digest() const;
  uint8_t nibble(size_t at) const { return bytes[at / 2] >> (at % 2 == 0 ? 4 : 0) & 15; }
  size_t common_nibbles(const IndexKey& other) const;
  auto operator<=>(const IndexKey&) const = default;
};

// This is a node of the radix tree. All keys below it agree in their first `depth` nibbles.
struct IndexNode {
  struct Child {
    IndexKey key;  // for a subtree, only the first depth + 1 nibbles mean anything
    bool is_leaf = true;
    std::string value;
    uint64_t offset = 0;              // of a subtree's node; 0 if that has changed in memory
    std::unique_ptr<IndexNode> node;  // null until it is read
  };

  uint8_t depth = 0;
  IndexKey prefix;
  std::vector<Child> children;  // in order
};

IndexNode read_index_node(const Source& file, uint64_t offset, uint64_t end);

// Appends the node as it must lie at `offset`. Its subtrees already have offsets.
void write_index_node(const IndexNode& node, uint64_t offset, Bytes& out);

}  // namespace kvtrie
