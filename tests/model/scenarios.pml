/* Routes and sequences of steps for rows.pml. */

#define NONE 0
#define R0 1
#define R1 2
#define R2 4

inline token(home, ranks) {
  d_step {
    route[home].bound[route[home].tokens] = ranks;
    route[home].term_begin[route[home].tokens + 1] = TERMS(home) + COUNT(ranks);
    route[home].tokens++;
    for (i : 0 .. RANKS - 1) { route[i].arrivals = route[i].arrivals + ((ranks) >> i & 1) };
    skip
  }
}

inline add_step(step_kind, ring_slots, exposed_ranks) {
  d_step {
    for (i : 0 .. RANKS - 1) { plan[steps].kind[i] = step_kind };
    plan[steps].slots = ring_slots;
    plan[steps].exposed = exposed_ranks;
    steps++
  }
}

inline any_token(home) {
  select (choice : 0 .. 7);
  token(home, choice)
}

/* Every rank sends and receives, and rank 0's ring wraps in both kinds of step. */
inline busy_route() {
  token(0, R1 | R2); token(0, R0 | R1); token(0, R1 | R2);
  token(1, R0 | R2);
  token(2, R1)
}

inline dispatch_then_combine() {
  busy_route();
  add_step(Dispatch, 2, R2);
  add_step(Combine, 3, R2)
}

inline combine_then_dispatch() {
  busy_route();
  add_step(Combine, 3, NONE);
  add_step(Dispatch, 2, R0 | R1)
}

inline expert_layout() {
  by_expert = true;
  busy_route();
  add_step(Dispatch, 2, NONE);
  add_step(Combine, 3, NONE);
  add_step(Dispatch, 2, NONE)
}

/* One slot carries a ring item, a direct one and a ring item again, which is what turn signals are for. No token
 * has two terms, so one slot is enough for a sum. */
inline direct_between_laps() {
  token(0, R1); token(0, R2); token(0, R1); token(0, NONE); token(0, R1);
  token(1, R0);
  add_step(Dispatch, 1, R2);
  add_step(Combine, 1, R2)
}

/* Every rank both owns a tensor and uses its peers', so a revocation may replace a release, or end a wait for one. */
inline all_exposed() {
  busy_route();
  add_step(Dispatch, 2, R0 | R1 | R2);
  add_step(Combine, 3, R0 | R1 | R2)
}

/* Any one rank refuses the second step, or makes the wrong call. */
inline failed_step_between() {
  busy_route();
  add_step(Dispatch, 2, NONE);
  add_step(Combine, 3, R2);
  add_step(Combine, 3, R2);
  select (choice : 0 .. RANKS - 1);
  if
  :: plan[1].kind[choice] = Refusal
  :: plan[1].kind[choice] = Dispatch
  fi
}

/* Every route for three tokens of rank 0, with a direct peer and a ring peer. */
inline any_route() {
  any_token(0); any_token(0); any_token(0);
  add_step(Dispatch, 2, R2);
  add_step(Combine, 3, R2)
}

/* Breaks the rule that a ring holds one panel from every rank. */
inline ring_smaller_than_a_sum() {
  token(0, R0 | R1 | R2);
  add_step(Combine, 2, NONE)
}
