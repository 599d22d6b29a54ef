#include "tools/python/remedies.h"

namespace kvtrie {

std::string_view python_remedy(Remedy remedy) {
  switch (remedy) {
    case Remedy::kNone:
    // Only the command line runs a server.
    case Remedy::kGiveServer:
    case Remedy::kGiveApiPrefix:
    case Remedy::kGiveSlotFolder:
    case Remedy::kGiveItsSlotFolder:
    case Remedy::kChooseAddress:
      break;
    case Remedy::kListSessions:
      return "Archive.list() gives the names";
    case Remedy::kReplaceSession:
      return "give replace=True, or another name";
    case Remedy::kReplaceCopy:
      return "replace=True replaces it";
    case Remedy::kOverwriteFile:
      return "overwrite=True replaces it";
    case Remedy::kCopyInto:
      return "Archive.copy_into() adds one archive's sessions to another";
    case Remedy::kGiveModel:
      return "give that as model=";
    case Remedy::kGiveItsSettings:
      return "give the model that made it as model=";
    case Remedy::kRecordModel:
      return "Archive.label() records a session's model";
    case Remedy::kGiveHeads:
      return "give model=, or record it with Archive.label()";
    case Remedy::kGiveRotation:
      return "give rotated=True, or False if it is from before llama.cpp build 8619";
    case Remedy::kGiveRotationOff:
      return "give rotated=False if yours does not rotate";
    case Remedy::kLeaveOutRotation:
      return "leave out rotated=";
    case Remedy::kGiveItsCacheTypes:
      return "the cache types must be those that it was made with";
    case Remedy::kRecordRopeFactors:
      return "the label rope-factors, set to long or short, records them";
    case Remedy::kRaiseContext:
      return "shorten it";
    case Remedy::kLowerContext:
      return "allow a smaller context";
    case Remedy::kAimAboveFloor:
      return "allow more, or give quality=, which counts from the floor";
    case Remedy::kAllowMoreDivergence:
      return "allow more, or use codec=\"exact\"";
    case Remedy::kTrainProfile:
      return "Archive.train() makes one";
    case Remedy::kTrainLossyProfile:
      return "make one with kvtrie.transformers.train(), and give it as profile=";
    case Remedy::kChooseCodecWithoutModel:
      return "use codec=\"exact\" or \"lossy\", or \"tokens\" below level 9";
    case Remedy::kShortenPrefix:
      return "give a smaller prefix=";
    case Remedy::kConvertToTensors:
      return "give format=\"safetensors\" or \"hdf5\"";
    case Remedy::kTrustLossy:
      return "trust=\"lossy\" lets it be used";
    case Remedy::kTrustUnrecorded:
      return "Archive.label() or trust=\"any\" lets it be used";
    case Remedy::kRepair:
      return "Archive.repair() saves what is left";
    case Remedy::kHealOrRepair:
      return "add the originals again, remove them, or call Archive.repair()";
    case Remedy::kCompact:
      return "call Archive.compact() first";
    case Remedy::kCompactWithModel:
      return "Archive.compact(model=...) does that";
    case Remedy::kRecodeBeforeEvicting:
      return "compact with codec= first and with max_bytes= afterwards";
    case Remedy::kRaiseSessionLimit:
      return "kvtrie's program can raise that limit";
    case Remedy::kRaiseSizeLimit:
      return "raise max_bytes=, or pin fewer if any are pinned";
    case Remedy::kFreeSpace:
      return "free some, or give a smaller max_bytes=";
  }
  return {};
}

}  // namespace kvtrie
