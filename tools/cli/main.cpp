#include "codec/error.h"
#include "format/os/output_stream.h"
#include "format/os/signals.h"
#include "tools/cli/stand_in.h"

namespace kvtrie {
namespace {

// A command that was interrupted ends by its signal. One that has failed while it was winding up
// keeps its status, since a service manager takes an end by SIGTERM for a clean one.
constexpr int kInterruptedStatus = 130;

void write_output(std::string_view text) { standard_output().write(bytes_of(text)); }

void write_message(std::string_view text) try {
  standard_error().write(bytes_of(text));
} catch (const Error&) {
  return;  // There is nowhere left to report that.
}

}  // namespace
}  // namespace kvtrie

int main(int argc, char** argv) {
  using namespace kvtrie;
  reserve_standard_streams();
  const Environment environment{.files = local_file_system(),
                                .out = write_output,
                                .err = write_message,
                                .out_is_terminal = standard_output().is_terminal(),
                                .err_is_terminal = standard_error().is_terminal(),
                                .interrupted = &catch_interrupts(),
                                .out_stream = &standard_output()};
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  const int status = is_named_as_server(argv[0]) ? run_stand_in(argv[0], arguments, environment)
                                                 : run_cli(arguments, environment);
  if (status == kInterruptedStatus) reraise_interrupt();
  return status;
}
