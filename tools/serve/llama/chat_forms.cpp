#include "tools/serve/llama/chat_forms.h"

#include <nlohmann/json.hpp>

namespace kvtrie {
namespace {

using Json = nlohmann::ordered_json;

Json text_part(const Json& text) { return {{"type", "text"}, {"text", text}}; }

Json picture_part(const Json& url) {
  return {{"type", "image_url"}, {"image_url", {{"url", url}}}};
}

Json picture_of_block(const Json& block) {
  const Json& source = block.at("source");
  return picture_part(source.at(source.contains("data") ? "data" : "url"));
}

Json tool_call(const Json& id, const Json& name, const Json& arguments) {
  return {
      {"id", id}, {"type", "function"}, {"function", {{"name", name}, {"arguments", arguments}}}};
}

Json tool_result(const Json& id, Json content) {
  return {{"role", "tool"}, {"tool_call_id", id}, {"content", std::move(content)}};
}

void copy_field(const Json& from, const char* pointer, Json& to, const char* key) {
  const Json::json_pointer place(pointer);
  if (from.contains(place) && !from[place].is_null()) to[key] = from[place];
}

void merge_extras(const Json& body, Json& chat) {
  if (body.value("extra_params", Json()).is_object()) chat.update(body["extra_params"]);
}

// One agent stamps each request's system prompt with five digits, which the server blanks.
std::string without_stamp(std::string text) {
  constexpr std::string_view kStamp = "cch=fffff;";
  const size_t at = text.find("cch=");
  if (text.starts_with("x-anthropic-billing-header:") && at != std::string::npos &&
      text.find(';', at) == at + kStamp.size() - 1)
    text.replace(at, kStamp.size(), kStamp);
  return text;
}

// A tool's result becomes one text, unless it has pictures or names other tools. The server drops
// documents, and any other kind of block.
Json joined(const Json& blocks) {
  if (!blocks.is_array()) return blocks.is_string() ? blocks : "";
  std::string text;
  Json parts = Json::array();
  bool is_text = true;
  for (const Json& block : blocks) {
    const std::string type = block.value("type", "");
    if (type == "text") {
      text += block.value("text", "");
      parts.push_back(text_part(block.value("text", "")));
    } else if (type == "tool_reference" || type == "image") {
      is_text = false;
      parts.push_back(type == "image"
                          ? picture_of_block(block)
                          : Json{{"type", type}, {"name", block.value("tool_name", "")}});
    }
  }
  return is_text ? Json(text) : parts;
}

void add_message(const Json& from, Json& messages) {
  if (!from.at("content").is_array()) return messages.push_back(from);
  Json message{{"role", from.at("role")}};
  Json results = Json::array();
  for (const Json& block : from["content"]) {
    const std::string type = block.value("type", "");
    if (type == "text" || type == "image") {
      message["content"].push_back(type == "image" ? picture_of_block(block) : block);
    } else if (type == "thinking") {
      message["reasoning_content"] =
          message.value("reasoning_content", "") + block.value("thinking", "");
    } else if (type == "tool_use") {
      message["tool_calls"].push_back(
          tool_call(block.at("id"), block.at("name"), block.value("input", Json::object()).dump()));
    } else if (type == "tool_result") {
      results.push_back(
          tool_result(block.at("tool_use_id"), joined(block.value("content", Json()))));
    }
  }
  if (message.size() > 1) {
    message.emplace("content", "");
    messages.push_back(std::move(message));
  }
  messages.insert(messages.end(), results.begin(), results.end());
}

Json parts_of(const Json& content) {
  if (content.is_string()) return Json::array({text_part(content)});
  Json parts = Json::array();
  for (const Json& part : content) {
    parts.push_back(part.contains("text")        ? text_part(part["text"])
                    : part.contains("image_url") ? picture_part(part["image_url"])
                                                 : part);
  }
  return parts;
}

// Reasoning, text and calls that follow one another are one turn of the assistant's.
Json& assistant_turn(Json& messages) {
  if (messages.empty() || messages.back()["role"] != "assistant")
    messages.push_back({{"role", "assistant"}});
  return messages.back();
}

void add_item(const Json& item, Json& messages) {
  const std::string type = item.value("type", "message");
  if (type == "function_call") {
    assistant_turn(messages)["tool_calls"].push_back(
        tool_call(item.at("call_id"), item.at("name"), item.at("arguments")));
  } else if (type == "function_call_output") {
    const Json& output = item.at("output");
    messages.push_back(
        tool_result(item.at("call_id"), output.is_string() ? output : parts_of(output)));
  } else if (type == "reasoning") {
    Json& turn = assistant_turn(messages);
    turn.emplace("content", Json::array());
    turn["reasoning_content"] = item.at("content").at(0).at("text");
  } else if (item.at("role") == "assistant") {
    for (const Json& part : parts_of(item.at("content")))
      assistant_turn(messages)["content"].push_back(part);
  } else {
    messages.push_back({{"role", item["role"]}, {"content", parts_of(item.at("content"))}});
  }
}

}  // namespace

Json chat_of_messages(const Json& body) {
  Json messages = Json::array();
  if (const Json system = body.value("system", Json()); !system.is_null()) {
    std::string text;
    for (const Json& part : parts_of(system)) text += without_stamp(part.value("text", ""));
    messages.push_back({{"role", "system"}, {"content", text}});
  }
  for (const Json& message : body.at("messages")) add_message(message, messages);
  Json chat{{"messages", std::move(messages)}};
  for (const Json& tool : body.value("tools", Json())) {
    chat["tools"].push_back({{"type", "function"},
                             {"function",
                              {{"name", tool.value("name", "")},
                               {"description", tool.value("description", "")},
                               {"parameters", tool.value("input_schema", Json::object())}}}});
    copy_field(tool, "/defer_loading", chat["tools"].back(), "defer_loading");
  }
  copy_field(body, "/chat_template_kwargs", chat, "chat_template_kwargs");
  copy_field(body, "/output_config/effort", chat, "reasoning_effort");
  merge_extras(body, chat);
  return chat;
}

bool drop_tool_references(Json& chat) {
  bool had_any = false;
  for (Json& message : chat.at("messages")) {
    if (message.value("role", "") != "tool" || !message["content"].is_array()) continue;
    std::string text;
    for (const Json& part : message["content"]) text += part.value("text", "");
    message["content"] = text;
    had_any = true;
  }
  return had_any;
}

Json chat_of_responses(const Json& body) {
  Json messages = Json::array();
  if (body.contains("instructions")) {
    const Json& instructions = body["instructions"];
    messages.push_back(
        {{"role", "system"}, {"content", instructions.is_string() ? instructions : ""}});
  }
  if (const Json& input = body.at("input"); input.is_string()) {
    messages.push_back({{"role", "user"}, {"content", input}});
  } else {
    for (const Json& item : input) add_item(item, messages);
  }
  Json chat = body;
  for (const char* key : {"input", "instructions", "tools", "reasoning", "text"}) chat.erase(key);
  chat["messages"] = std::move(messages);
  for (Json tool : body.value("tools", Json())) {
    if (tool.value("type", "") != "function") continue;
    tool.erase("type");
    chat["tools"].push_back({{"type", "function"}, {"function", std::move(tool)}});
  }
  copy_field(body, "/reasoning/effort", chat, "reasoning_effort");
  merge_extras(body, chat);
  return chat;
}

}  // namespace kvtrie
