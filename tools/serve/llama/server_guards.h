#pragma once

// llama-server guards a machine by what it sees of its own address. Behind the proxy it sees only
// the loopback address, so the proxy makes up for that.

#include "tools/http/http.h"

namespace kvtrie {

// Returns whether a server that listens on this name or address is out of the network's reach.
bool is_loopback(std::string_view host);

// Returns whether the route can run the server's tools, or make requests for a client.
bool is_tool_route(std::string_view route);

// On the loopback address the server refuses other names in `Host`, against DNS rebinding, and on
// any other address it does not. So this gives a request from the network the server's own name.
// Its `Origin` changes too if it was the same, which keeps the server's check of origins as it
// would be.
void present_as_direct(HttpRequest& request, const HttpAddress& upstream);

}  // namespace kvtrie
