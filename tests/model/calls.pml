/* Hosts that run ahead of their streams, with calls that are refused or do not match. Mirrors `Communicator`.
 * Each call is one step, and moves no rows.
 *
 *   STEPS   steps that each rank takes
 *   FAULTS  how many calls, on any ranks, may be refused or differ from the peers'
 *   DEATH   one rank may die
 */

/* After an error every program starts over, so the n-th call since then must meet the peers' n-th. */
bool calls_meet_their_counterparts = true;

#define RANKS_ARE_ALIKE  /* so the death of rank 0 stands for any */
#include "step.pml"

#define CALLS_IN_FLIGHT 2

/* Each entry is a call's kind, and how many calls its host had made since it last raised an error. */
chan stream[RANKS] = [CALLS_IN_FLIGHT] of { mtype, byte };
mtype failure[RANKS] = Fine;
byte faults_left = FAULTS;

#define RUNNING (dead != OWNER && rank[OWNER].step < steps)
#define MAY_CALL (failure[me] == Fine && len(stream[me]) < CALLS_IN_FLIGHT)

#ifdef BUG_NO_DRAIN
#define DRAINED true
#else
#define DRAINED (len(stream[me]) == 0)
#endif

proctype Host(byte me) provided (RUNNING) {
  byte calls;
  do
  :: d_step { MAY_CALL -> stream[me] ! Dispatch, calls; calls++ }
  :: d_step { MAY_CALL && faults_left > 0 -> faults_left--; stream[me] ! Combine, calls; calls++ }
  :: d_step { MAY_CALL && faults_left > 0 -> faults_left--; stream[me] ! Refusal, calls; calls = 0 }
  :: d_step { failure[me] == Disagreed && DRAINED -> failure[me] = Fine; rank[me].halted = false; calls = 0 }
  od
}

/* No rows move here, so the header's `items` is free to carry the call's number to the check. */
#define SAME_CALL(peer) (HEADER_OF(peer).items == rank[me].own.items)

inline retire_call() {
  stream[me] ? _, _;
  rank[me].own.kind = 0;
  rank[me].own.items = 0
}

#ifdef BUG_NO_SKIPPING
#define SKIPS (rank[me].outcome == Aborted)
#else
#define SKIPS rank[me].halted
#endif

proctype Stream(byte me) provided (RUNNING) {
  do
  :: d_step { len(stream[me]) > 0 && SKIPS -> retire_call() }
  :: d_step { len(stream[me]) > 0 && !SKIPS -> stream[me] ? <rank[me].own.kind, rank[me].own.items> };
     publish();
     atomic {
       collect();
       require(calls_meet_their_counterparts, !FINE || rank[me].own.kind == Refusal || ALL(SAME_CALL))
     };
     d_step {
       finish();
       retire_call();
       failure[me] = (FINE -> failure[me] : rank[me].outcome);
       rank[me].outcome = (rank[me].outcome == Aborted -> Aborted : Fine)
     }
  od
}

init {
  byte me;
  atomic {
    steps = STEPS;
    for (me : 0 .. RANKS - 1) { START(Host(me), me); START(Stream(me), me) };
    run Fate()
  }
}
