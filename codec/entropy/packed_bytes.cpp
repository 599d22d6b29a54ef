#include "codec/entropy/packed_bytes.h"

#define ZSTD_STATIC_LINKING_ONLY  // for the name of one parameter
#include <zstd.h>

#include <memory>
#include <new>

namespace kvtrie {
namespace {

constexpr int kZstdLevel = 3;
constexpr size_t kSmallestFrameBytes = 16;
// Huffman's code saves 3% of q8_0, and takes a third of the time to unpack it.
constexpr size_t kLeastGainShare = 16;
constexpr size_t kSampleBytes = 16384;

template <auto create, auto destroy>
auto* thread_context() {
  using Context = std::remove_pointer_t<decltype(create())>;
  thread_local const std::unique_ptr<Context, decltype(destroy)> context(create(), destroy);
  if (!context) throw std::bad_alloc();
  return context.get();
}

size_t compress(ByteView bytes, ByteSpan frame, Packing packing) {
  ZSTD_CCtx* const context = thread_context<ZSTD_createCCtx, ZSTD_freeCCtx>();
  if (packing == Packing::kMatches) {
    return ZSTD_compressCCtx(context, frame.data(), frame.size(), bytes.data(), bytes.size(),
                             kZstdLevel);
  }
  // The lowest level steps over nearly all of its input in the search for matches.
  ZSTD_CCtx_reset(context, ZSTD_reset_session_and_parameters);
  ZSTD_CCtx_setParameter(context, ZSTD_c_compressionLevel, ZSTD_minCLevel());
  ZSTD_CCtx_setParameter(context, ZSTD_c_literalCompressionMode, ZSTD_ps_enable);
  return ZSTD_compress2(context, frame.data(), frame.size(), bytes.data(), bytes.size());
}

// Returns a zstd frame, which is valid until the next call, or else the bytes themselves.
ByteView stored_form(ByteView bytes, Packing packing) {
  if (bytes.size() <= kSmallestFrameBytes || kFuzzing) return bytes;
  thread_local Scratch<uint8_t> scratch;
  const ByteSpan frame = scratch.take(ZSTD_compressBound(bytes.size()));
  const size_t size = compress(bytes, frame, packing);
  const size_t least_gain = packing == Packing::kCountsOrRaw ? bytes.size() / kLeastGainShare : 0;
  return ZSTD_isError(size) == 0 && size < bytes.size() - least_gain ? frame.first(size) : bytes;
}

}  // namespace

void write_packed(ByteView bytes, ByteWriter& out, Packing packing) {
  // A long stream is first judged by its start, as one of mantissas would be counted in vain.
  const ByteView start = bytes.first(std::min(bytes.size(), kSampleBytes));
  const bool is_noise = packing == Packing::kCountsOrRaw && bytes.size() > 8 * kSampleBytes &&
                        stored_form(start, packing).size() == start.size();
  const ByteView stored = is_noise ? bytes : stored_form(bytes, packing);
  out.varint(bytes.size());
  out.varint(stored.size());
  out.bytes(stored);
}

ByteView skip_packed(ByteReader& in) {
  const ByteView rest = ByteReader(in).rest();
  in.varint();
  in.bytes(in.varint());
  return rest.first(rest.size() - in.remaining());
}

ByteView read_packed(ByteReader& in, size_t most_bytes, Scratch<uint8_t>& scratch) {
  const size_t size = in.bounded(most_bytes, "unpacked size");
  const ByteView stored = in.bytes(in.bounded(size, "packed size"));
  if (stored.size() == size) return stored;
  const ByteSpan bytes = scratch.take(size);
  if (ZSTD_decompressDCtx(thread_context<ZSTD_createDCtx, ZSTD_freeDCtx>(), bytes.data(), size,
                          stored.data(), stored.size()) != size) {
    in.corrupt("a zstd frame does not decode");
  }
  return bytes;
}

}  // namespace kvtrie
