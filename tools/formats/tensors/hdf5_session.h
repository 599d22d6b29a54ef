#pragma once

#include "format/session/session_reader.h"
#include "tools/formats/tensors/hdf5_file.h"

namespace kvtrie {

// Reads the K and V of a stored HDF5 file in which they are compressed or chunked. A layout can
// describe only bytes that are in the file, so such a session has no rows in the archive. This
// unpacks it into a scratch file, and has the HDF5 helper decode the datasets that are asked for.
class Hdf5Session {
 public:
  // Returns whether the session is an HDF5 file with no rows in the archive.
  static bool is_needed_for(const Session& session);

  // Throws kCorrupt if the session is damaged. Every other fault of the file is kUnsupported.
  Hdf5Session(SessionReader& reader, const Session& session);

  // Returns the layout of the decoded file. It begins with the session's own token list, if any.
  const CacheLayout& layout() const { return layout_; }

  // These work as those of SessionReader do, on that layout.
  void read_rows(size_t section, uint32_t first_row, const Section& target, Sink& sink) const;
  void read_array(size_t array, uint64_t offset, Sink& sink) const;

 private:
  std::string name_;
  std::unique_ptr<File> unpacked_;
  std::optional<Hdf5File> decoded_;
  CacheLayout layout_;
};

}  // namespace kvtrie
