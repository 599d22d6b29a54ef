#include "tools/cli/report/dashboard_page.h"

#include "tools/cli/report/html_page.h"

namespace kvtrie {
namespace {

PageContent content_of(Repository& repository, const Dashboard::Query& query,
                       const ServingRecord& unwritten) {
  PageContent page{.title = repository.path().filename().string(),
                   .summary = "Nothing is stored yet"};
  if (!repository.exists()) {
    page.serving = unwritten;
    return page;
  }
  Archive& archive = repository.read();
  const ArchiveInventory inventory = take_inventory(archive);
  page = outline_of(archive, inventory, page.title, kUsualLines);
  page.serving.add(unwritten);

  ConversationFilter filter;
  if (query.conversation) filter.ids = {*query.conversation};
  if (!query.conversation && query.search != "") filter.text = query.search;
  // A search, or one conversation, is shown without all else.
  if (!filter.is_empty()) {
    page.bytes.clear();
    page.edges.resize(1);
    page.edges.front().children.clear();
    page.serving.misses.clear();
  }
  add_texts(page, archive, repository.runtime(), inventory.footprint, filter);
  page.search = filter.text.value_or("");
  if (query.conversation)
    page.messages = messages_of(archive, repository.runtime(),
                                page.conversations.value().selected.at(0).latest);
  return page;
}

}  // namespace

std::string dashboard_page(const StoreOptions& store, const Dashboard::Query& query,
                           const ServingRecord& unwritten) {
  Runtime runtime(1);
  Repository repository(store.path, runtime, {.profiles = store.profiles});
  PageContent page = retry_if_freed([&] { return content_of(repository, query, unwritten); });
  page.token = query.token;
  if (store.max_bytes != UINT64_MAX)
    page.summary += "; the limit is " + human_size(store.max_bytes);
  return html_page(page);
}

}  // namespace kvtrie
