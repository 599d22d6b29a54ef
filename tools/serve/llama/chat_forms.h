#pragma once

#include <nlohmann/json_fwd.hpp>

namespace kvtrie {

// The server applies its template only to chat completions, so the bodies of its other chat routes
// are put into that form, with what bears on the prompt. A slip costs reuse and never a reply,
// since the server compares the tokens itself. Both throw if the body is malformed.
nlohmann::ordered_json chat_of_messages(const nlohmann::ordered_json& body);
nlohmann::ordered_json chat_of_responses(const nlohmann::ordered_json& body);

// Older servers drop the references to tools from a tool's result, and their templates refuse them.
// This drops them from a chat in the same way, and returns whether it had any.
bool drop_tool_references(nlohmann::ordered_json& chat);

}  // namespace kvtrie
