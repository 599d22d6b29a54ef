#pragma once

#include <nlohmann/json_fwd.hpp>

namespace kvtrie {

// The server applies its template only to chat completions, so the bodies of its other chat routes
// are put into that form, with what bears on the prompt. A slip costs reuse and never a reply,
// since the server compares the tokens itself. Both throw if the body is malformed.
nlohmann::ordered_json chat_of_messages(const nlohmann::ordered_json& body);
nlohmann::ordered_json chat_of_responses(const nlohmann::ordered_json& body);

}  // namespace kvtrie
