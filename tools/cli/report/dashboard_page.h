#pragma once

#include "tools/library/serving_record.h"
#include "tools/serve/dashboard.h"
#include "tools/serve/store/store_options.h"

namespace kvtrie {

// Returns the page that the query asks for. `unwritten` is what the proxy has not yet added to the
// archive's serving record.
std::string dashboard_page(const StoreOptions& store, const Dashboard::Query& query,
                           const ServingRecord& unwritten);

}  // namespace kvtrie
