#pragma once

// tools/cli is the command line. A command parses its flags into the library's policies, makes a
// call or two, and prints the report:
//
//   commands/  has one file for each command, and cli.cpp lists them;
//   flags/     has the groups of flags that several commands share;
//   report/    words what several commands print;
//   terminal/  parses options, and writes text, JSON and progress.
//
// What is stored, trusted or evicted is decided in tools/library, never here.

#include <memory>
#include <span>
#include <string>

#include "tools/cli/context.h"

namespace kvtrie {

using Operands = std::span<const std::string>;

struct Usage {
  std::string_view operands;
  size_t least_operands;
  size_t most_operands;
  std::string_view details;
  std::string_view example;
};

// Throws a usage error with that text unless the condition holds.
inline void require(bool holds, std::string_view otherwise) {
  if (!holds) fail(ErrorKind::kInvalidArgument, "{}", otherwise);
}

// A command's flags are its members. It fails by throwing an Error.
class Command {
 public:
  virtual ~Command() = default;
  virtual Usage usage() const = 0;
  virtual void declare(Options& /*options*/) {}
  virtual void run(Operands operands, Context& context) = 0;
};

std::unique_ptr<Command> make_pack();
std::unique_ptr<Command> make_unpack();
std::unique_ptr<Command> make_list();
std::unique_ptr<Command> make_show();
std::unique_ptr<Command> make_stats();
std::unique_ptr<Command> make_label();
std::unique_ptr<Command> make_inspect();
std::unique_ptr<Command> make_verify();
std::unique_ptr<Command> make_capture();
std::unique_ptr<Command> make_resume();
std::unique_ptr<Command> make_cross();
std::unique_ptr<Command> make_serve();
std::unique_ptr<Command> make_train();
std::unique_ptr<Command> make_remove();
std::unique_ptr<Command> make_forget();
std::unique_ptr<Command> make_copy();
std::unique_ptr<Command> make_compact();
std::unique_ptr<Command> make_repair();

}  // namespace kvtrie
