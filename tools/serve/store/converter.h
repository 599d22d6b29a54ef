#pragma once

#include "tools/serve/llama/server_traits.h"
#include "tools/serve/store/space_keeper.h"

namespace kvtrie {

// The trainer has measured a sample of this model's sessions, and so they may become lossy.
struct Approval {
  ServedModel model;
  std::shared_ptr<const ProfileFile>
      new_profile;        // This is null if the archive or the user has it already.
  double size_share = 0;  // of a lossy session, beside its slot file
};

// The converter makes the proxy's exact sessions lossy (tools/library/lossy_conversion.h), within
// the size limit. One thread at a time may use it, and its functions throw ArchiveBusy.
class Converter {
 public:
  Converter(Repository& repository, SpaceKeeper& space, SlotFolder& folder,
            const CodingSpec& coding, Counters& counters)
      : repository_(repository),
        space_(space),
        folder_(folder),
        coding_(coding),
        counters_(counters) {}

  // Stores any new profile. Until this is called, none of that model's sessions is converted.
  void approve(Approval approval);

  // Converts sessions whose exact rows have `wanted_bytes`, but spares the latest, up to
  // `spared_bytes`.
  SpaceKeeper::Shrunk convert(uint64_t wanted_bytes, uint64_t spared_bytes,
                              const std::function<bool()>& should_pause);

 private:
  bool converts_states(Archive& archive, const Approval& approval) const;
  SpaceKeeper::Shrunk convert_model(const Approval& approval, uint64_t& wanted_bytes,
                                    uint64_t spared_bytes,
                                    const std::function<bool()>& should_pause);
  // Returns the bytes that it added, or nothing if there is no room, or converting would not repay.
  std::optional<uint64_t> convert_one(const Approval& approval, const std::string& name,
                                      uint64_t freed_bytes);

  Repository& repository_;
  SpaceKeeper& space_;
  SlotFolder& folder_;
  const CodingSpec& coding_;
  Counters& counters_;
  std::vector<Approval> approvals_;  // The model that was used last comes last.
  bool has_told_of_room_ = false;
  std::set<std::string> failed_;  // These are not tried again.
};

}  // namespace kvtrie
