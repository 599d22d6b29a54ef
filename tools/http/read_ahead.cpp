#include "tools/http/read_ahead.h"

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "codec/error.h"

namespace kvtrie {
namespace {

// A streamed token takes about 250 bytes, so this holds a reply of over 200,000.
constexpr uint64_t kMostUnreadBytes = uint64_t{64} << 20;

class ReadAhead {
 public:
  ReadAhead(NextPiece next, std::function<void()> cancel, MemoryBudget& budget)
      : cancel_(std::move(cancel)),
        budget_(budget),
        thread_([this](NextPiece source) { read_all(source); }, std::move(next)) {}
  ~ReadAhead() { cancel_(); }
  ReadAhead(const ReadAhead&) = delete;
  ReadAhead& operator=(const ReadAhead&) = delete;

  std::string take() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return !pieces_.empty() || has_ended_; });
    if (pieces_.empty()) {
      if (!is_whole_) fail(ErrorKind::kIo, "the reply broke off");
      return {};
    }
    std::string piece = std::move(pieces_.front().first);
    pieces_.pop_front();
    unread_bytes_ -= piece.size();
    return piece;
  }

 private:
  void read_all(NextPiece& next) {
    bool is_whole = false;
    try {
      std::string piece;
      while (!(piece = next()).empty() && add(piece)) {
      }
      is_whole = piece.empty();
    } catch (const std::exception&) {
      is_whole = false;
    }
    next = nullptr;  // This closes the connection, which ends the work behind it.
    const std::scoped_lock lock(mutex_);
    has_ended_ = true;
    is_whole_ = is_whole;
    changed_.notify_one();
  }

  bool add(const std::string& piece) {
    MemoryBudget::Claim claim = budget_.try_claim(piece.size());
    const std::scoped_lock lock(mutex_);
    unread_bytes_ += piece.size();
    // A client that keeps up is served even when the budget is spent.
    if ((!claim && !pieces_.empty()) || unread_bytes_ > kMostUnreadBytes) return false;
    pieces_.emplace_back(piece, std::move(claim));
    changed_.notify_one();
    return true;
  }

  std::function<void()> cancel_;
  MemoryBudget& budget_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::pair<std::string, MemoryBudget::Claim>> pieces_;
  uint64_t unread_bytes_ = 0;
  bool has_ended_ = false;
  bool is_whole_ = false;
  std::jthread thread_;
};

}  // namespace

NextPiece read_ahead(NextPiece next, std::function<void()> cancel, MemoryBudget& budget) {
  return [ahead = std::make_shared<ReadAhead>(std::move(next), std::move(cancel), budget)] {
    return ahead->take();
  };
}

}  // namespace kvtrie
