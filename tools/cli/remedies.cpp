#include "tools/cli/remedies.h"

namespace kvtrie {

std::string_view command_line_remedy(Remedy remedy) {
  switch (remedy) {
    case Remedy::kNone:
      break;
    case Remedy::kListSessions:
      return "`kvtrie list` shows the names";
    case Remedy::kReplaceSession:
      return "give --replace, or another --name";
    case Remedy::kReplaceCopy:
      return "--replace replaces it";
    case Remedy::kOverwriteFile:
      return "--force overwrites it";
    case Remedy::kCopyInto:
      return "`kvtrie copy ARCHIVE --into OTHER` adds one archive's sessions to another";
    case Remedy::kGiveModel:
      return "give that with --model";
    case Remedy::kGiveItsSettings:
      return "give the model, adapters and RoPE flags that made it";
    case Remedy::kRecordModel:
      return "`kvtrie label --model` records a session's model";
    case Remedy::kGiveHeads:
      return "give --model or --kv-heads";
    case Remedy::kGiveRotation:
      return "give --rotation on, or off if it is from before llama.cpp build 8619";
    case Remedy::kGiveRotationOff:
      return "give --rotation off if yours does not rotate";
    case Remedy::kLeaveOutRotation:
      return "leave out --rotation";
    case Remedy::kGiveItsCacheTypes:
      return "--cache-type-k, --cache-type-v and --rotation must be those that it was made with";
    case Remedy::kRecordRopeFactors:
      return "`kvtrie label --meta rope-factors=long`, or short, records them";
    case Remedy::kRaiseContext:
      return "shorten it, or raise --ctx-size";
    case Remedy::kLowerContext:
      return "give a smaller --ctx-size";
    case Remedy::kGiveServer:
      return "give --server PATH, or put llama-server on the PATH";
    case Remedy::kGiveApiPrefix:
      return "give any --api-prefix after --";
    case Remedy::kGiveSlotFolder:
      return "give --slot-dir";
    case Remedy::kGiveItsSlotFolder:
      return "give its --slot-save-path as --slot-dir";
    case Remedy::kChooseAddress:
      return "give another --host or --port";
    case Remedy::kAimAboveFloor:
      return "allow more, or give --quality, which counts from the floor";
    case Remedy::kAllowMoreDivergence:
      return "allow more, or use --codec exact";
    case Remedy::kTrainProfile:
      return "`kvtrie train` makes one, quickly with --from if it is for another quantisation";
    case Remedy::kTrainLossyProfile:
      return "run `kvtrie train -o P.kvp --model MODEL.gguf --codec lossy TEXT_OR_ARCHIVE...`, and "
             "give --profile "
             "P.kvp";
    case Remedy::kChooseCodecWithoutModel:
      return "use --codec exact or lossy, or tokens below level 9";
    case Remedy::kShortenPrefix:
      return "give a smaller --prefix";
    case Remedy::kConvertToTensors:
      return "give --as safetensors or hdf5";
    case Remedy::kTrustLossy:
      return "--trust lossy lets it be used";
    case Remedy::kTrustUnrecorded:
      return "`kvtrie label` or --trust any lets it be used";
    case Remedy::kRepair:
      return "`kvtrie repair` saves what is left";
    case Remedy::kHealOrRepair:
      return "pack the originals again, remove them, or run `kvtrie repair`";
    case Remedy::kCompact:
      return "run `kvtrie compact` first";
    case Remedy::kCompactWithModel:
      return "`kvtrie compact --model` does that";
    case Remedy::kRecodeBeforeEvicting:
      return "run --codec first and --max-size afterwards";
    case Remedy::kRaiseSessionLimit:
      return "--max-session-size raises it";
    case Remedy::kRaiseSizeLimit:
      return "raise --max-size, or pin fewer if any are pinned";
    case Remedy::kFreeSpace:
      return "free some, or give a smaller --max-size";
  }
  return {};
}

}  // namespace kvtrie
