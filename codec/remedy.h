#pragma once

#include <cstdint>

namespace kvtrie {

// What a user can do about an error or a warning. The code that finds the trouble knows no flags
// or arguments, so it names one of these, and each front end words it in a remedies.cpp of its own.
enum class Remedy : uint8_t {
  kNone,
  // Names and outputs.
  kListSessions,
  kReplaceSession,
  kReplaceCopy,
  kOverwriteFile,
  kCopyInto,
  // Models.
  kGiveModel,
  kGiveItsSettings,
  kRecordModel,
  kGiveHeads,
  kGiveRotation,
  kGiveRotationOff,
  kLeaveOutRotation,
  kGiveItsCacheTypes,
  kRecordRopeFactors,
  kRaiseContext,
  kLowerContext,
  // Servers.
  kGiveServer,
  kGiveApiPrefix,
  kGiveSlotFolder,
  kGiveItsSlotFolder,
  kChooseAddress,
  // Codecs and conversions.
  kTrainProfile,
  kTrainLossyProfile,
  kChooseCodecWithoutModel,
  kAllowMoreDivergence,
  kAimAboveFloor,
  kShortenPrefix,
  kConvertToTensors,
  // Trust.
  kTrustLossy,
  kTrustUnrecorded,
  // Damage.
  kRepair,
  kHealOrRepair,
  // Space.
  kCompact,
  kCompactWithModel,
  kRecodeBeforeEvicting,
  kRaiseSessionLimit,
  kRaiseSizeLimit,
  kFreeSpace,
};

}  // namespace kvtrie
