/* The source layout's views, among other calls. Mirrors `Progress::views` and src/ops/moe/source.
 *
 *   STEPS   steps that each rank takes
 *   FAULTS  how many calls of rank 0, which stands for any, may be refused or differ from the peers'
 *   DEATH   one rank may die
 */

bool views_hold_until_the_next_call = true;
bool sums_get_their_results = true;
bool receives_get_their_rows = true;

#define RANKS_ARE_ALIKE  /* so the death of rank 0 stands for any */
#include "step.pml"

/* `Dispatch` is a padded call, which takes the banks in turn. */
mtype = { Open, Close, Barrier };

#define CLOSED 254
#define SPOILT 253

mtype program[STEPS + 1];
byte faults_left = FAULTS;
byte views[RANKS];
byte messages[RANKS];
byte rows[2 * RANKS * RANKS];   /* the step that wrote each */
byte flags[2 * RANKS * RANKS];
bool revoked[RANKS];            /* by any peer */

#define CELL(at, bank, from) ((2 * (at) + (bank)) * RANKS + (from))
#define KIND rank[me].own.kind
#define BANK (KIND == Open -> 0 : messages[me] % 2)
#define HAS_OPEN_VIEWS (views[me] != 0 && views[me] < SPOILT)

#if defined(BUG_DISPATCH_NEVER_WAITS)
#define BANK_IS_FREE (KIND == Open || views[me] == 0)
#elif defined(BUG_MESSAGE_IGNORES_VIEWS)
#define BANK_IS_FREE (KIND != Open || views[me] == CLOSED)
#else
#define BANK_IS_FREE (views[me] == (KIND == Open -> CLOSED : 0))
#endif

#define FLAG_IS_UP(peer) (flags[CELL(me, BANK, peer)] >= NUMBER)
#define ROW_IS_NEW(peer) (rows[CELL(me, BANK, peer)] == NUMBER)
#define ROW_IS_OF_VIEWS(peer) (rows[CELL(me, 0, peer)] == views[me])

inline send_row(to) { rows[CELL(to, BANK, me)] = NUMBER; flags[CELL(to, BANK, me)] = NUMBER }

inline move_rows() {
  if
  :: FINE && !(rank[me].follows_agreement && BANK_IS_FREE) -> atomic { collect() }
  :: else
  fi;
  if
  :: d_step { FINE -> send_row(me); send_row(NEXT) }; d_step { send_row(LAST) }
  :: !FINE
  fi;
  atomic { collect() };
  if
  :: d_step { FINE && ALL(FLAG_IS_UP) -> require(receives_get_their_rows, ALL(ROW_IS_NEW)) }
  :: d_step { FINE && TOLD_TO_ABORT -> abort_step() }
  :: !FINE
  fi
}

#define RESULT_IS_RIGHT(peer) (rows[CELL(peer, 1, me)] == views[me])

inline sum_results() {
  atomic { collect() };
  d_step { is_right = ALL(RESULT_IS_RIGHT) };
  d_step {
#ifndef BUG_NO_CHECK
    rank[me].outcome = (FINE && revoked[me] -> Aborted : rank[me].outcome);
#endif
    require(sums_get_their_results, !FINE || is_right);
    is_right = false
  }
}

inline end_step() {
  if
  :: rank[me].outcome == Aborted && views[me] != 0 ->
#ifdef BUG_ONLY_A_COMBINE_REVOKES
     revoked[NEXT] = revoked[NEXT] || KIND == Close; revoked[LAST] = revoked[LAST] || KIND == Close
#else
     revoked[NEXT] = true; revoked[LAST] = true
#endif
  :: else
  fi;
  if
  :: FINE && KIND != Barrier && KIND != Refusal ->
     messages[me]++;
     views[me] = (KIND == Open -> NUMBER : (KIND == Close -> CLOSED : 0))
  :: !FINE && KIND == Open -> views[me] = SPOILT
  :: else
  fi;
  finish()
}

/* They are queued behind the dispatch, so they run even if it has failed. */
inline run_experts() {
  require(views_hold_until_the_next_call, !FINE || ALL(ROW_IS_OF_VIEWS));
  rows[CELL(me, 1, 0)] = rank[me].step;
  rows[CELL(me, 1, 1)] = rank[me].step;
  rows[CELL(me, 1, 2)] = rank[me].step
}

proctype Caller(byte me) provided (dead != OWNER) {
  bool is_right;
  do
  :: rank[me].step < steps && rank[me].outcome != Aborted ->
     atomic {
       rank[me].outcome = Fine;
       if
       :: KIND = program[NUMBER]
       :: me == 0 && faults_left > 0 -> faults_left--; if :: KIND = Refusal :: KIND = Open :: KIND = Dispatch fi
       fi;
#ifndef BUG_ANY_ROUTE_SERVES
       KIND = (KIND == Close && !HAS_OPEN_VIEWS -> Refusal : KIND)
#endif
     };
     publish();
     if
     :: KIND == Open || KIND == Dispatch -> move_rows()
     :: KIND == Close -> sum_results()
     :: else -> atomic { collect() }
     fi;
     d_step { end_step() };
     if
     :: d_step { KIND == Open -> run_experts() }
     :: else
     fi
  od
}

init {
  byte at;
  atomic {
    steps = STEPS;
    for (at : 1 .. STEPS) {
      if :: program[at] = Open :: program[at] = Close :: program[at] = Dispatch :: program[at] = Barrier fi
    };
    for (at : 0 .. RANKS - 1) { START(Caller(at), at) };
    run Fate()
  }
}
