#include "format/session/session_reader.h"

#include <algorithm>

#include "format/records/row_io.h"
#include "format/records/skeleton.h"
#include "format/session/tokens_only.h"
#include "format/trie/profile_store.h"
#include "format/trie/section_path.h"
#include "format/trie/segment_coder.h"

namespace kvtrie {
namespace {

constexpr size_t kBatchBlocks = 4096;
constexpr size_t kMostVerifiedRows = size_t{2} << 20;  // Their sums take 32 MiB.

class ComparingSink final : public Sink {
 public:
  explicit ComparingSink(const Source& other) : other_(other) {}
  bool differs() const { return differs_; }

  void write(uint64_t offset, ByteView bytes) override {
    thread_local Scratch<uint8_t> scratch;
    const ByteSpan theirs = scratch.take(bytes.size());
    other_.read(offset, theirs);
    if (text_of(theirs) != text_of(bytes)) differs_ = true;
  }

 private:
  const Source& other_;
  std::atomic<bool> differs_ = false;
};

// The rows of some blocks that are wanted, and where they go.
struct RowJob {
  std::shared_ptr<const OpenSegment> segment;
  BandRun run;
  uint32_t first;
  uint32_t count;
  uint32_t row;
};

// A job, and the refinements of its segment, for all of which that is decoded once.
struct RowTask {
  Digest id;
  RowJob job;
  std::vector<RowJob> refinements;
};

bool is_wanted(const Plane& plane) { return plane.shape.row_bytes != 0; }

void add_jobs(RowJob job, Digest id, const Section& target, std::vector<RowTask>& tasks) {
  const Coding& coding = job.segment->coding;
  for (const BandRun run : job.segment->runs()) {
    for (job.run = run; job.run.end > run.first; --job.run.end) {
      const BandShape& band = job.segment->bands[job.run.end - 1];
      if (std::ranges::any_of(
              std::span(target.planes).subspan(band.first_plane, band.shape.planes.size()),
              is_wanted))
        break;
    }
    if (job.run.end == run.first) continue;
    if (!coding.refines()) {
      tasks.push_back({.id = id, .job = job});
      continue;
    }
    if (tasks.empty() || tasks.back().id != coding.base.segment)
      tasks.push_back({.id = coding.base.segment, .job = {.segment = job.segment->base}});
    tasks.back().refinements.push_back(job);
  }
}

void scatter_block(const RowJob& job, const BandShape& band, ByteView content,
                   const Section& target, uint32_t target_row, Sink& file) {
  for (size_t p = 0; p < band.shape.planes.size(); ++p) {
    const size_t row_bytes = band.shape.planes[p].row_bytes;
    if (const Plane& plane = target.planes[band.first_plane + p]; is_wanted(plane))
      scatter_rows(file, target, plane, target_row,
                   content.subspan(job.first * row_bytes, job.count * row_bytes));
    content = content.subspan(band.shape.plane_bytes(p));
  }
}

Digest write_skeleton(const Session& session, std::span<const Token> tokens, Sink& file) {
  if (!tokens.empty() && !session.layout.has_detached_tokens())
    file.write(session.layout.sections[0].planes[0].offset, bytes_of(tokens));
  return unpack_skeleton(session.skeleton, session.layout, tokens, file);
}

}  // namespace

Digest chunk_terms(const Session& session) {
  Digest digest;
  for (size_t a = 0; a < session.chunks.size(); ++a) {
    uint64_t offset = session.layout.arrays[a].offset;
    for (const Chunk& chunk : session.chunks[a])
      digest += chunk_term(std::exchange(offset, offset + chunk.size_bytes), chunk.block);
  }
  return digest;
}

void require_digest(const Session& session, Digest terms) {
  if (!digest_matches(terms, session.info.digest))
    fail(ErrorKind::kCorrupt, "it does not decode to the bytes that were packed");
}

RowSums SessionReader::verified_sums(const BandShape& band,
                                     const std::function<RowSums()>& decode) {
  // A block is verified for one shape and place, which a malformed archive could vary.
  const Digest key = block_id_of(
      band.shape, {band.block, {.low = band.first_plane, .high = band.shape.rows}}, band.chain);
  {
    const std::scoped_lock lock(mutex_);
    if (const auto found = verified_.find(key); found != verified_.end()) return found->second;
  }
  RowSums sums = decode();
  const std::scoped_lock lock(mutex_);
  if (verified_rows_ > kMostVerifiedRows) {
    verified_.clear();
    verified_rows_ = 0;
  }
  verified_rows_ += sums.size() + 8;  // An entry itself takes about as much as 8 sums.
  return verified_[key] = std::move(sums);
}

PathDecoder* SessionReader::path_decoder(const Session& session, size_t section) {
  const SessionCodec& codec = session_codec(session.info.codec);
  if (!codec.decodes_in_order(section)) return nullptr;
  std::unique_ptr<PathDecoder>& decoder = path_decoders_[session.info.codec];
  if (!decoder) decoder = codec.make_path_decoder(archive_, runtime_);
  return decoder.get();
}

Digest SessionReader::decode_rows(const Session& session, size_t section, uint32_t first_row,
                                  const Section& target, Sink* file) {
  const std::vector<PlaneShape> shapes = session.layout.sections[section].plane_shapes();
  Digest digest;
  const auto run_job = [&](const RowJob& job, const auto& block) {
    for (size_t b = job.run.first; b < job.run.end; ++b) {
      const BandShape& band = job.segment->bands[b];
      const auto decode = [&] { return block(b).sums; };
      const RowSums sums = file != nullptr ? decode() : verified_sums(band, decode);
      if (file != nullptr)
        scatter_block(job, band, block(b).content, target, job.row - first_row, *file);
      const Digest term =
          job.segment->coding.lossy
              ? lossy_rows_term(section, job.row, job.segment->lead, job.first, job.count)
              : rows_term(section, job.row, std::span(sums).subspan(job.first, job.count));
      runtime_.progress.advance(band.shape.size_bytes() / band.shape.rows * job.count);
      const std::scoped_lock lock(mutex_);
      digest += term;
    }
  };
  std::vector<RowTask> tasks;
  const auto run_tasks = [&] {
    // Those with refinements are the last and the longest, so they go first.
    std::ranges::stable_partition(tasks,
                                  [](const RowTask& task) { return !task.refinements.empty(); });
    runtime_.workers.run(tasks.size(), [&](size_t t, Workspace& space) {
      SegmentDecoder decoder(archive_, *tasks[t].job.segment, space);
      run_job(tasks[t].job, std::bind_front(&SegmentDecoder::band, &decoder));
      for (const RowJob& job : tasks[t].refinements) {
        SegmentDecoder refinement(archive_, *job.segment, space.for_base(), &decoder);
        run_job(job, std::bind_front(&SegmentDecoder::band, &refinement));
      }
    });
    tasks.clear();
  };
  PathDecoder* const in_order = path_decoder(session, section);
  const std::vector<Piece> pieces =
      pieces_of(archive_, session.spans[section], in_order != nullptr ? 0 : first_row);
  if (in_order != nullptr) in_order->follow(session, pieces);
  for (const Piece& piece : pieces) {
    if (piece.segment->coding.lossy && !session.info.is_lossy())
      fail(ErrorKind::kCorrupt, "an exact session has lossy rows");
    const uint32_t begin = std::max(piece.row, first_row);
    const uint32_t end = std::min(piece.row + piece.count, first_row + target.rows);
    if (begin >= end) continue;
    // Every thread would wait for the one that loads it.
    if (const Coding& coding = piece.segment->coding; coding.profile && !coding.has_base()) {
      if (coding.lossy) load_basis(archive_, coding, shapes, &runtime_.pool);
      if (!coding.lossy && file != nullptr) load_predictor(archive_, coding, &runtime_.pool);
    }
    const RowJob job{.segment = open_segment(archive_, *piece.segment, shapes),
                     .run = {.first = 0, .end = piece.segment->bands.size()},
                     .first = piece.first + begin - piece.row,
                     .count = end - begin,
                     .row = begin};
    if (in_order != nullptr) {
      run_job(job, std::bind_front(&PathDecoder::block, in_order, &piece - pieces.data()));
    } else {
      add_jobs(job, piece.id, target, tasks);
    }
    if (tasks.size() >= kBatchBlocks) run_tasks();
  }
  run_tasks();
  return digest;
}

void SessionReader::decode_array(const Session& session, size_t array, uint64_t offset,
                                 Sink* file) {
  const std::vector<Chunk>& chunks = session.chunks[array];
  std::vector<uint64_t> offsets;
  offsets.reserve(chunks.size());
  for (const Chunk& chunk : chunks)
    offsets.push_back(std::exchange(offset, offset + chunk.size_bytes));
  runtime_.workers.run(chunks.size(), [&](size_t c, Workspace& space) {
    const ElementType type = session.layout.arrays[array].type;
    const Chunk& chunk = chunks[c];
    if (file == nullptr) {
      const ChunkShape shape(type, chunk.size_bytes);
      verified_sums({.shape = shape.block(), .block = chunk.block, .chain = chunk.link()},
                    [&] { return load_chunk(archive_, type, chunk, space).sums; });
    } else {
      file->write(offsets[c], load_chunk(archive_, type, chunk, space).content);
    }
    runtime_.progress.advance(chunks[c].size_bytes);
  });
}

Digest SessionReader::decode_skeleton(const Session& session, Sink* file) {
  NullSink nowhere;
  if (!session.info.tokens) return write_skeleton(session, {}, file != nullptr ? *file : nowhere);
  const Section list = token_section(0, *session.info.tokens);
  if (file == nullptr) {
    Digest digest = decode_rows(session, 0, 0, list, nullptr);
    return digest += write_skeleton(session, token_cache_.read(session), nowhere);
  }
  std::vector<Token> tokens(list.rows);
  MemorySink sink(writable_bytes_of(tokens));
  Digest digest = decode_rows(session, 0, 0, list, &sink);
  return digest += write_skeleton(session, tokens, *file);
}

void SessionReader::decode(const Session& session, Sink* file) {
  const CacheLayout& layout = session.layout;
  Digest digest = decode_skeleton(session, file);
  for (size_t s = layout.has_tokens ? 1 : 0; s < layout.sections.size(); ++s) {
    digest += decode_rows(session, s, 0, layout.sections[s], file);
  }
  for (size_t a = 0; a < layout.arrays.size(); ++a)
    decode_array(session, a, layout.arrays[a].offset, file);
  require_digest(session, digest += chunk_terms(session));
}

void SessionReader::unpack(const Session& session, Sink& file) {
  if (session.info.is_tokens_only())
    fail(ErrorKind::kUnsupported, "'{}' has only its tokens, and no file", session.info.name);
  decode(session, &file);
}

void SessionReader::verify(const Session& session) {
  session.info.is_tokens_only() ? void(read_tokens(session)) : decode(session, nullptr);
}

void SessionReader::verify_quickly(const Session& session, uint32_t end_position) {
  std::vector<Digest> blocks;
  std::unordered_set<Digest, DigestHash> listed;
  const auto check_blocks = [&] {
    runtime_.workers.run(blocks.size(), [&](size_t b, Workspace& space) {
      archive_.read_block(blocks[b], space.coded);
    });
    for (const Digest block : blocks) verified_[block];
    blocks.clear();
    listed.clear();
  };
  const auto add = [&](Digest block) {
    if (!verified_.contains(block) && listed.insert(block).second) blocks.push_back(block);
    if (blocks.size() >= kBatchBlocks) check_blocks();
  };
  for (size_t s = 0; s < session.spans.size(); ++s) {
    const std::vector<PlaneShape> shapes = session.layout.sections[s].plane_shapes();
    for (const Piece& piece : pieces_of(archive_, session.spans[s])) {
      if (session.layout.sections[s].first_position + piece.row >= end_position) break;
      const auto segment = open_segment(archive_, *piece.segment, shapes);
      for (const BandShape& band : segment->bands) add(band.block);
      for (const Digest block : blocks_beneath(archive_, *segment)) add(block);
    }
  }
  for (const std::vector<Chunk>& chunks : session.chunks) {
    for (const Chunk& chunk : chunks) std::ranges::for_each(chunk.blocks(), add);
  }
  check_blocks();
  runtime_.progress.advance(session.info.source_bytes);
}

bool SessionReader::equals(const Session& session, const Source& file) {
  if (file.size() != session.info.source_bytes) return false;
  if (session.info.is_tokens_only())
    return gather_tokens(file, session.layout) == read_tokens(session);
  if (session.info.is_lossy() && source_digest(file) == session.info.source) {
    verify(session);
    return true;
  }
  ComparingSink sink(file);
  unpack(session, sink);
  return !sink.differs();
}

std::vector<Token> SessionReader::read_tokens(const Session& session) {
  std::vector<Token> tokens;
  if (!session.info.has_tokens_in_trie()) {
    tokens = session_codec(session.info.codec).decode_tokens(runtime_, session);
  } else {
    const std::span<const Token> cached = token_cache_.read(session);
    tokens.assign(cached.begin(), cached.end());
  }
  if (session.info.is_tokens_only() && !digest_matches(tokens_digest(tokens), session.info.digest))
    fail(ErrorKind::kCorrupt, "it does not decode to the tokens that were packed");
  return tokens;
}

std::vector<Token> SessionReader::read_indexed_tokens(const Session& session) {
  return session.info.is_tokens_only() ? std::vector<Token>() : read_tokens(session);
}

void SessionReader::read_skeleton(const Session& session, Sink& file) {
  write_skeleton(session, token_cache_.read(session), file);
}

void SessionReader::read_rows(const Session& session, size_t section, uint32_t first_row,
                              const Section& target, Sink& file) {
  decode_rows(session, section, first_row, target, &file);
}

void SessionReader::read_array(const Session& session, size_t array, uint64_t offset, Sink& file) {
  decode_array(session, array, offset, &file);
}

Digest SessionReader::rows_digest(const Session& session, size_t section, uint32_t begin,
                                  uint32_t end) {
  if (begin == end) return {};
  return decode_rows(session, section, begin,
                     {.rows = end - begin, .planes = session.layout.sections[section].planes},
                     nullptr);
}

}  // namespace kvtrie
