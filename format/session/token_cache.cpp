#include "format/session/token_cache.h"

#include <algorithm>
#include <ranges>

#include "format/trie/segment_coder.h"

namespace kvtrie {
namespace {

// The cache is emptied at 16 MiB. An entry itself takes about as much as 24 tokens.
constexpr size_t kMostCachedTokens = size_t{4} << 20;
constexpr size_t kTokensInEntry = 24;

}  // namespace

TokenCache::Decoded& TokenCache::decode(Digest id) {
  if (const auto found = segments_.find(id); found != segments_.end()) return found->second;
  const std::shared_ptr<const Segment> segment = archive_.read_segment(id);
  const std::vector<PlaneShape> shapes = token_section(0, segment->rows).plane_shapes();
  const std::shared_ptr<const OpenSegment> open = open_segment(archive_, *segment, shapes);
  Decoded decoded{.parent = segment->parent, .tokens = std::vector<Token>(segment->rows)};
  runtime_.workers.run(1, [&](size_t, Workspace& space) {
    std::ranges::copy(SegmentDecoder(archive_, *open, space).band(0).content,
                      writable_bytes_of(decoded.tokens).begin());
  });
  runtime_.progress.check_cancelled();
  cached_tokens_ += segment->rows + kTokensInEntry;
  return segments_[id] = std::move(decoded);
}

void TokenCache::make_room() {
  if (cached_tokens_ <= kMostCachedTokens) return;
  segments_.clear();
  path_.clear();
  cached_tokens_ = 0;
}

// Makes the span's tokens the list. Returns false, and changes nothing, unless the span is whole
// and begins with the first row of a segment, as those of every writer do.
bool TokenCache::follow(const Span& span) {
  std::vector<Step> fresh;
  size_t kept_steps = 0;
  size_t kept_tokens = 0;
  TriePlace place = span.end;
  for (uint32_t end = span.rows; end != 0; end = fresh.back().start) {
    if (place.rows == 0 || place.rows > end || fresh.size() == kMaxSegmentsInSection) return false;
    Decoded& segment = decode(place.segment);
    if (place.rows > segment.tokens.size()) return false;
    fresh.push_back({.segment = &segment, .start = end - place.rows});
    place = segment.parent;
    const size_t step = segment.step;
    if (step < path_.size() && path_[step].segment == &segment &&
        path_[step].start == fresh.back().start) {
      kept_steps = step;
      kept_tokens =
          std::min<size_t>(end, step + 1 < path_.size() ? path_[step + 1].start : list_.size());
      break;
    }
  }
  if (kept_steps + fresh.size() > kMaxSegmentsInSection) return false;
  path_.resize(kept_steps);
  list_.resize(span.rows);
  uint32_t end = span.rows;
  for (const Step& step : fresh) {
    std::copy_n(step.segment->tokens.begin(), end - step.start, &list_[step.start]);
    end = step.start;
  }
  for (const Step& step : std::views::reverse(fresh)) {
    step.segment->step = path_.size();
    path_.push_back(step);
  }
  unchanged_ = kept_tokens;
  return true;
}

std::span<const Token> TokenCache::read(const Session& session) {
  make_room();
  if (session.info.tokens && session.spans.front().size() == 1 &&
      follow(session.spans.front().front()))
    return list_;
  list_ = read_from(session, 0);
  path_.clear();
  unchanged_ = 0;
  return list_;
}

std::vector<Token> TokenCache::read_from(const Session& session, uint32_t first) {
  std::vector<Token> tokens;
  if (!session.info.tokens) return tokens;
  make_room();
  for (const Piece& piece : pieces_of(archive_, session.spans.front(), first)) {
    const auto start = decode(piece.id).tokens.begin() + piece.first;
    tokens.insert(tokens.end(), start + (std::max(first, piece.row) - piece.row),
                  start + piece.count);
  }
  return tokens;
}

}  // namespace kvtrie
