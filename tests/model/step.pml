/* What all steps share: headers, endings and a rank's death. Mirrors `StepContext` and `Watchdog`.
 *
 * A wait and the access that it guards are one transition. That hides no order of events, because signals only
 * grow: a wait that could pass earlier can still pass later. Each BUG_ switch removes one guard of the protocol.
 */

#define RANKS 3
#define NOBODY RANKS
#define NEVER 255
#define BIT(r) (1 << (r))
#define ALL(holds) (holds(0) && holds(1) && holds(2))

mtype = { Refusal, Dispatch, Combine, Fine, Disagreed, Aborted };

/* Properties are variables so that Spin's report names them. ONLY=name checks that one alone, so a model
 * declares its own before it includes this file. */
bool headers_are_read_before_reuse = true;
bool headers_are_of_this_step = true;
bool finished_steps_are_not_aborted = true;
bool no_survivor_is_stuck = true;

inline require(property, holds) {
  property = property && (holds);
#ifdef ONLY
  assert(ONLY)
#else
  assert(property)
#endif
}

typedef Header {
  byte step;
  mtype kind;  /* stands for the signature and the fault */
  byte items;
  bool exposed
};

typedef Rank {
  Header headers[2 * RANKS];
  Header own;
  byte step;
  byte epoch;
  bool halted;
  bool follows_agreement = true;
  mtype outcome = Fine;
  byte finished;
  byte abort_from = NEVER
};

Rank rank[RANKS];
byte steps;  /* that each rank is to take */
byte dead = NOBODY;

/* A `provided` clause freezes a dead rank's processes, and it cannot read their parameters. */
hidden byte rank_of[12];
#define OWNER rank_of[_pid]
#define START(process, owner) rank_of[_nr_pr] = owner; run process

#ifdef BUG_ONE_HEADER_BUFFER
#define HEADER(at, number, from) rank[at].headers[from]
#else
#define HEADER(at, number, from) rank[at].headers[(number) % 2 * RANKS + (from)]
#endif

#define NEXT ((me + 1) % RANKS)
#define LAST ((me + 2) % RANKS)
#define NUMBER (rank[me].step + 1)
#define HEADER_OF(peer) HEADER(me, NUMBER, peer)
#define FINE (rank[me].outcome == Fine)
#define TOLD_TO_ABORT (rank[me].abort_from <= NUMBER)

#define SENT_PREVIOUS(peer) (HEADER(me, NUMBER - 1, peer).step >= NUMBER - 1)
#ifdef BUG_NO_WAIT_BEFORE_PUBLISH
#define HAS_TURN_TO_PUBLISH true
#else
#define HAS_TURN_TO_PUBLISH (rank[me].follows_agreement || ALL(SENT_PREVIOUS))
#endif
#define SENT_CURRENT(peer) (HEADER_OF(peer).step >= NUMBER)
#define IS_CURRENT(peer) (HEADER_OF(peer).step == NUMBER)
#define AGREES(peer) (HEADER_OF(peer).kind == rank[me].own.kind)

/* Allowed even if the signal has come, because it may come between a failed poll and the read of the abort word. */
inline abort_step() {
  require(finished_steps_are_not_aborted, rank[dead].finished < NUMBER);
  rank[me].outcome = Aborted
}

/* A rank may read its headers until its step ends. */
inline send_header(to) {
  require(headers_are_read_before_reuse, HEADER(to, NUMBER, me).step <= rank[to].step);
  HEADER(to, NUMBER, me).kind = rank[me].own.kind;
  HEADER(to, NUMBER, me).items = rank[me].own.items;
  HEADER(to, NUMBER, me).exposed = rank[me].own.exposed;
  HEADER(to, NUMBER, me).step = NUMBER
}

inline publish_in_order(first, second) {
  d_step { HAS_TURN_TO_PUBLISH -> send_header(me); send_header(first) };
  d_step {
    send_header(second);
#ifdef BUG_FINISHED_AT_PUBLISH
    rank[me].finished = NUMBER
#endif
  }
}

inline publish() {
  if
  :: publish_in_order(NEXT, LAST)
  :: publish_in_order(LAST, NEXT)
  :: d_step { !rank[me].follows_agreement && TOLD_TO_ABORT -> abort_step() }
  fi
}

inline collect() {
  if
  :: !FINE || rank[me].own.kind == Refusal
  :: FINE && rank[me].own.kind != Refusal && ALL(SENT_CURRENT) ->
     require(headers_are_of_this_step, ALL(IS_CURRENT));
     rank[me].outcome = (ALL(AGREES) -> Fine : Disagreed)
  :: FINE && rank[me].own.kind != Refusal && TOLD_TO_ABORT -> abort_step()
  fi
}

inline finish() {
  rank[me].finished = (rank[me].outcome == Aborted -> rank[me].finished : NUMBER);
  rank[me].halted = !FINE;
#ifdef BUG_REFUSAL_COUNTS_AS_AGREED
  rank[me].follows_agreement = FINE;
#else
  rank[me].follows_agreement = FINE && rank[me].own.kind != Refusal;
#endif
  rank[me].step++
}

/* The watchdogs learn of a death at once. A late one adds no behaviour, since a wait may put off its abort. */
inline die(victim) {
  for (survivor : 0 .. RANKS - 1) {
#if defined(BUG_NO_WATCHDOG)
    skip
#elif defined(BUG_ABORT_EVERY_STEP)
    rank[survivor].abort_from = 0
#else
    rank[survivor].abort_from = rank[victim].finished + 1
#endif
  };
  dead = victim
}

#define AT_REST(r) (r == dead || rank[r].step == steps || rank[r].outcome == Aborted && rank[r].halted)

/* Kills at most one rank, at any point, and takes stock when nothing can move any more. */
proctype Fate() {
  byte survivor;
  do
#ifdef DEATH
  :: d_step { dead == NOBODY -> die(0) }
#ifndef RANKS_ARE_ALIKE
  :: d_step { dead == NOBODY -> die(1) }
  :: d_step { dead == NOBODY -> die(2) }
#endif
#endif
  :: timeout -> require(no_survivor_is_stuck, ALL(AT_REST)); break
  od
}
