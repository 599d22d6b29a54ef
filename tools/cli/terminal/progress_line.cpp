#include "tools/cli/terminal/progress_line.h"

#include "codec/error.h"
#include "tools/cli/terminal/text.h"

namespace kvtrie {
namespace {

constexpr std::chrono::milliseconds kRedrawAfter{250};
constexpr std::string_view kEraseLine = "\r\x1b[K";

}  // namespace

void ProgressLine::begin(std::string_view label, uint64_t total, WorkUnit unit) {
  erase();
  const std::scoped_lock lock(mutex_);
  label_ = label;
  unit_ = unit;
  total_ = total;
  done_ = 0;
  start_ = Clock::now();
  next_draw_ = start_ + kRedrawAfter;
}

void ProgressLine::advance(uint64_t amount) {
  if (environment_.interrupted != nullptr && *environment_.interrupted)
    fail(ErrorKind::kInterrupted, "interrupted");
  if (!visible_) return;
  const std::scoped_lock lock(mutex_);
  done_ = std::min(done_ + amount, total_);
  const Clock::time_point now = Clock::now();
  if (total_ == 0 || now < next_draw_) return;
  next_draw_ = now + kRedrawAfter;
  std::string line = fmt::format("{}{} {}%", kEraseLine, label_, 100 * done_ / total_);
  if (done_ != 0) {
    const double rate =
        static_cast<double>(done_) / std::chrono::duration<double>(now - start_).count();
    const auto left_s = static_cast<uint64_t>(static_cast<double>(total_ - done_) / rate);
    const auto whole_rate = static_cast<uint64_t>(rate);
    if (unit_ != WorkUnit::kSteps) {
      line += fmt::format(
          ", {}/s", unit_ == WorkUnit::kBytes
                        ? human_size(whole_rate)
                        : counted(whole_rate, unit_ == WorkUnit::kTokens ? "token" : "plane"));
    }
    line += fmt::format(", {}:{:02} left", left_s / 60, left_s % 60);
  }
  environment_.err(line);
  drawn_ = true;
}

void ProgressLine::erase() {
  const std::scoped_lock lock(mutex_);
  if (std::exchange(drawn_, false)) environment_.err(kEraseLine);
}

}  // namespace kvtrie
