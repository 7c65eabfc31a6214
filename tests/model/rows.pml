/* Steps that move rows, through rings and exposed tensors. Mirrors src/ops/moe/throughput.
 *
 *   SCENARIO    an inline of scenarios.pml
 *   HOME_WARPS  1, or 2 warps that share rank 0's tokens and may end them out of order; other lists have one
 *   CPU         the CPU backend: one thread for each list, and no turn signals
 *   DEATH       one rank may die
 */

bool slots_are_read_before_reuse = true;
bool reads_get_their_item = true;
bool signals_only_grow = true;
bool success_has_every_row = true;
bool tensors_are_touched_only_while_exposed = true;

#include "step.pml"

#ifndef HOME_WARPS
#define HOME_WARPS 1
#endif
#if HOME_WARPS > 2
#error HOME_WARPS is 1 or 2
#endif
#define MAX_STEPS 3
#define MAX_TOKENS 5
#define MAX_SLOTS 3

/* What the scenario sets. */
typedef Route {
  byte tokens;
  byte bound[MAX_TOKENS];  /* for each token, a mask of the ranks that it goes to */
  byte term_begin[MAX_TOKENS + 1];
  byte arrivals
};

typedef Plan {
  mtype kind[RANKS];
  byte exposed;  /* a mask of ranks */
  byte slots
};

Route route[RANKS];
Plan plan[MAX_STEPS];
bool by_expert;

/* `step`, `item` and `readers` are the checker's view of a slot's contents. */
typedef Slot {
  byte step;
  byte item;
  byte readers;
  byte turn;
  byte invite[RANKS];
  byte reply[RANKS]
};

typedef Window {
  Slot ring[MAX_SLOTS];
  byte done[RANKS];
  byte next_token;
  byte rows_got
};

Window window[RANKS];

/* A warp waits and copies (Waiting), and then gives the signals for that item (Signalling). */
mtype = { Idle, Waiting, Signalling };

typedef Warp {
  mtype phase = Idle;
  byte token;
  byte peer
};

#define HOMES (RANKS + HOME_WARPS - 1)
#define RANK_OF_HOME(index) (index < RANKS -> index : 0)
Warp home_warp[HOMES];
Warp expert_warp[RANKS];

/* Scratch, which never outlives a d_step. */
hidden byte i, j, writer;

#define KIND rank[me].own.kind
#define SLOTS plan[rank[me].step].slots
#define SLOT(owner, item) window[owner].ring[(item) % SLOTS]
#define FIRST_LAP(item) ((item) < SLOTS)
#define STAMP(item) (rank[me].epoch + (item) + 1)
#define REACHED(word, item) (word >= STAMP(item))

#define COUNT(mask) (((mask) & 1) + ((mask) >> 1 & 1) + ((mask) >> 2 & 1))
#define GOES_TO(home, token, peer) ((route[home].bound[token] & BIT(peer)) != 0)
#define TERM(home, token, peer) (route[home].term_begin[token] + COUNT(route[home].bound[token] & (BIT(peer) - 1)))
#define TERMS(home) route[home].term_begin[route[home].tokens]

#define DIRECT(peer) (!by_expert && (peer == me || HEADER_OF(peer).exposed))
#define RING_MASK (!DIRECT(0) | !DIRECT(1) << 1 | !DIRECT(2) << 2)
#define RING_USED (RING_MASK != 0)
#define READERS(token) (route[me].bound[token] & RING_MASK)

inline signal(word, number) {
  require(signals_only_grow, word < STAMP(number));
  word = STAMP(number)
}

/* Each step cuts the ring anew, so a write may land on any slot of an earlier step. */
#define NOT_LEFT_UNREAD(owner, slot) (window[owner].ring[slot].readers == 0 || window[owner].ring[slot].step == NUMBER)

inline write_slot(owner, number, mask) {
  require(slots_are_read_before_reuse, SLOT(owner, number).readers == 0);
  for (i : 0 .. MAX_SLOTS - 1) { require(slots_are_read_before_reuse, NOT_LEFT_UNREAD(owner, i)) };
  SLOT(owner, number).step = NUMBER;
  SLOT(owner, number).item = number;
  SLOT(owner, number).readers = mask
}

inline read_slot(owner, number) {
  require(reads_get_their_item, SLOT(owner, number).step == NUMBER && SLOT(owner, number).item == number);
  SLOT(owner, number).readers = SLOT(owner, number).readers & ~BIT(me);
  window[me].rows_got++
}

#define STILL_EXPOSED(owner) (rank[owner].step < NUMBER)

/* Once its step has ended an owner may put anything in its tensor, so a later copy does not count as a row. Only an
 * owner that was aborted may be touched so late, because it does not wait for its peers. */
inline copy_directly(owner, receiver) {
  require(tensors_are_touched_only_while_exposed, STILL_EXPOSED(owner) || rank[owner].outcome == Aborted);
  window[receiver].rows_got = window[receiver].rows_got + STILL_EXPOSED(owner)
}

inline rest(warp) {
  warp.phase = Idle;
  warp.token = 0;
  warp.peer = 0
}

inline abort_warp(warp) {
#ifndef BUG_WARP_HIDES_ABORT
  abort_step();
#endif
  rest(warp)
}

/* The home side: this rank's tokens, by ticket. */

inline take_token(warp) {
  rest(warp);
  if
  :: window[me].next_token < route[me].tokens ->
     warp.phase = Waiting;
     warp.token = window[me].next_token;
     window[me].next_token++
  :: else
  fi
}

#define HOME home_warp[index]
#define MY_TERM(peer) TERM(me, HOME.token, peer)
#define HOME_TERM MY_TERM(HOME.peer)
#define TERMS_LEFT (route[me].bound[HOME.token] >> HOME.peer != 0)

inline seek_term() {
  do
  :: TERMS_LEFT && !GOES_TO(me, HOME.token, HOME.peer) -> HOME.peer++
  :: else -> break
  od
}

inline end_term() {
  HOME.peer++;
  if
  :: TERMS_LEFT -> seek_term()
  :: else -> take_token(HOME)
  fi
}

#define PREVIOUS (HOME.token - SLOTS)
#ifdef BUG_NO_WAIT_FOR_REPLY
#define REPLIED(peer) true
#else
#define REPLIED(peer) ((READERS(PREVIOUS) & BIT(peer)) == 0 || REACHED(SLOT(me, PREVIOUS).reply[peer], PREVIOUS))
#endif
#if defined(CPU) || defined(BUG_NO_DISPATCH_TURN)
#define TURN_GIVEN true
#else
#define TURN_GIVEN (READERS(PREVIOUS) != 0 || REACHED(SLOT(me, PREVIOUS).turn, PREVIOUS))
#endif
#define NEEDS_SLOT (RING_USED && !FIRST_LAP(HOME.token))

inline stage_token() {
  if
  :: READERS(HOME.token) != 0 -> write_slot(me, HOME.token, READERS(HOME.token))
#if !defined(CPU) && !defined(BUG_NO_DISPATCH_TURN)
  :: READERS(HOME.token) == 0 && RING_USED -> signal(SLOT(me, HOME.token).turn, HOME.token)
#endif
  :: else
  fi;
  if
  :: TERMS_LEFT -> HOME.phase = Signalling; seek_term()
  :: else -> take_token(HOME)
  fi
}

inline deliver_token() {
  if
  :: DIRECT(HOME.peer) -> copy_directly(HOME.peer, HOME.peer)
  :: else -> signal(SLOT(HOME.peer, HOME.token).invite[me], HOME.token)
  fi;
  end_term()
}

#if defined(CPU) || defined(BUG_NO_COMBINE_TURN)
#define HAS_TURN(term) true
#else
#define HAS_TURN(term) (!RING_USED || FIRST_LAP(term) || REACHED(SLOT(me, term).turn, term))
#endif
#define TERM_READY(peer) (!GOES_TO(me, HOME.token, peer) || \
    (DIRECT(peer) -> HAS_TURN(MY_TERM(peer)) : REACHED(SLOT(me, MY_TERM(peer)).reply[peer], MY_TERM(peer))))

inline sum_token() {
  for (j : 0 .. RANKS - 1) {
    if
    :: GOES_TO(me, HOME.token, j) && DIRECT(j) -> copy_directly(j, me)
    :: GOES_TO(me, HOME.token, j) && !DIRECT(j) -> read_slot(me, MY_TERM(j))
    :: else
    fi
  };
  seek_term();
  if
  :: TERMS_LEFT && RING_USED && HOME_TERM + SLOTS < TERMS(me) -> HOME.phase = Signalling
  :: else -> take_token(HOME)
  fi
}

inline free_slot() {
  writer = NOBODY;
  for (i : 0 .. route[me].tokens - 1) {
    for (j : 0 .. RANKS - 1) { writer = (GOES_TO(me, i, j) && TERM(me, i, j) == HOME_TERM + SLOTS -> j : writer) }
  };
  if
  :: writer != NOBODY && !DIRECT(writer) -> signal(SLOT(writer, HOME_TERM).invite[me], HOME_TERM + SLOTS)
#if !defined(CPU) && !defined(BUG_NO_COMBINE_TURN)
  :: writer != NOBODY && DIRECT(writer) -> signal(SLOT(me, HOME_TERM).turn, HOME_TERM + SLOTS)
#endif
  :: else
  fi;
  end_term()
}

#define AT(warp, stage, step_kind) (warp.phase == stage && KIND == step_kind)

proctype HomeWarp(byte me; byte index) provided (dead != OWNER) {
  do
  :: d_step { AT(HOME, Waiting, Dispatch) && (!NEEDS_SLOT || ALL(REPLIED) && TURN_GIVEN) -> stage_token() }
  :: d_step { AT(HOME, Signalling, Dispatch) -> deliver_token() }
  :: d_step { AT(HOME, Waiting, Combine) && ALL(TERM_READY) -> sum_token() }
  :: d_step { AT(HOME, Signalling, Combine) -> free_slot() }
  :: d_step { AT(HOME, Waiting, Dispatch) && NEEDS_SLOT && TOLD_TO_ABORT -> abort_warp(HOME) }
  :: d_step { AT(HOME, Waiting, Combine) && RING_USED && TOLD_TO_ABORT -> abort_warp(HOME) }
  od
}

/* The expert side: arrivals by (token, source). A rank that exposed its tensor has nothing to do here. */

#define EXPERT expert_warp[me]
#define SOURCE EXPERT.peer
#define EXPERT_TERM TERM(SOURCE, EXPERT.token, me)

inline pass_arrival() {
  EXPERT.token = EXPERT.token + (SOURCE + 1) / RANKS;
  SOURCE = (SOURCE + 1) % RANKS
}

inline seek_arrival() {
  do
  :: EXPERT.token == MAX_TOKENS || rank[me].own.exposed -> rest(EXPERT); break
  :: else ->
     if
     :: GOES_TO(SOURCE, EXPERT.token, me) && (by_expert || SOURCE != me) -> EXPERT.phase = Waiting; break
     :: else -> pass_arrival()
     fi
  od;
  skip  /* a d_step cannot end in a jump */
}

#define INVITED(item) REACHED(SLOT(me, item).invite[SOURCE], item)
#ifdef BUG_NO_WAIT_FOR_INVITE
#define MAY_PUSH true
#else
#define MAY_PUSH (FIRST_LAP(EXPERT_TERM) || INVITED(EXPERT_TERM))
#endif

inline pull_token() {
  read_slot(SOURCE, EXPERT.token);
  EXPERT.phase = Signalling
}

inline push_term() {
  write_slot(SOURCE, EXPERT_TERM, BIT(SOURCE));
  EXPERT.phase = Signalling
}

inline reply_for(number) {
  signal(SLOT(SOURCE, number).reply[me], number);
  pass_arrival();
  seek_arrival()
}

proctype ExpertWarp(byte me) provided (dead != OWNER) {
  do
  :: d_step { AT(EXPERT, Waiting, Dispatch) && INVITED(EXPERT.token) -> pull_token() }
  :: d_step { AT(EXPERT, Signalling, Dispatch) -> reply_for(EXPERT.token) }
  :: d_step { AT(EXPERT, Waiting, Combine) && MAY_PUSH -> push_term() }
  :: d_step { AT(EXPERT, Signalling, Combine) -> reply_for(EXPERT_TERM) }
  :: d_step { AT(EXPERT, Waiting, Dispatch) && TOLD_TO_ABORT -> abort_warp(EXPERT) }
  :: d_step { AT(EXPERT, Waiting, Combine) && !FIRST_LAP(EXPERT_TERM) && TOLD_TO_ABORT -> abort_warp(EXPERT) }
  od
}

/* The step around the warps. */

inline make_header() {
  KIND = plan[rank[me].step].kind[me];
  rank[me].own.items = (KIND == Combine -> TERMS(me) : route[me].tokens);
  rank[me].own.exposed = KIND != Refusal && (plan[rank[me].step].exposed & BIT(me)) != 0
}

#define MOVES (FINE && KIND != Refusal)

/* The values of `done`: its writer has finished with the reader's tensor, or was aborted and took its own back. */
#define RELEASED (2 * NUMBER)
#define WITHDRAWN (2 * NUMBER + 1)

#ifdef BUG_LATER_WITHDRAWAL_COUNTS
#define HAS_WITHDRAWN(peer) (window[me].done[peer] >= WITHDRAWN)
#else
#define HAS_WITHDRAWN(peer) (window[me].done[peer] == WITHDRAWN)
#endif

inline abort_if(revoked) {
  if
  :: MOVES && (revoked) -> abort_step()
  :: else
  fi
}

inline start_warps() {
#ifdef BUG_CHECK_BEFORE_READS
  abort_if(HAS_WITHDRAWN(NEXT) || HAS_WITHDRAWN(LAST));
#endif
  if
  :: MOVES ->
     for (i : 0 .. HOMES - 1) {
       if
       :: RANK_OF_HOME(i) == me -> take_token(home_warp[i])
       :: else
       fi
     };
     seek_arrival()
  :: else
  fi
}

#define WARPS_IDLE (EXPERT.phase == Idle && home_warp[me].phase == Idle && \
    (me != 0 || HOME_WARPS == 1 || home_warp[HOMES - 1].phase == Idle))
#define OWES_DONE(peer) (MOVES && DIRECT(peer))
#define OWES_BOTH (OWES_DONE(NEXT) && OWES_DONE(LAST))

#ifdef BUG_NO_WAIT_FOR_DONE
#define IS_DONE(peer) true
#else
#define IS_DONE(peer) (window[me].done[peer] >= RELEASED)
#endif
#define AWAITS_DONE (MOVES && rank[me].own.exposed)

#ifdef BUG_NO_WITHDRAWAL
#define WITHDRAWS false
#else
#define WITHDRAWS (rank[me].outcome == Aborted && rank[me].own.exposed)
#endif

inline write_done(peer, due, value) {
  if
  :: due -> require(signals_only_grow, window[peer].done[me] < value); window[peer].done[me] = value
  :: else
  fi
}

inline send_done(peer) {
  write_done(peer, OWES_DONE(peer), RELEASED)
}

inline check_done(peer) {
#if defined(BUG_NO_CHECK) || defined(BUG_CHECK_BEFORE_READS)
  skip
#elif defined(BUG_NO_CHECK_IN_DISPATCH)
  abort_if(KIND != Dispatch && HAS_WITHDRAWN(peer))
#else
  abort_if(HAS_WITHDRAWN(peer))
#endif
}

#define GREATER(a, b) (a > b -> a : b)
#if defined(BUG_NO_EPOCH)
#define EPOCH_GROWTH 0
#elif defined(BUG_EPOCH_FROM_OWN_RING)
#define EPOCH_GROWTH rank[me].own.items
#else
#define EPOCH_GROWTH GREATER(HEADER_OF(0).items, GREATER(HEADER_OF(1).items, HEADER_OF(2).items))
#endif

#define ROWS_DUE ((KIND == Dispatch) * route[me].arrivals + (KIND == Combine) * TERMS(me))

/* The host raises an agreed failure at once here; calls.pml has hosts that are late. */
inline end_step() {
  require(success_has_every_row, !MOVES || window[me].rows_got == ROWS_DUE);
  rank[me].epoch = rank[me].epoch + (MOVES -> EPOCH_GROWTH : 0);
  window[me].rows_got = 0;
  window[me].next_token = 0;
  finish();
  if
  :: rank[me].outcome != Aborted && rank[me].step < steps ->
     rank[me].halted = false;
     rank[me].outcome = Fine;
     make_header()
  :: else
  fi
}

/* One transition: an abort follows a death, so only one peer is left to see the withdrawal, and the worst case for
 * that peer is an owner that takes its tensor back at once. */
inline withdraw_and_end() {
  write_done(NEXT, WITHDRAWS, WITHDRAWN);
  write_done(LAST, WITHDRAWS, WITHDRAWN);
  end_step()
}

/* A peer may revoke after its word has passed and before the other's has come, so each wait is a transition. Reads
 * with no wait can share one: if both pass, both would have passed at the time of the first. */
inline await_in_order(first, second) {
  d_step { AWAITS_DONE && IS_DONE(first) -> check_done(first) };
  if
  :: d_step { IS_DONE(second) -> check_done(second); withdraw_and_end() }
  :: d_step { TOLD_TO_ABORT -> abort_step(); withdraw_and_end() }
  fi
}

proctype Stream(byte me) provided (dead != OWNER && rank[OWNER].step < steps && !rank[OWNER].halted) {
  do
  :: publish();
     atomic { collect(); d_step { start_warps() } };
     if
     :: d_step { WARPS_IDLE && OWES_BOTH -> send_done(NEXT) }; d_step { send_done(LAST) }
     :: d_step { WARPS_IDLE && OWES_BOTH -> send_done(LAST) }; d_step { send_done(NEXT) }
     :: d_step { WARPS_IDLE && !OWES_BOTH -> send_done(NEXT); send_done(LAST) }
     fi;
     if
     :: d_step { !AWAITS_DONE -> check_done(NEXT); check_done(LAST); withdraw_and_end() }
     :: await_in_order(NEXT, LAST)
     :: await_in_order(LAST, NEXT)
     :: d_step { AWAITS_DONE && TOLD_TO_ABORT -> abort_step(); withdraw_and_end() }
     fi
  od
}

#include "scenarios.pml"

init {
  byte me, choice;
  atomic {
    SCENARIO();
    for (me : 0 .. RANKS - 1) { make_header(); START(Stream(me), me); START(ExpertWarp(me), me) };
    for (me : 0 .. HOMES - 1) { START(HomeWarp(RANK_OF_HOME(me), me), RANK_OF_HOME(me)) };
    run Fate()
  }
}
