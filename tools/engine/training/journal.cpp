#include "tools/engine/training/journal.h"

#include <algorithm>
#include <cmath>
#include <fstream>
#include <nlohmann/json.hpp>

#include "codec/error.h"
#include "format/os/file.h"

namespace kvtrie {

using Json = nlohmann::json;

Journal::Journal(std::filesystem::path path, std::string subject)
    : path_(std::move(path)), subject_(std::move(subject)) {
  try {
    const Json kept = Json::parse(std::ifstream(path_));
    if (kept.at("subject") == subject_) kept.at("steps").get_to(steps_);
  } catch (const std::exception&) {
    steps_.clear();
  }
}

Journal::Numbers Journal::recall(const std::string& step, size_t count,
                                 const std::function<Numbers()>& take) {
  if (const auto found = steps_.find(step); found != steps_.end() && found->second.size() == count)
    return found->second;
  Numbers numbers = take();
  if (!std::ranges::all_of(numbers, [](double number) { return std::isfinite(number); }))
    fail(ErrorKind::kUnsupported, "the model's answers to the probes are not finite");
  steps_[step] = numbers;
  if (path_.empty()) return numbers;
  const std::unique_ptr<File> file = local_file_system().create(path_);
  file->write(0, bytes_of(Json{{"subject", subject_}, {"steps", steps_}}.dump()));
  file->publish(true);
  return numbers;
}

}  // namespace kvtrie
