#include "tools/api/remedies.h"

namespace kvtrie {

std::string_view cpp_remedy(Remedy remedy) {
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
      return "Store::list gives the names";
    case Remedy::kReplaceSession:
      return "set `replace` in the options, or choose another name";
    case Remedy::kReplaceCopy:
      return "set `replace` in the options to replace it";
    case Remedy::kOverwriteFile:
      return "set `overwrite` in the options to replace it";
    case Remedy::kCopyInto:
      return "Store::copy_into adds one archive's sessions to another";
    case Remedy::kGiveModel:
      return "pass that as the Model, which Store::check takes for verifying";
    case Remedy::kGiveItsSettings:
      return "pass the Model that made it";
    case Remedy::kRecordModel:
      return "Store::label records a session's model";
    case Remedy::kGiveHeads:
      return "pass the Model, or record it with Store::label";
    case Remedy::kGiveRotation:
      return "set `rotated`, which is false for a cache from before llama.cpp build 8619";
    case Remedy::kGiveRotationOff:
      return "set `rotated` to false if yours does not rotate";
    case Remedy::kLeaveOutRotation:
      return "leave `rotated` unset";
    case Remedy::kGiveItsCacheTypes:
      return "the cache types must be those that it was made with";
    case Remedy::kRecordRopeFactors:
      return "the label rope-factors, set to long or short, records them";
    case Remedy::kRaiseContext:
      return "shorten it";
    case Remedy::kLowerContext:
      return "allow a smaller context";
    case Remedy::kAimAboveFloor:
      return "allow more, or set `quality`, which counts from the floor";
    case Remedy::kAllowMoreDivergence:
      return "allow more, or choose the codec exact";
    case Remedy::kTrainProfile:
      return "kvtrie's program or its Python package trains one";
    case Remedy::kTrainLossyProfile:
      return "train one with kvtrie's program or its Python package, and set `profile` in the "
             "options";
    case Remedy::kChooseCodecWithoutModel:
      return "choose the codec exact or lossy, or tokens below level 9";
    case Remedy::kShortenPrefix:
      return "set a smaller `prefix`";
    case Remedy::kConvertToTensors:
      return "set `format` to safetensors or hdf5";
    case Remedy::kTrustLossy:
      return "Trust::kLossy lets it be used";
    case Remedy::kTrustUnrecorded:
      return "Store::label or Trust::kAny lets it be used";
    case Remedy::kRepair:
      return "Store::repair saves what is left";
    case Remedy::kHealOrRepair:
      return "add the originals again, remove them, or call Store::repair";
    case Remedy::kCompact:
      return "call Store::compact first";
    case Remedy::kCompactWithModel:
      return "Store::compact does that, given the Model";
    case Remedy::kRecodeBeforeEvicting:
      return "compact with `codec` first and with `max_bytes` afterwards";
    case Remedy::kRaiseSessionLimit:
      return "kvtrie's program can raise that limit";
    case Remedy::kRaiseSizeLimit:
      return "raise `max_bytes`, or pin fewer if any are pinned";
    case Remedy::kFreeSpace:
      return "free some, or set a smaller `max_bytes`";
  }
  return {};
}

}  // namespace kvtrie
