// This target feeds all that turns stored tokens into text, and the serving record.

#include <cstdlib>
#include <numeric>

#include "tests/fuzz/targets.h"
#include "tools/formats/gguf/model_vocabulary.h"
#include "tools/library/conversation_groups.h"
#include "tools/library/conversation_titles.h"
#include "tools/library/serving_record.h"

namespace kvtrie::test {
namespace {

template <class Work>
void unless_refused(const Work& work) try {
  work();
} catch (const Error&) {
  return;
}

// Reads lists of tokens that part from one another, as a search of the trie does.
void read_chats(const Vocabulary& vocabulary) {
  std::vector<Token> tokens(std::min<size_t>(vocabulary.size(), 200) + 4);
  std::iota(tokens.begin(), tokens.end(), -3);
  Transcript transcript(vocabulary);
  ConversationGroups groups;
  for (const size_t common : {size_t{0}, tokens.size() - 1, tokens.size() / 2, size_t{1}}) {
    std::reverse(tokens.begin() + static_cast<ptrdiff_t>(common), tokens.end());
    const size_t kept = transcript.read(tokens, common);
    Transcript fresh(vocabulary);
    fresh.read(tokens);
    if (transcript.plain_text() != fresh.plain_text()) std::abort();
    opening_title(transcript);
    title_from(transcript, common);
    transcript.describe_place(common);
    groups.add(
        {.tokens = static_cast<uint32_t>(tokens.size()), .common = static_cast<uint32_t>(common)},
        &transcript, kept);
  }
  groups.finish();
}

}  // namespace

void fuzz_text(ByteView input) {
  unless_refused([&] { read_chats(Vocabulary::decode(input)); });
  unless_refused([&] { read_chats(hugging_face_vocabulary(text_of(input))); });
  unless_refused([&] {
    ServingRecord record = ServingRecord::decode(input);
    record.add(ServingRecord(record));
    record.price_restores();
    if (ServingRecord::decode(record.encode()).encode() != record.encode()) std::abort();
  });
}

std::vector<Bytes> text_seeds() {
  Vocabulary vocabulary;
  for (const char* const piece :
       {"<s>", "<|im_start|>", "system\n", "é", "<|im_end|>\n", "<|user|>", "<a>b</a>", "Hi",
        "[/INST]", "Yes", "</s>", "<|im_start|>user\n", "<tool_response>"})
    vocabulary.add(piece);
  const ServingRecord record{
      .models = {{1, {.name = "m", .totals = {.restored_tokens = 9, .timed_tokens = 2}}}},
      .misses = {{.model = "m", .reason = "r", .session = "s", .position = 3}},
      .upstreams = {{2, true}}};
  std::vector<Bytes> seeds{vocabulary.encode(), record.encode()};
  for (const std::string_view json :
       {R"({"decoder": {"type": "ByteLevel"}, "model": {"vocab": {"Ġa": 0, "Ã©": 2}},)"
        R"( "added_tokens": [{"id": 1, "content": "<|user|>"}]})",
        R"({"decoder": {"decoders": [{}]}, "model": {"vocab": [["▁a", 0], ["<0x0A>", -1]]}})"})
    seeds.emplace_back(json.begin(), json.end());
  return seeds;
}

}  // namespace kvtrie::test
