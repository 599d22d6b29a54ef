#include "format/container/index_node.h"

#include <algorithm>
#include <bit>

#include "format/container/header.h"
#include "format/records/limits.h"

namespace kvtrie {
namespace {

constexpr size_t kMaxValueBytes = kMaxNameBytes + 16;
constexpr size_t kMaxNodeBytes = 16 * (kMaxValueBytes + 32);
// Most nodes have two or three leaves, and fit in this. A longer first read would make a walk over
// the index read it several times over.
constexpr size_t kUsualNodeBytes = 64;

size_t prefix_bytes(size_t depth) { return (depth + 1) / 2; }

void set_nibble(IndexKey& key, size_t at, uint32_t nibble) {
  uint8_t& byte = key.bytes[at / 2];
  byte = static_cast<uint8_t>(at % 2 == 0 ? nibble << 4 : (byte & 0xf0) | nibble);
}

IndexNode parse_node(ByteReader& in, uint64_t offset) {
  IndexNode node;
  node.depth = in.bounded(uint8_t{IndexKey::kNibbles - 1}, "depth");
  std::ranges::copy(in.bytes(prefix_bytes(node.depth)), node.prefix.bytes.begin());
  const uint16_t present = in.u16();
  const uint16_t leaves = in.u16();
  if ((leaves & ~present) != 0) in.corrupt("an absent child is marked as a leaf");
  node.children.reserve(static_cast<size_t>(std::popcount(present)));
  for (uint32_t nibble = 0; nibble < 16; ++nibble) {
    if ((present >> nibble & 1) == 0) continue;
    IndexNode::Child& child = node.children.emplace_back();
    child.key = node.prefix;
    child.is_leaf = (leaves >> nibble & 1) != 0;
    set_nibble(child.key, node.depth, nibble);
    if (child.is_leaf) {
      const IndexKey path = child.key;
      const size_t known = node.depth / 2;
      std::ranges::copy(in.bytes(IndexKey::kBytes - known), child.key.bytes.begin() + known);
      if (child.key.common_nibbles(path) <= node.depth) in.corrupt("a key is out of place");
      child.value = in.text(kMaxValueBytes, "value");
    } else {
      child.offset = offset - in.bounded(offset - kFirstRecordOffset, "distance to a child");
    }
  }
  in.finish();
  return node;
}

}  // namespace

IndexKey::IndexKey(IndexTable table, Digest digest) {
  bytes[0] = static_cast<uint8_t>(static_cast<uint8_t>(table) << 4);
  store(__builtin_bswap64(digest.high), &bytes[1]);
  store(__builtin_bswap64(digest.low), &bytes[9]);
}

Digest IndexKey::digest() const {
  return {.low = __builtin_bswap64(load<uint64_t>(&bytes[9])),
          .high = __builtin_bswap64(load<uint64_t>(&bytes[1]))};
}

size_t IndexKey::common_nibbles(const IndexKey& other) const {
  for (size_t i = 0; i < kBytes; ++i) {
    if (bytes[i] != other.bytes[i]) return 2 * i + ((bytes[i] ^ other.bytes[i]) < 16 ? 1 : 0);
  }
  return kNibbles;
}

IndexNode read_index_node(const Source& file, uint64_t offset, uint64_t end) {
  if (offset < kFirstRecordOffset || offset >= end) {
    fail(ErrorKind::kCorrupt, "the index points outside the archive");
  }
  Bytes bytes(std::min<uint64_t>(kUsualNodeBytes, end - offset));
  file.read(offset, bytes);
  ByteReader start(bytes, "the index");
  const size_t body_bytes =
      start.bounded(std::min<uint64_t>(kMaxNodeBytes, end - offset), "node size");
  const size_t checked_bytes = bytes.size() - start.remaining() + body_bytes;
  if (checked_bytes + 4 > end - offset) start.corrupt("a node runs past the end");
  if (checked_bytes + 4 > bytes.size()) {
    const size_t read_bytes = bytes.size();
    bytes.resize(checked_bytes + 4);
    file.read(offset + read_bytes, ByteSpan(bytes).subspan(read_bytes));
  }
  const ByteView checked = ByteView(bytes).first(checked_bytes);
  if (!checksum_matches(checked, offset, load<uint32_t>(&bytes[checked_bytes]), 0xffffffff)) {
    fail(ErrorKind::kCorrupt, "the index node at byte {} fails its checksum", offset);
  }
  ByteReader in(checked.last(body_bytes), "the index");
  return parse_node(in, offset);
}

void write_index_node(const IndexNode& node, uint64_t offset, Bytes& out) {
  Bytes body;
  ByteWriter fields(body);
  fields.u8(node.depth);
  IndexKey prefix = node.prefix;
  set_nibble(prefix, node.depth, 0);  // nothing of a key that has since been erased
  fields.bytes(ByteView(prefix.bytes).first(prefix_bytes(node.depth)));
  uint16_t present = 0;
  uint16_t leaves = 0;
  for (const IndexNode::Child& child : node.children) {
    const auto bit = static_cast<uint16_t>(1U << child.key.nibble(node.depth));
    present |= bit;
    if (child.is_leaf) leaves |= bit;
  }
  fields.u16(present);
  fields.u16(leaves);
  for (const IndexNode::Child& child : node.children) {
    if (child.is_leaf) {
      fields.bytes(ByteView(child.key.bytes).subspan(node.depth / 2));
      fields.text(child.value);
    } else {
      fields.varint(offset - child.offset);
    }
  }
  const size_t start = out.size();
  ByteWriter frame(out);
  frame.varint(body.size());
  frame.bytes(body);
  frame.u32(static_cast<uint32_t>(checksum_of(ByteView(out).subspan(start), offset)));
}

}  // namespace kvtrie
