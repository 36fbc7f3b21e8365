//! A rank was killed or crashed.

use crate::diagnose::symptoms::Symptom;
use crate::diagnose::symptoms::failure::FailedRanks;
use crate::diagnose::{Describe, Draft};
use crate::evidence::AlignedJob;
use crate::model::{Ending, TraceId, Unranked, is_crash};
use crate::wording::{Page, Remedy, logs, sides};

pub const PAGE: Page = Page {
    kind: "rank-killed",
    title: "A rank was killed or crashed",
    meaning: "Its journal stops, while its peers lived to record their own end. `os._exit` looks \
        the same.",
    remedies: &[FIX, CRASHED, OUT_OF_MEMORY],
};

const FIX: Remedy = Remedy {
    heading: "",
    help: "something ended this process: most often the kernel, for want of memory (see `dmesg` \
        and the job's memory limit), or the scheduler",
    example: "
         for step in range(4):
        -    if (rank, step) == (1, 2):
        -        os.kill(os.getpid(), 9)
             dist.all_reduce(x)
    ",
};

const CRASHED: Remedy = Remedy {
    heading: "A segmentation fault or an abort",
    help: "native code crashed in this process; its own output, just before the end, should say \
        which",
    example: "",
};

const OUT_OF_MEMORY: Remedy = Remedy {
    heading: "For want of memory",
    help: "this is the host's memory and not the GPU's: ask the scheduler for more, or hold less \
        in each rank and its DataLoader workers",
    example: "",
};

const MOST_SIZES: usize = 4;

pub enum RankKilled<'a> {
    Ranked(FailedRanks<'a>),
    Unranked(&'a Unranked),
}

pub fn check<'a>(_: &AlignedJob, symptom: &'a Symptom) -> Option<RankKilled<'a>> {
    let died = |ending: &Ending| matches!(ending, Ending::Crashed { .. } | Ending::Killed { .. });
    let ranked = symptom.failure_with(|ending| {
        !matches!(ending, Some(Ending::Raised { .. } | Ending::Exited { .. }))
    });
    ranked
        .map(RankKilled::Ranked)
        .or_else(|| symptom.unranked_with(died).map(RankKilled::Unranked))
}

impl Describe for RankKilled<'_> {
    fn describe(self, job: &AlignedJob) -> Draft {
        let mut draft = match self {
            Self::Ranked(failed) => {
                // A job's own fault handler keeps a crash out of the recording, but not from the launcher.
                let signal = job.killed_by(failed.failure.failed[0]);
                let crash = signal.is_some_and(is_crash).then_some(Ending::Killed {
                    signal,
                    out_of_memory: false,
                });
                let ending = failed.ending.or(crash.as_ref());
                let what = ending.map_or("was killed".into(), sides::how_it_ended);
                let remedy = remedy(ending);
                let details = failed
                    .failure
                    .failed
                    .iter()
                    .filter_map(|&trace| memory(job, trace))
                    .take(MOST_SIZES)
                    .collect();
                Draft {
                    details,
                    ..failed.draft(job, &what, remedy)
                }
            }
            Self::Unranked(process) => process.draft(
                job,
                &sides::how_it_ended(&process.ending),
                remedy(Some(&process.ending)),
            ),
        };
        draft.details.extend(logs::last_words(&job.facts));
        draft
    }
}

fn memory(job: &AlignedJob, trace: TraceId) -> Option<String> {
    let megabytes = job.log(trace)?.resident_bytes? / 1_000_000;
    Some(format!(
        "rank {} last held {megabytes} MB of its host's memory",
        job.rank(trace)
    ))
}

fn remedy(ending: Option<&Ending>) -> &'static Remedy {
    match ending {
        Some(Ending::Crashed { .. }) => &CRASHED,
        Some(Ending::Killed {
            signal: Some(signal),
            ..
        }) if is_crash(*signal) => &CRASHED,
        Some(Ending::Killed {
            out_of_memory: true,
            ..
        }) => &OUT_OF_MEMORY,
        _ => &FIX,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Scenario;

    #[test]
    fn a_journal_that_stops_while_its_peers_lose_it() {
        Scenario::new(&["barrier barrier lost_peers", "barrier 1>5 killed"])
            .blames(&PAGE, &[1])
            .at_line(5)
            .advises(&FIX);
    }

    #[test]
    fn of_several_ranks_that_nccl_aborted_at_once_none_is_singled_out() {
        Scenario::new(&[
            "all_reduce aborted",
            "all_reduce aborted",
            "all_reduce terminated",
        ])
        .on_nccl()
        .suspects(&PAGE, &[0, 1, 2])
        .advises(&CRASHED);
    }
}
