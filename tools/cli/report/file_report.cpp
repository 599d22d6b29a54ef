#include "tools/cli/report/file_report.h"

#include <fmt/ranges.h>

#include "tools/cli/terminal/json.h"
#include "tools/cli/terminal/text.h"

namespace kvtrie {
namespace {

// Returns a text such as "30 x 192 f16" for each run of equal records.
std::string describe(const std::vector<TensorRecord>& records) {
  std::vector<std::string> runs;
  for (size_t first = 0, end = 0; first < records.size(); first = end) {
    const TensorRecord& record = records[first];
    while (end < records.size() && records[end].type == record.type &&
           records[end].row_bytes == record.row_bytes)
      ++end;
    runs.push_back(fmt::format("{} x {} {}", end - first, values_in(record.type, record.row_bytes),
                               traits(record.type).name));
  }
  return runs.empty() ? "none" : fmt::format("{}", fmt::join(runs, " + "));
}

std::string describe_positions(const CellGroup& group) {
  constexpr size_t kMostListed = 8;
  std::vector<PositionRun> runs = group.runs;
  std::ranges::sort(runs, {}, &PositionRun::first_cell);
  std::vector<std::string> parts;
  for (const PositionRun& run : std::span(runs).first(std::min(runs.size(), kMostListed))) {
    parts.push_back(fmt::format("{}-{}", run.first_position, run.first_position + run.count - 1));
  }
  return fmt::format("{}{}", fmt::join(parts, ","), runs.size() > kMostListed ? ",..." : "");
}

void add_section(const LlamaSection& section, const CellGroup& group, Json& sections,
                 std::string& text) {
  Json entry{{"kind", section.recurrent ? "recurrent" : "attention"},
             {"cells", group.cells},
             {"positions", describe_positions(group)},
             {"layers", group.layers}};
  if (section.recurrent) {
    entry["states"] = describe(group.keys);
    text += fmt::format("  recurrent: {}, states {}\n", counted(group.cells, "cell"),
                        describe(group.keys));
  } else {
    entry.update({{"streams", section.streams},
                  {"k", describe(group.keys)},
                  {"v", describe(group.values)},
                  {"v_transposed", group.values_transposed},
                  {"cell_extra_bytes", 4 * section.extra_words},
                  {"rotation", group.rotation ? Json(*group.rotation) : Json()}});
    text += fmt::format(
        "  attention: {} at {}, K {}, V {}{}{}{}{}\n", counted(group.cells, "cell"),
        describe_positions(group), describe(group.keys), describe(group.values),
        group.values_transposed ? ", transposed" : "",
        section.streams > 1 ? fmt::format(", {} streams", section.streams) : "",
        section.extra_words != 0 ? ", M-RoPE cells" : "",
        group.rotation && (*group.rotation)[0] + (*group.rotation)[1] != 0 ? ", rotated" : "");
  }
  sections.push_back(entry);
}

void inspect_tensors(const File& file, const Import& import, Context& context) {
  const CacheLayout& layout = import.layout;
  std::string text =
      printable(fmt::format(
          "{}: {}, {}, {}", file.path().string(), import.info.format, human_size(file.size()),
          layout.has_tokens ? counted(import.tokens.size(), "token") : "no token ids")) +
      "\n";
  Json sections = Json::array();
  for (const Section& section : std::span(layout.sections).subspan(layout.has_tokens ? 1 : 0)) {
    std::array<std::vector<TensorRecord>, 3> by_role;
    for (const Plane& plane : section.planes)
      by_role[static_cast<size_t>(plane.role)].push_back(
          {.type = plane.shape.type, .row_bytes = plane.shape.row_bytes});
    const auto& [scales, keys, values] = by_role;
    const std::string positions =
        fmt::format("{}-{}", section.first_position, section.first_position + section.rows - 1);
    sections.push_back({{"kind", "attention"},
                        {"cells", section.rows},
                        {"positions", positions},
                        {"layers", keys.size()},
                        {"heads", section.planes.front().heads},
                        {"k", describe(keys)},
                        {"v", describe(values)}});
    text += fmt::format(
        "  attention: {} at {}, {}, K {}, V {}{}{}\n", counted(section.rows, "cell"), positions,
        counted(section.planes.front().heads, "head"), describe(keys), describe(values),
        scales.empty() ? "" : ", with scales and biases", section.sliding ? ", sliding" : "");
  }
  if (!layout.arrays.empty())
    text += fmt::format("  {}\n", counted(layout.arrays.size(), "other tensor"));
  if (!import.warning.empty())
    context.warn(fmt::format("{} {}", file.path().string(), import.warning));
  if (!context.wants_json()) return context.print(text);
  context.print_json({{"format", import.info.format},
                      {"tokens", layout.has_tokens ? Json(import.tokens.size()) : Json()},
                      {"source_bytes", file.size()},
                      {"sections", sections}});
}

}  // namespace

void inspect_cache(const File& file, Context& context) {
  if (file.size() == 0) fail(ErrorKind::kCorrupt, "{} is empty", file.path().string());
  const Import import = import_file(file);
  if (!import.llama && import.info.format != "opaque")
    return inspect_tensors(file, import, context);
  if (!import.llama) {
    if (context.wants_json()) {
      return context.print_json({{"format", "opaque"},
                                 {"tokens", nullptr},
                                 {"source_bytes", file.size()},
                                 {"truncated", import.info.cut_short}});
    }
    return context.print(printable(fmt::format("{} ({}) {}", file.path().string(),
                                               human_size(file.size()), import.warning)) +
                         "\n");
  }
  const LlamaState& state = *import.llama;
  std::string text =
      printable(fmt::format("{}: llama.cpp {} ({} version {}), {}, {}", file.path().string(),
                            state.whole_context ? state.architecture + " context" : "slot",
                            state.format(), state.version, human_size(file.size()),
                            counted(state.tokens, "token"))) +
      "\n";
  Json sections = Json::array();
  for (const LlamaSection& section : state.body) {
    for (const CellGroup& group : section.groups) add_section(section, group, sections, text);
  }
  if (state.media != 0) text += fmt::format("  media: {}\n", state.media);
  if (state.checkpoints != 0)
    text += fmt::format("  trailer: {}\n", counted(state.checkpoints, "checkpoint"));
  if (state.has_draft) text += "  trailer: a draft model's state\n";
  if (state.tail_bytes != 0)
    text += fmt::format("  tail: {} of no known meaning\n", counted(state.tail_bytes, "byte"));
  if (!context.wants_json()) return context.print(text);
  context.print_json({{"format", state.format()},
                      {"version", state.version},
                      {"tokens", state.tokens},
                      {"source_bytes", file.size()},
                      {"sections", sections},
                      {"media", state.media},
                      {"checkpoints", state.checkpoints},
                      {"draft", state.has_draft},
                      {"tail_bytes", state.tail_bytes}});
}

void inspect_profile(const File& file, Context& context) {
  const ProfileFile stored = ProfileFile::read(file);
  const Profile& profile = stored.profile();
  std::string text =
      printable(fmt::format("{}: a profile for {}, {}, from {}", file.path().string(),
                            profile.identity.describe(), human_size(file.size()),
                            counted(profile.rows, "token"))) +
      "\n";
  Json predictors = Json::array();
  uint64_t lossy_bytes = 0;
  bool is_wide = false;
  uint64_t state_values = 0;
  for (size_t i = 0; i < profile.predictors.size(); ++i) {
    const SectionKind& kind = profile.predictors[i].kind;
    const ByteView bytes = stored.predictor_bytes(i);
    if (profile.predictors[i].role == PredictorRole::kStateSteps) {
      for (const ArraySteps& array : read_state_steps(bytes).arrays) state_values += array.values;
      continue;
    }
    if (profile.predictors[i].role != PredictorRole::kExact) {
      read_basis(bytes, kind.widths, layout_of(profile.predictors[i].role));
      lossy_bytes += bytes.size();
      is_wide = is_wide || layout_of(profile.predictors[i].role) == BasisLayout::kWide;
      continue;
    }
    size_t weights = 0;
    size_t values = 0;
    bool has_bytes = false;
    for (const PlanePredictor& plane : read_predictor(bytes, kind.widths, run_serially, true)) {
      has_bytes = plane.has_bytes();
      weights += plane.weight_count();
      values += plane.width();
    }
    const size_t cost = weights / std::max<size_t>(values, 1);
    const int level = profile.predictors[i].level;
    text += fmt::format("  from level {}: {}, {} multiply-adds a value of {} bits, {}\n", level,
                        kind.describe(), cost, has_bytes ? 8 : 16, human_size(bytes.size()));
    predictors.push_back({{"level", level},
                          {"planes", kind.widths.size()},
                          {"sliding", kind.sliding},
                          {"multiply_adds", cost},
                          {"product_bits", has_bytes ? 8 : 16},
                          {"bytes", bytes.size()}});
  }
  Json calibration = Json::array();
  std::vector<std::string> measured;
  const float floor = floor_of(profile.calibration);
  for (const Calibration& point : std::span(profile.calibration).subspan(floor != 0 ? 1 : 0)) {
    calibration.push_back({{"step_level", point.step_level}, {"mean_kl", json_of(point.kl)}});
    measured.push_back(fmt::format("{:.2g}", point.kl));
  }
  text += measured.empty()
              ? "  lossy: none, as that is trained through the model\n"
              : fmt::format("  lossy: {}{}, calibrated at a KL of {}\n", human_size(lossy_bytes),
                            is_wide ? " in wide bases" : "", fmt::join(measured, ", "));
  if (state_values != 0)
    text += fmt::format("  lossy states: measured, of {} values\n", state_values);
  if (floor != 0) text += fmt::format("  the engine's noise floor: {:.2g}\n", floor);
  if (!context.wants_json()) return context.print(text);
  context.print_json({{"format", "profile"},
                      {"model", profile.identity.is_known() ? Json(profile.identity.name) : Json()},
                      {"profile_bytes", file.size()},
                      {"tokens", profile.rows},
                      {"predictors", predictors},
                      {"lossy_bytes", lossy_bytes},
                      {"wide", is_wide},
                      {"state_values", state_values},
                      {"floor_kl", floor != 0 ? json_of(floor) : Json()},
                      {"calibration", calibration}});
}

}  // namespace kvtrie
