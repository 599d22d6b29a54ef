// These are the marks by which the library knows what the proxy has stored.
#pragma once

#include <charconv>

#include "format/records/session.h"

namespace kvtrie {

// The proxy evicts only the sessions whose names begin with this.
constexpr std::string_view kServeNamePrefix = "serve/";

// A session with pictures or sound has this label. Its value tells which projector turned those
// into rows.
constexpr const char* kProjectorLabel = "projector";

// Where clients are isolated, a session has this label. Its value is the client's **key tag**, a
// hash of its API key, in hexadecimal.
constexpr const char* kKeyTagLabel = "key-tag";
using KeyTag = uint64_t;  // This is 0 where clients are not isolated.

inline KeyTag key_tag_of(const SessionInfo& info) {
  KeyTag tag = 0;
  if (const auto label = info.labels.find(kKeyTagLabel); label != info.labels.end())
    std::from_chars(label->second.data(), label->second.data() + label->second.size(), tag, 16);
  return tag;
}

// An isolated client gets its own sessions, and those that the archive's owner has prepared.
inline bool is_open_to(const SessionInfo& info, KeyTag client) {
  const KeyTag owner = key_tag_of(info);
  return client == 0 || owner == client || (owner == 0 && !info.name.starts_with(kServeNamePrefix));
}

}  // namespace kvtrie
