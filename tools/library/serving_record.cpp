#include "tools/library/serving_record.h"

namespace kvtrie {
namespace {

// The record is written anew every few seconds while clients are served, so it is kept small.
constexpr size_t kMostMisses = 20;
constexpr size_t kMostUpstreams = 16;

// These are in the order in which they are stored.
constexpr std::array kTotals{&ServingTotals::requests,        &ServingTotals::prompt_tokens,
                             &ServingTotals::reused_tokens,   &ServingTotals::restores,
                             &ServingTotals::restored_tokens, &ServingTotals::restore_us,
                             &ServingTotals::timed_tokens,    &ServingTotals::timed_us,
                             &ServingTotals::priced_tokens,   &ServingTotals::saved_us};

Digest note_key() { return digest_of(bytes_of(std::string_view("serving"))); }

template <class List>
void keep_last(List& list, size_t most) {
  if (list.size() > most) list.erase(list.begin(), list.end() - static_cast<ptrdiff_t>(most));
}

}  // namespace

ServingTotals& ServingTotals::operator+=(const ServingTotals& more) {
  for (const auto total : kTotals) this->*total += more.*total;
  return *this;
}

ServingRecord ServingRecord::decode(ByteView content) {
  ByteReader in(content, "the serving record");
  ServingRecord record;
  for (size_t left = in.count(kTotals.size(), "number of models"); left > 0; --left) {
    Model& model = record.models[in.u64()];
    model.name = in.text(kMaxLabelBytes, "model name");
    for (const auto total : kTotals) model.totals.*total = in.varint();
  }
  for (size_t left = in.bounded(kMostMisses, "number of misses"); left > 0; --left) {
    record.misses.push_back({.time_s = in.signed_varint(),
                             .count = in.varint(),
                             .model = in.text(kMaxLabelBytes, "model name"),
                             .reason = in.text(kMaxLabelBytes, "reason"),
                             .session = in.text(kMaxNameBytes, "name"),
                             .position = in.bounded(kMaxRows, "position")});
  }
  for (size_t left = in.bounded(kMostUpstreams, "number of servers"); left > 0; --left) {
    const uint64_t signature = in.u64();
    record.upstreams.emplace_back(signature, in.bounded(true, "flag"));
  }
  in.finish();
  return record;
}

Bytes ServingRecord::encode() const {
  Bytes content;
  ByteWriter out(content);
  out.varint(models.size());
  for (const auto& [key, model] : models) {
    out.u64(key);
    out.text(model.name);
    for (const auto total : kTotals) out.varint(model.totals.*total);
  }
  out.varint(misses.size());
  for (const Miss& miss : misses) {
    out.signed_varint(miss.time_s);
    out.varint(miss.count);
    for (const std::string* const text : {&miss.model, &miss.reason, &miss.session})
      out.text(*text);
    out.varint(miss.position);
  }
  out.varint(upstreams.size());
  for (const auto& [signature, is_tainted] : upstreams) {
    out.u64(signature);
    out.u8(is_tainted ? 1 : 0);
  }
  return content;
}

ServingRecord ServingRecord::read(Archive& archive) {
  ServingRecord record;
  if (const std::optional<Bytes> content = read_note(archive, note_key()))
    survives_damage([&] { record = decode(*content); });
  return record;
}

void ServingRecord::write(ArchiveWriter& archive) const { archive.put_note(note_key(), encode()); }

ServingTotals ServingRecord::totals() const {
  ServingTotals all;
  for (const auto& [key, model] : models) all += model.totals;
  return all;
}

void ServingRecord::add(const ServingRecord& later) {
  for (const auto& [key, model] : later.models) {
    models[key].name = model.name;
    models[key].totals += model.totals;
  }
  for (Miss miss : later.misses) {
    const auto same = std::ranges::find_if(misses, [&](const Miss& old) {
      return old.reason == miss.reason && old.model == miss.model;
    });
    if (same != misses.end()) {
      miss.count += same->count;
      misses.erase(same);
    }
    misses.push_back(std::move(miss));
  }
  for (const auto& upstream : later.upstreams) {
    std::erase_if(upstreams, [&](const auto& old) { return old.first == upstream.first; });
    upstreams.push_back(upstream);
  }
  keep_last(misses, kMostMisses);
  keep_last(upstreams, kMostUpstreams);
}

void ServingRecord::price_restores() {
  for (auto& [key, model] : models) {
    ServingTotals& totals = model.totals;
    if (totals.timed_tokens == 0 || totals.priced_tokens >= totals.restored_tokens) continue;
    totals.saved_us +=
        (totals.restored_tokens - totals.priced_tokens) * (totals.timed_us / totals.timed_tokens);
    totals.priced_tokens = totals.restored_tokens;
  }
}

void record_removal(ArchiveWriter& archive, std::span<const std::string> names) {
  ServingRecord record = ServingRecord::read(archive);
  if (record.is_empty()) return;
  std::erase_if(record.misses,
                [&](const Miss& miss) { return std::ranges::count(names, miss.session) != 0; });
  for (auto& [signature, is_tainted] : record.upstreams) is_tainted = true;
  record.write(archive);
}

void copy_serving_record(Archive& from, ArchiveWriter& to) { copy_note(from, note_key(), to); }

}  // namespace kvtrie
