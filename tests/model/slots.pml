/* Messages through the two banks of slots, with and without hooks. Mirrors `StepState`, `OpenHooks` and the slot steps.
 *
 *   STEPS   steps that each rank takes. Each is a whole message, a hooked one, or a step that uses no bank
 *   FAULTS  how many of them overflow, or are refused or of another kind on one rank
 *   DEATH   one rank may die
 *
 * Every message has metadata_blocks and rows, as a dispatch does; a combine has only the rows. Hosts raise errors at once
 * here, and calls.pml has those that are late.
 */

bool banks_are_read_before_reuse = true;
bool receives_get_their_rows = true;
bool receives_get_their_metadata = true;
bool receives_get_their_headers = true;

#if FAULTS == 0
#define RANKS_ARE_ALIKE
#endif
#include "step.pml"

#define BANKS 2

/* `Rings` is a count, or any other step that meets its peers and uses no bank. */
mtype = { Whole, Hooked, Rings, Retry, Overflowed };

/* The first rank to reach a step chooses it for all. Only the checker knows `verdict` before the headers are in. */
typedef Plan {
  mtype kind[RANKS];
  mtype verdict
};

Plan plan[STEPS + 1];
byte faults_left = FAULTS;

/* Each place holds the step that last wrote it, which for a row is also its flag. */
typedef Bank {
  byte metadata_blocks[RANKS];
  byte rows[RANKS];
  byte credits[RANKS];
  byte last_hooked
};

/* A hooked call from its settling to its receive. It is filed under its bank. */
typedef Hook {
  byte step;
  byte message;
  byte kept_headers[RANKS];
  bool overtaken
};

typedef Window {
  Bank banks[BANKS];
  Hook hooks[BANKS];
  byte messages;
  byte headers_due;  /* a mask of ranks */
  bool rows_due;
  byte receiving = BANKS
};

Window window[RANKS];

/* Scratch, which never outlives a d_step. */
hidden byte i, j, verdict;

/* A hooked step stays the current one until it is settled, so `rank[me].step` counts settled steps. */
#define KIND rank[me].own.kind
#define IN_SLOTS(kind) (kind == Whole || kind == Hooked)
#define MESSAGE (window[me].messages + 1)
#ifdef BUG_ONE_BANK
#define BANK_OF(message) 0
#else
#define BANK_OF(message) ((message) % BANKS)
#endif
#define BANK(owner) window[owner].banks[BANK_OF(MESSAGE)]
#define HOOK(bank) window[me].hooks[bank]

/* Each step cuts the rows' room anew, so a source may write where another did before. */
#define ROW_OF(source, number) (((source) + (number)) % RANKS)

/* Choosing and starting a step. */

#define UNPLANNED (NUMBER <= STEPS && plan[NUMBER].verdict == 0)
#define FREE_CHOICE (UNPLANNED && plan[NUMBER - 1].verdict != Retry)
#define MAY_FAIL (FREE_CHOICE && faults_left > 0)

/* The first fault is on rank 0, which stands for any. A later refusal may be on another. */
inline choose(usual, odd_rank, odd, result) {
  for (i : 0 .. RANKS - 1) { plan[NUMBER].kind[i] = (i == odd_rank -> odd : usual) };
  plan[NUMBER].verdict = result;
  faults_left = faults_left - (result != Fine)
}

#ifdef BUG_NO_EARLY_RECEIVE
#define IN_THE_WAY(bank) false
#else
#define IN_THE_WAY(bank) HOOK(bank).overtaken
#endif
#define NEXT_KIND plan[NUMBER].kind[me]

/* The host first receives or discards an overtaken call. A rank may do that at any time here, so a guard is enough. */
#define MAY_START (NUMBER <= STEPS && NEXT_KIND != 0 && !(IN_SLOTS(NEXT_KIND) && (IN_THE_WAY(0) || IN_THE_WAY(1))))

inline start_step() {
  KIND = NEXT_KIND;
  NEXT_KIND = 0;
  window[me].headers_due = BIT(RANKS) - 1;
  window[me].rows_due = IN_SLOTS(KIND);
  for (i : 0 .. BANKS - 1) { HOOK(i).overtaken = HOOK(i).step != 0 && (HOOK(i).overtaken || IN_SLOTS(KIND)) };
  skip  /* a d_step cannot end in a jump */
}

/* Sending. On a GPU the blocks that push rows do not wait for the one that plans, and each looks at the credits. */

#define CREDIT (IN_SLOTS(KIND) && BANK(me).last_hooked + BANKS == MESSAGE -> BANK(me).last_hooked : 0)
#ifdef BUG_NO_WAIT_FOR_CREDIT
#define CREDITED(peer) true
#else
#define CREDITED(peer) (BANK(me).credits[peer] >= CREDIT)
#endif
#ifdef BUG_NEVER_DOOMED
#define CREDITED_OR_JOINED(peer) CREDITED(peer)
#else
#define CREDITED_OR_JOINED(peer) (CREDITED(peer) || SENT_CURRENT(peer))
#endif
#ifdef BUG_DOOMED_STEP_WRITES
#define MAY_WRITE_BANKS IN_SLOTS(KIND)
#else
#define MAY_WRITE_BANKS (IN_SLOTS(KIND) && ALL(CREDITED))
#endif
#define HAS_BANK (HAS_TURN_TO_PUBLISH && ALL(CREDITED_OR_JOINED))

#ifdef BUG_ROWS_BEFORE_HEADERS
#define MEETS_FIRST false
#else
#define MEETS_FIRST (!rank[me].follows_agreement)
#endif

#define STILL_OPEN(owner, number) \
    (rank[owner].step < number || window[owner].hooks[0].step == number || window[owner].hooks[1].step == number)
#define ROWS_WANTED(owner, number) (plan[number].verdict == Fine && STILL_OPEN(owner, number))
#define HISTOGRAM_WANTED(owner, number) (plan[number].verdict == Overflowed && STILL_OPEN(owner, number))

inline write_metadata() {
  for (i : 0 .. RANKS - 1) {
    j = BANK(i).metadata_blocks[me];
    require(banks_are_read_before_reuse, !ROWS_WANTED(i, j) && !HISTOGRAM_WANTED(i, j));
    BANK(i).metadata_blocks[me] = NUMBER
  }
}

inline write_rows() {
  for (i : 0 .. RANKS - 1) {
    j = BANK(i).rows[ROW_OF(me, NUMBER)];
    require(banks_are_read_before_reuse, !ROWS_WANTED(i, j));
    BANK(i).rows[ROW_OF(me, NUMBER)] = NUMBER
  }
}

#define SENT (KIND != 0 && window[me].headers_due == 0 && !window[me].rows_due)
#define NOTHING_PUBLISHED (window[me].headers_due == BIT(RANKS) - 1)

/* Peers need nothing more for a hooked step once it has been sent. */
inline note_sending() {
#ifdef BUG_FINISHED_AT_PUBLISH
  rank[me].finished = (window[me].headers_due == 0 -> NUMBER : rank[me].finished)
#else
  rank[me].finished = (KIND == Hooked && SENT -> NUMBER : rank[me].finished)
#endif
}

inline publish_to(ranks) {
  if
  :: NOTHING_PUBLISHED && MAY_WRITE_BANKS -> write_metadata()
  :: else
  fi;
  for (i : 0 .. RANKS - 1) {
    if
    :: (window[me].headers_due & (ranks) & BIT(i)) != 0 -> send_header(i)
    :: else
    fi
  };
  window[me].headers_due = window[me].headers_due & ~(ranks);
  note_sending()
}

inline send_rows() {
  if
  :: MAY_WRITE_BANKS && (!MEETS_FIRST || ALL(AGREES)) -> write_rows()
  :: else
  fi;
  window[me].rows_due = false;
  note_sending()
}

/* Receiving. Reads are made at the last moment, which is the worst. */

#define ROW_IS_IN(bank, source, number) (window[me].banks[bank].rows[ROW_OF(source, number)] >= number)
#ifdef BUG_NO_WAIT_FOR_FLAGS
#define ROWS_ARE_IN(bank, number) true
#else
#define ROWS_ARE_IN(bank, number) \
    (ROW_IS_IN(bank, 0, number) && ROW_IS_IN(bank, 1, number) && ROW_IS_IN(bank, 2, number))
#endif

inline read_metadata(bank, number) {
  for (i : 0 .. RANKS - 1) { require(receives_get_their_metadata, window[me].banks[bank].metadata_blocks[i] == number) }
}

inline read_rows(bank, number) {
  for (i : 0 .. RANKS - 1) { require(receives_get_their_rows, window[me].banks[bank].rows[i] == number) }
}

inline give_credit(bank, number) {
  for (i : 0 .. RANKS - 1) { window[i].banks[bank].credits[me] = number }
}

#define MAY_RETRY(peer) (HEADER_OF(peer).kind == Whole || HEADER_OF(peer).kind == Rings)

inline validate() {
  if
  :: KIND == Refusal -> verdict = Disagreed
#ifdef BUG_NO_SETTLING
  :: KIND == Hooked -> verdict = Fine
#endif
  :: else ->
     require(receives_get_their_headers, ALL(IS_CURRENT));
     verdict = (ALL(AGREES) -> Fine : (ALL(MAY_RETRY) -> Retry : Disagreed))
  fi;
  if
  :: verdict == Fine && IN_SLOTS(KIND) ->
     read_metadata(BANK_OF(MESSAGE), NUMBER);
     verdict = (plan[NUMBER].verdict == Overflowed -> Overflowed : Fine)
  :: else
  fi
}

#if defined(BUG_OVERFLOW_KEEPS_BANK)
#define USES_UP_BANK (verdict == Fine)
#elif defined(BUG_FAILURE_USES_UP_BANK)
#define USES_UP_BANK true
#else
#define USES_UP_BANK (verdict == Fine || verdict == Overflowed)
#endif

/* Ends a whole step, or settles a hooked one. A receive that comes first does the same before its own work. */
inline end_step() {
  validate();
  if
  :: KIND == Whole && verdict == Fine -> read_rows(BANK_OF(MESSAGE), NUMBER)
  :: KIND == Hooked && verdict == Fine ->
     HOOK(BANK_OF(MESSAGE)).step = NUMBER;
     HOOK(BANK_OF(MESSAGE)).message = MESSAGE;
     for (i : 0 .. RANKS - 1) { HOOK(BANK_OF(MESSAGE)).kept_headers[i] = HEADER_OF(i).step }
#ifndef BUG_OVERFLOW_GIVES_NO_CREDIT
  :: KIND == Hooked && verdict == Overflowed -> give_credit(BANK_OF(MESSAGE), MESSAGE)
#endif
  :: else
  fi;
  if
  :: IN_SLOTS(KIND) && USES_UP_BANK ->
     BANK(me).last_hooked = (KIND == Hooked -> MESSAGE : BANK(me).last_hooked);
     window[me].messages++
  :: else
  fi;
  finish();
  rank[me].follows_agreement = verdict == Fine;
  KIND = 0
}

#ifdef BUG_NO_SETTLING
#define MET (KIND == Hooked || ALL(SENT_CURRENT))
#else
#define MET ALL(SENT_CURRENT)
#endif
#define AWAITS_ROWS (KIND == Whole && ALL(AGREES) && plan[NUMBER].verdict != Overflowed)
#define MAY_END (KIND == Refusal || MET && (!AWAITS_ROWS || ROWS_ARE_IN(BANK_OF(MESSAGE), NUMBER)))

inline close_hook(bank) {
  HOOK(bank).step = 0;
  HOOK(bank).message = 0;
  HOOK(bank).overtaken = false;
  for (i : 0 .. RANKS - 1) { HOOK(bank).kept_headers[i] = 0 };
  window[me].receiving = BANKS
}

#define CHOSEN window[me].receiving
#ifdef BUG_HEADERS_NOT_KEPT
#define KEPT_HEADER(peer) HEADER(me, HOOK(CHOSEN).step, peer).step
#else
#define KEPT_HEADER(peer) HOOK(CHOSEN).kept_headers[peer]
#endif
#define IS_OF_HOOK(peer) (KEPT_HEADER(peer) == HOOK(CHOSEN).step)

inline receive() {
  require(receives_get_their_headers, ALL(IS_OF_HOOK));
  read_metadata(CHOSEN, HOOK(CHOSEN).step);
  read_rows(CHOSEN, HOOK(CHOSEN).step);
  give_credit(CHOSEN, HOOK(CHOSEN).message);
  close_hook(CHOSEN)
}

/* Adds up the histograms like any receive, but does not wait for the rows. */
inline discard(bank) {
  read_metadata(bank, HOOK(bank).step);
#ifndef BUG_DISCARD_GIVES_NO_CREDIT
  give_credit(bank, HOOK(bank).message);
#endif
  close_hook(bank)
}

inline abort_wait(number) {
  require(finished_steps_are_not_aborted, rank[dead].finished < number);
  rank[me].outcome = Aborted;
  rank[me].halted = true
}

#define RECEIVING (CHOSEN != BANKS)
#define IDLE (KIND == 0 && !RECEIVING)
#define BETWEEN_CALLS ((KIND == 0 || KIND == Hooked && SENT) && !RECEIVING)
#define MAY_PUBLISH (NOTHING_PUBLISHED && HAS_BANK)

proctype Stream(byte me) provided (dead != OWNER && !rank[OWNER].halted) {
  do
  :: d_step { IDLE && FREE_CHOICE -> choose(Whole, NOBODY, 0, Fine) }
  :: d_step { IDLE && FREE_CHOICE -> choose(Hooked, NOBODY, 0, Fine) }
  :: d_step { IDLE && UNPLANNED -> choose(Rings, NOBODY, 0, Fine) }
  :: d_step { IDLE && MAY_FAIL -> choose(Whole, NOBODY, 0, Overflowed) }
  :: d_step { IDLE && MAY_FAIL -> choose(Hooked, NOBODY, 0, Overflowed) }
  :: d_step { IDLE && MAY_FAIL -> choose(Whole, 0, Refusal, Disagreed) }
  :: d_step { IDLE && MAY_FAIL -> choose(Hooked, 0, Refusal, Disagreed) }
  :: d_step { IDLE && MAY_FAIL -> choose(Hooked, 0, Whole, Disagreed) }
  :: d_step { IDLE && MAY_FAIL -> choose(Hooked, 0, Rings, Disagreed) }
  :: d_step { IDLE && MAY_FAIL -> choose(Whole, 0, Rings, Retry) }
  :: d_step { IDLE && MAY_FAIL && faults_left < FAULTS -> choose(Whole, 1, Refusal, Disagreed) }
  :: d_step { IDLE && MAY_FAIL && faults_left < FAULTS -> choose(Hooked, 1, Refusal, Disagreed) }
  :: d_step { IDLE && MAY_START -> start_step() }

  :: d_step { MAY_PUBLISH || window[me].headers_due != 0 && !NOTHING_PUBLISHED -> publish_to(BIT(RANKS) - 1) }
#ifdef DEATH
  :: d_step { MAY_PUBLISH -> publish_to(BIT(me) | BIT(NEXT)) }
  :: d_step { MAY_PUBLISH -> publish_to(BIT(me) | BIT(LAST)) }
#endif
  :: d_step { window[me].rows_due && HAS_BANK && (!MEETS_FIRST || ALL(SENT_CURRENT)) -> send_rows() }
  :: d_step { SENT && !RECEIVING && MAY_END -> end_step() }

  :: d_step { BETWEEN_CALLS && HOOK(0).step != 0 -> CHOSEN = 0 }
  :: d_step { BETWEEN_CALLS && HOOK(1).step != 0 -> CHOSEN = 1 }
  :: d_step { RECEIVING && ROWS_ARE_IN(CHOSEN, HOOK(CHOSEN).step) -> receive() }
  :: d_step { BETWEEN_CALLS && HOOK(0).step != 0 -> discard(0) }
  :: d_step { BETWEEN_CALLS && HOOK(1).step != 0 -> discard(1) }

  :: d_step { KIND != 0 && !RECEIVING && TOLD_TO_ABORT -> abort_wait(NUMBER) }
  :: d_step { RECEIVING && rank[me].abort_from <= HOOK(CHOSEN).step -> abort_wait(HOOK(CHOSEN).step) }

  /* Closing counts as one more step, so that a rank with an open hook is not at rest. */
  :: d_step { IDLE && rank[me].step == STEPS && HOOK(0).step + HOOK(1).step == 0 -> rank[me].step++ }
  od
}

init {
  byte me;
  atomic {
    steps = STEPS + 1;
    for (me : 0 .. RANKS - 1) { START(Stream(me), me) };
    run Fate()
  }
}
