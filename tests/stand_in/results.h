// The driver's results, and the exception that carries one to the entry point.
#pragma once

#include <string>

#include "core/error.h"

namespace stand_in {

using stridewise::text;

enum Result {
  kSuccess = 0,
  kInvalidValue = 1,
  kOutOfMemory = 2,
  kNotInitialized = 3,
  kInvalidDevice = 101,
  kInvalidImage = 200,
  kInvalidContext = 201,
  kNoBinaryForGpu = 209,
  kInvalidHandle = 400,
  kIllegalState = 401,
  kNotFound = 500,
  kNotReady = 600,
  kIllegalAddress = 700,
  kIllegalInstruction = 715,
  kMisalignedAddress = 716,
  kLaunchFailed = 719,
  kNotSupported = 801,
  kCaptureUnsupported = 900,
  kCaptureInvalidated = 901,
  kCaptureIsolation = 905,
  kCapturedEvent = 907,
};

// cuGetErrorString gives the detail, which says much more than a real driver would.
struct Refusal {
  Result result;
  std::string detail;
};

template <class... Parts>
[[noreturn]] void refuse(Result result, const Parts&... parts) {
  throw Refusal{result, text(parts...)};
}

}  // namespace stand_in
