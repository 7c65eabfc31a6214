#pragma once

#include "protocol/board.h"
#include "protocol/ring.h"
#include "protocol/route_tables.h"

// The arguments of each kind of step: plain values, which a kernel takes as they are.
namespace ferry {

// This rank's place in the exchange.
struct Self {
  i32 rank = 0;
  i32 ranks = 1;
  std::byte* base = nullptr;
  WindowLayout layout;
  Board* board = nullptr;  // as the backend addresses it

  [[nodiscard]] FERRY_HD Window window() const { return {base, layout}; }
  [[nodiscard]] FERRY_HD Progress& progress() const { return window().head().progress; }
  [[nodiscard]] FERRY_HD Counted& counted() const { return window().head().counted; }
  [[nodiscard]] FERRY_HD Window window_of(i32 peer) const {
    return {window().head().tables.windows[peer], layout};
  }
};

struct RefusalStep {
  Self self;
  Header header;
};

// Counts the rows bound for each expert and rank, swaps the counts, and finds where this rank's rows start.
struct CountStep {
  Self self;
  Header header;
  RouteTables route;
  Placement placement;
  Matrix ids;
  bool wide_ids = false;
  bool second_count = false;  // counts again without the rows that the first count found no room for
  u64 serial = 0;             // if not 0, the result goes to the board under this number
};

// Tells every rank which tokens it will get, which completes the route.
struct IndexStep {
  Self self;
  Header header;
  RouteTables route;
  Placement placement;
  Ring ring;
  Matrix weights;  // null if there are none
  std::byte* out_ids = nullptr;
  bool wide_ids = false;
  float* out_weights = nullptr;
  i32* summary = nullptr;
};

struct DispatchStep {
  Self self;
  Header header;
  RouteTables route;
  RowFormat format;  // as the rows travel
  Ring ring;
  DType in_dtype = DType::kFloat32;
  Cast cast = Cast::kNone;
  Matrix in;
  Matrix in_scales;
  Matrix out;
  Matrix out_scales;
  i32* summary = nullptr;  // emptied if the step fails; null when a route is reused
};

struct CombineStep {
  Self self;
  Header header;
  RouteTables route;
  RowFormat format;
  Ring ring;
  bool weighted = true;
  Matrix in;
  i32 num_biases = 0;
  Matrix biases[kMaxBiases];
  Matrix out;
};

// The header of a step that moves rows. The route's state is read here, where a graph replay sees it afresh.
template <class Step>
FERRY_HD Header header_with_route(const Step& step) {
  Header header = step.header;
  const RouteHead head = *step.route.head;
  header.signature.route = head.identity;
  if (head.identity == 0) header.fault = Fault::kFailedRoute;
  header.panel_items = header.signature.kind == StepKind::kCombine ? head.terms : step.route.tokens;
  return header;
}

// The threads that run a piece of shared code together: a block or a grid on the GPU, one thread on the CPU.
struct Team {
  i32 index = 0;
  i32 size = 1;

  // For a block only.
  FERRY_HD static void sync() {
#ifdef __CUDA_ARCH__
    __syncthreads();
#endif
  }
};

}  // namespace ferry
