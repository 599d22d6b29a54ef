#pragma once

// The HDF5 library runs in a process of its own (hdf5_main.cpp), since it is not made for hostile
// files, and a Python process may have another version of it.
//
// A dataset is *plain* if its values lie in the file in row-major order, as those of a safetensors
// file do. For these the helper only says where they are. Any other dataset is *encoded*: it is
// compressed, or cut into chunks, and only the helper can give its values.

#include <mutex>

#include "format/records/cache_layout.h"
#include "tools/formats/tensors/tensor_file.h"

namespace kvtrie {

// Returns whether the file has HDF5's signature, at its start or after a user block.
bool looks_like_hdf5(const Source& file);

// Presents an HDF5 file as if all its datasets were plain. It reads as the file's own bytes,
// followed by the values of the encoded datasets. Those are decoded into a scratch file when they
// are first read.
class Hdf5File final : public Source {
 public:
  // `file` must outlive this. Throws kCorrupt, saying why, if it cannot be read.
  explicit Hdf5File(const Source& file);

  const TensorFile& content() const { return content_; }
  bool is_encoded(const Tensor& tensor) const { return encoded_.contains(tensor.offset); }
  // Returns where the chunks of an encoded dataset lie in the file.
  const std::vector<Extent>& chunks_of(const Tensor& tensor) const;
  // Returns why the dataset's values cannot be had, or an empty string if they can.
  std::string obstacle(const Tensor& tensor) const;

  // Decodes the datasets that hold these offsets in one run of the helper, which is quicker than
  // leaving each to `read`. Both throw kCorrupt if one cannot be decoded.
  void prefetch(std::span<const uint64_t> offsets) const;

  uint64_t size() const override { return size_bytes_; }
  // The bytes must lie within the file itself, or within one dataset.
  void read(uint64_t offset, ByteSpan bytes) const override;

 private:
  struct Encoded {
    size_t index = 0;  // The helper knows the dataset by this number.
    std::vector<Extent> chunks;
    std::string obstacle;
    mutable bool is_decoded = false;
  };

  const Source& file_;
  uint64_t file_bytes_;
  uint64_t size_bytes_;
  TensorFile content_;
  std::map<uint64_t, Encoded> encoded_;  // The key is the offset of its values.
  mutable std::mutex mutex_;
  mutable std::unique_ptr<File> scratch_;
};

// Writes all of a new file but the tensors' data, and fills in their offsets. The metadata become
// attributes of the root.
Sink& begin_hdf5(TensorFile& content, const OpenSink& open);

}  // namespace kvtrie
