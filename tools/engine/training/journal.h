#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <string>
#include <vector>

namespace kvtrie {

// A journal keeps the results of the steps that cost the model's time, so that training which was
// stopped need not take those again. Losing it costs only that time.
class Journal {
 public:
  using Numbers = std::vector<double>;

  // This one keeps nothing beyond its own life.
  Journal() = default;
  // This one is kept in a file. What that has of another `subject`, or what is damaged, is passed
  // over.
  Journal(std::filesystem::path path, std::string subject);

  // Returns the `count` numbers that were recorded for the step, or else takes it and records them.
  Numbers recall(const std::string& step, size_t count, const std::function<Numbers()>& take);

 private:
  std::filesystem::path path_;
  std::string subject_;
  std::map<std::string, Numbers> steps_;
};

}  // namespace kvtrie
