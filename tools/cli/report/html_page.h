#pragma once

#include "tools/cli/report/page_content.h"

namespace kvtrie {

// Returns one page that has no script and loads nothing. All text is escaped here.
std::string html_page(const PageContent& content);

}  // namespace kvtrie
