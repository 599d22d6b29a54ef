#include "tools/cli/report/html_conversations.h"

#include "tools/cli/report/conversation_report.h"
#include "tools/cli/terminal/text.h"
#include "tools/http/http.h"

namespace kvtrie {
namespace {

std::string link(const PageContent& content, std::string_view query, std::string_view label) {
  if (content.token.empty()) return escaped_html(label);
  return fmt::format(R"(<a href="?token={}{}">{}</a>)", encode_for_query(content.token),
                     escaped_html(query), escaped_html(label));
}

std::string search_form(const PageContent& content) {
  if (content.token.empty()) return {};
  return fmt::format(
      R"(<form><input type="hidden" name="token" value="{}"><input type="search" name="grep" value="{}" placeholder="Text to find" aria-label="Text to find"> <button>Search</button> {}</form>)"
      "\n",
      escaped_html(content.token), escaped_html(content.search),
      content.search.empty() && !content.messages ? "" : link(content, "", "All conversations"));
}

std::string conversation_row(const PageContent& content, const StoredConversation& one) {
  return fmt::format(
      R"(<tr><td class="name" title="{0}">{1}<td class="id">{2}<td class="time">{3}<td class="count">{4}<td class="count">{5}<td class="number">{6}<td class="model name" title="{7}">{7})"
      "\n",
      escaped_html(one.title), link(content, "&show=" + one.id, one.title), one.id,
      human_time(one.last_used_s), one.turns, one.tokens, human_size(one.stored_bytes),
      escaped_html(one.model));
}

}  // namespace

std::string serving_section(const PageContent& content) {
  if (content.serving.models.empty() && content.token.empty()) return {};
  ServingRecord record = content.serving;
  record.price_restores();
  std::string html = R"(<dl class="totals">)";
  for (const auto& [label, value] : describe(record.totals()))
    html += fmt::format("<div><dt>{}</dt><dd>{}</dd></div>", label, value);
  return html + "</dl>\n";
}

std::string conversations_section(const PageContent& content) {
  if (!content.conversations) return {};
  const std::span all(content.conversations->selected);
  const size_t shown = std::min(all.size(), content.most_lines);
  std::string html = "<h2>Conversations</h2>\n" + search_form(content);
  if (content.conversations->unsearched != 0)
    html += fmt::format("<p>{} with no readable text could not be searched.</p>\n",
                        counted(content.conversations->unsearched, "session"));
  if (all.empty()) return html + "<p>There are none.</p>\n";
  html +=
      R"(<table class="list"><tr class="head"><td>title<td class="id">id<td class="time">last used<td class="count">turns<td class="count">tokens<td class="number">stored<td class="model">model)"
      "\n";
  for (const StoredConversation& one : all.first(shown)) html += conversation_row(content, one);
  html += "</table>\n";
  if (shown < all.size())
    html += fmt::format("<p>{} are not shown; {}.</p>\n", all.size() - shown,
                        content.token.empty() ? "--all lists them" : "a search finds them");
  return html;
}

std::string messages_section(const PageContent& content) {
  if (!content.messages) return {};
  if (content.messages->empty()) return "<p>The archive has no text for it.</p>\n";
  std::string html;
  for (const auto& [role, text] : *content.messages) {
    const char* const word = role ? Transcript::kRoleWords[static_cast<size_t>(*role)] : "text";
    html += fmt::format("<section class=\"message {0}\"><h3>{0}</h3><pre>{1}</pre></section>\n",
                        word, escaped_html(text, true));
  }
  return html;
}

std::string misses_section(const PageContent& content) {
  const std::vector<Miss>& misses = content.serving.misses;
  if (misses.empty()) return {};
  std::string html =
      "<h2>The latest misses</h2>\n<p>These prompts had to be prefilled although the archive had "
      "them, or nearly.</p>\n<table class=\"list\">\n";
  for (size_t i = misses.size(); i-- > 0;) {
    const Miss& miss = misses[i];
    const bool has_text = i < content.miss_texts.size() && !content.miss_texts[i].empty();
    html += fmt::format(
        R"(<tr><td class="time">{}<td class="time">{}<td>{}{}<td class="model">{})"
        "\n",
        human_time(miss.time_s), counted(miss.count, "request"), escaped_html(miss.reason),
        has_text ? fmt::format("<br><q>{}</q>", escaped_html(content.miss_texts[i])) : "",
        escaped_html(miss.model));
  }
  return html + "</table>\n";
}

}  // namespace kvtrie
