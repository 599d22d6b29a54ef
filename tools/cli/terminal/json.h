#pragma once

#include <nlohmann/json.hpp>

#include "format/records/session.h"

namespace kvtrie {

using Json = nlohmann::ordered_json;

// Returns the number with no more digits than a float has.
Json json_of(float number);
// Returns a session as every command reports it. Keys are only ever added.
Json json_of(const SessionInfo& info);

}  // namespace kvtrie
