// Under the name llama-server, kvtrie stands in for that program, so that a launcher which starts
// it needs no change. The command line is then the server's, and kvtrie's own settings come from
// the environment (docs/launchers.md).
#pragma once

#include "tools/cli/cli.h"

namespace kvtrie {

// `program` is the first word of the command line.
bool is_named_as_server(const std::string& program);

// Returns the exit status, unless the real server takes this process's place.
int run_stand_in(const std::string& program, const std::vector<std::string>& arguments,
                 const Environment& environment);

}  // namespace kvtrie
