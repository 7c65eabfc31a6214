#pragma once

#include "backends/cpu/meeting.h"
#include "backends/cpu/row_math.h"

namespace ferry::cpu {

void count(const CountStep& step, const Waiting& waiting);
void index(const IndexStep& step, const Waiting& waiting);
void dispatch(const DispatchStep& step, const Waiting& waiting, const RowMath& math);
void combine(const CombineStep& step, const Waiting& waiting, const RowMath& math);

}  // namespace ferry::cpu
