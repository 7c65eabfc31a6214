// Stands in for the CUDA backend in a build without nvcc.

#include "comm/backend.h"
#include "ferry/error.h"
#include "ferry/system.h"

namespace ferry {

CudaInfo cuda_info() {
  return {.problem =
              "this build of Ferry has no CUDA code; install it again with nvcc 12.5 or later on PATH"};
}

std::unique_ptr<Backend> make_cuda_backend(int /*device*/, std::optional<i64> /*num_sms*/) {
  throw ResourceError(cuda_info().problem);
}

}  // namespace ferry
