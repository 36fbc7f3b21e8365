//! Every number that can change a verdict, with its reason. Numbers that only bound work stand
//! beside that work.

/// A cycle of waits cannot end by itself, so this is enough to be sure that the ranks were in it
/// and not just passing.
pub const SETTLED_CYCLE_SECONDS: f64 = 3.0;
/// A wait this long that a signal cut short may well have been a hang.
pub const SUSPICIOUS_WAIT_SECONDS: f64 = 30.0;
/// Whoever presses Ctrl-C after a wait this long has taken it for a hang, and wants to know why.
pub const HUNG_AT_CTRL_C_SECONDS: f64 = 5.0;
/// A shorter wait is ordinary skew between ranks. It is no timeout, and not worth a mention.
pub const NOTICEABLE_WAIT_SECONDS: f64 = 1.0;
/// A rank that aborts after waiting this long for its GPU was aborted by NCCL's watchdog. No one
/// sets a shorter timeout.
pub const SHORTEST_TIMEOUT_SECONDS: f64 = 4.0;
/// With a faulthandler of the user's, an abort leaves no trace and looks like any kill, so the wait
/// must be longer.
pub const SHORTEST_UNSEEN_TIMEOUT_SECONDS: f64 = 25.0;
/// Schedulers wait at most about this long between SIGTERM and SIGKILL.
pub const LONGEST_GRACE_SECONDS: i64 = 600;
/// A process that still makes progress this long after a signal is not clearing up.
pub const CLEARING_UP_SECONDS: u64 = 60;
/// A process that is alive after this share of the stall timeout has survived its signal.
pub const SURVIVED_SHARE_OF_STALL: f64 = 0.8;

/// A side that is this many times as large as all the others is right, whatever unseen ranks did.
pub const OVERWHELMING_MAJORITY: usize = 3;
/// A mismatch is reported while the job runs once this many members have shown their side, enough
/// for a majority.
pub const MEMBERS_FOR_A_MAJORITY: usize = 3;
/// What a rank did counts as its baseline once it has done so this many times, since once may be
/// chance.
pub const REPEATS_FOR_A_BASELINE: usize = 2;
/// Ranks that slip against each other at more than one step in this many are out of step by design.
pub const STEPS_PER_SLIP: usize = 3;
/// A row of counters can be recognised by its numbers only beyond this many calls. Every group
/// passes the first few.
pub const DISTINCTIVE_COUNT: u32 = 8;
/// A job that exchanges one part in this many of its model's elements is bringing its replicas
/// together itself.
pub const MODEL_PARTS_FOR_RESYNC: u64 = 2;
/// A reduction of at most this many elements is of a loss or a metric, and not of gradients.
pub const LARGEST_SCALAR: u64 = 1;

/// A call this few events after a communication error is made by the code that handles the error.
pub const EVENTS_IN_A_HANDLER: usize = 256;
/// How many earlier stretches between agreed calls show what is usual. That is many steps of most
/// jobs.
pub const STRETCHES_FOR_A_BASELINE: usize = 256;
/// How far back to look for two lines whose calls were paired before.
pub const RECENT_AGREED_CALLS: usize = 4096;
/// More than this many independent faults are one fault that repeats, in every group of a kind say.
pub const MOST_FAULTS_OF_A_KIND: usize = 16;

/// A process that uses this much of a core is computing, and not waiting.
pub const BUSY_CORES: f64 = 0.25;
/// A longer sleep outlasts a group's default timeout, so its peers would not survive it.
pub const LONGEST_DELIBERATE_SLEEP_SECONDS: f64 = 600.0;
/// All that a rank prints about its end comes within this time, since NCCL's watchdog takes a
/// minute or two to dump and abort. The same end at a later time is of a later attempt.
pub const LOGGED_END_SECONDS: i64 = 300;
/// Logs of one job can end a long timeout apart. Logs that are further apart are of two jobs.
pub const LOGS_APART_SECONDS: i64 = 3 * 3600;
/// Peers and launchers print little more once a rank has died. A job that prints more than this
/// after a traceback caught the error and went on.
pub const LINES_AFTER_A_FATAL_ERROR: usize = 40;
/// Or this many, if they do not tell of steps or losses.
pub const LINES_OF_CLEARING_UP: usize = 400;
/// CUDA's and NCCL's errors go on for this many lines of advice.
pub const LINES_OF_A_DEVICE_ERROR: usize = 6;

/// Two windows count as lined up once this many calls agree. With fewer, the fault may lie before
/// the call whose number they share.
pub const AGREED_CALLS_TO_LINE_UP: usize = 3;
/// One counterpart that differs from a rank may itself be the odd one.
pub const WITNESSES_OF_A_DEVIATION: usize = 2;

/// A job that reduces one part in this many of its gradients' elements, after backward, is averaging
/// them itself. Metrics are far fewer.
pub const GRADIENT_PARTS_FOR_AVERAGING: u64 = 4;
/// A scaler that starts too high overflows in up to 16 steps. This many are no longer that.
pub const SKIPPED_STEPS_FOR_OVERFLOW: usize = 24;
/// No scale cures a loss that is NaN, so fewer steps show that training has stopped.
pub const SKIPPED_STEPS_FOR_BAD_LOSS: usize = 8;
/// Format 2 stopped noting values that are not finite after this many.
pub const NOTES_OF_FORMAT_2: usize = 64;
/// Tensors that are closer than this share differ only in the last bits of float32.
pub const LAST_BITS: f64 = 1e-6;
/// What is seen in this many checks, or in this many batches, is no accident of one step.
pub const CHECKS_FOR_A_HABIT: usize = 3;
/// Two shuffles of fewer samples may agree by chance.
pub const SAMPLES_OF_A_SHUFFLE: usize = 8;
/// A GPU that adds in another order changes a tensor by less than this share, in half precision too.
pub const ROUNDING_ERROR: f64 = 0.03;
/// One activation that differs may be a placeholder. This many are a habit.
pub const DIFFERING_DECLARATIONS: usize = 2;

/// The first steps compile, allocate and fill caches, each rank at its own pace.
pub const WARM_UP_STEPS: usize = 2;
/// A rank that is slow in fewer steps than this has paused, and is no straggler.
pub const SLOW_STEPS_OF_A_STRAGGLER: usize = 5;
/// The same for a profiler's trace. It often has three steps, of which the first does not count.
pub const SLOW_STEPS_IN_A_PROFILE: usize = 2;
/// A busy host keeps a process from its core for about this long.
pub const HOST_NOISE_NANOSECONDS: i64 = 20_000_000;
/// A GPU has no such scheduler.
pub const DEVICE_NOISE_NANOSECONDS: i64 = 1_000_000;
/// A rank is slow in a step if it adds this share to it.
pub const SHARE_OF_A_SLOW_STEP: f64 = 0.08;
/// The share of a job's time that a straggler must cost to get a note.
pub const COST_OF_A_STRAGGLER: f64 = 0.1;
/// Some rank is always the slowest, so slowness that moves about must cost more, and be this many
/// times the noise.
pub const COST_OF_MOVING_SLOWNESS: (f64, i64) = (0.2, 3);
/// If a rank's next event came this soon after a collective, that event marks the collective's end.
pub const PROMPT_NANOSECONDS: i64 = 5_000_000;

// Bounds on the work that a verdict takes. Beyond them a rule says less.

/// A rank's new decision is compared with that of this many of its neighbours.
pub const PEERS_OF_A_NEW_WAY: usize = 8;
/// In a deadlock of more ranks, none is blamed by its own past.
pub const MOST_RANKS_COMPARED_WITH_THEIR_PAST: usize = 64;
/// A fault in the source shows on a few ranks as well as on all.
pub const RANKS_SEARCHED_FOR_A_SOURCE_FAULT: usize = 8;

// Comparing the numbers of two runs.

/// Sums of float32 that are added in another order stay this close, through many layers.
pub const CLOSE_IN_FLOAT32: f64 = 3e-5;
/// In a coarser type they stay within this many roundings.
pub const ROUNDINGS_IN_FORWARD: f64 = 12.0;
/// A gradient jumps where an activation crosses the kink of a ReLU, so it gets more room.
pub const CLOSE_GRADIENTS_IN_FLOAT32: f64 = 2e-3;
pub const ROUNDINGS_IN_BACKWARD: f64 = 40.0;
/// A module, a backward pass or a step may make the error that it is given this many times larger.
pub const GROWTH_OF_AN_ERROR: f64 = 8.0;
/// A gradient whose elements are smaller than this share of the typical one's is measured against that.
pub const SMALLEST_GRADIENT_SHARE: f64 = 0.3;
/// Some optimizers work in half precision whatever the model does.
pub const CLOSE_UPDATES: f64 = 0.1;

/// A verdict reads between this many of a job's latest events and twice as many. Each takes 8 bytes.
pub const MOST_EVENTS_OF_A_JOB: usize = 32 << 20;
/// However many ranks share them, each keeps several steps of a large model.
pub const FEWEST_EVENTS_OF_A_RANK: usize = 32 << 10;
