#pragma once

#include "ferry/error.h"       // IWYU pragma: export
#include "ferry/exchange.h"    // IWYU pragma: export
#include "ferry/extras.h"      // IWYU pragma: export
#include "ferry/group.h"       // IWYU pragma: export
#include "ferry/hook.h"        // IWYU pragma: export
#include "ferry/inspection.h"  // IWYU pragma: export
#include "ferry/route.h"       // IWYU pragma: export
#include "ferry/system.h"      // IWYU pragma: export
#include "ferry/tensor.h"      // IWYU pragma: export
