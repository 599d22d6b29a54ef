#pragma once

#include "tools/cli/report/page_content.h"

namespace kvtrie {

// These return the sections of a page that tell of its use. Each is empty if the content has
// nothing for it.
std::string serving_section(const PageContent& content);
std::string conversations_section(const PageContent& content);
std::string messages_section(const PageContent& content);
std::string misses_section(const PageContent& content);

}  // namespace kvtrie
