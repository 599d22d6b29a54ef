#include "codec/entropy/paired_plane.h"

namespace kvtrie {

void write_paired(ByteView plane, const Kernels& kernels, StreamWriter& out) {
  const size_t pairs = plane.size() / 4;
  kernels.loops.split_pairs(plane.data(), pairs, out.extend(Stream::kByte0, 2 * pairs).data(),
                            out.extend(Stream::kByte1, pairs).data(),
                            out.extend(Stream::kByte2, pairs).data());
}

void read_paired(StreamReader& in, const Kernels& kernels, ByteSpan plane) {
  const size_t pairs = plane.size() / 4;
  kernels.loops.join_pairs(
      in.take(Stream::kByte0, 2 * pairs).data(), in.take(Stream::kByte1, pairs).data(),
      in.take(Stream::kByte2, pairs).data(), pairs, plane.data(), &plane[2 * pairs]);
}

}  // namespace kvtrie
