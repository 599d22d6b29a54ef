// kvtrie_repeat ARCHIVE NAME TIMES: decodes a session TIMES times, on one thread, and checks it.
// It needs so little that it can be built for another CPU.

#include "format/session/session_reader.h"

int main(int count, char** words) try {
  using namespace kvtrie;
  if (count != 4) throw std::runtime_error("usage: kvtrie_repeat ARCHIVE NAME TIMES");
  Runtime runtime(1);
  Archive archive(words[1], local_file_system());
  const Session session = archive.read_session(archive.require_session(words[2]));
  for (int time = std::stoi(words[3]); time > 0; --time)
    SessionReader(archive, runtime).verify(session);
  return 0;
} catch (const std::exception& error) {
  std::fputs(error.what(), stderr);
  return 1;
}
