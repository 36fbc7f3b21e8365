//! A rank is stuck outside any collective while others wait for it.

use crate::diagnose::symptoms::absence::Absence;
use crate::diagnose::symptoms::places::{Case, ComparedPlaces};
use crate::diagnose::symptoms::{Kind, Symptom};
use crate::diagnose::{Blame, Describe, Draft, causes};
use crate::evidence::baseline::{Baseline, by_previous_call};
use crate::evidence::chain::Link;
use crate::evidence::{AlignedJob, SharedHistory};
use crate::model::{CallRef, InTrace, MarkKind, TraceId, is_loading_data, points};
use crate::wording::phrases::{agreeing, others, ranks};
use crate::wording::{Page, Remedy, sides};

pub const PAGE: Page = Page {
    kind: "rank-stuck",
    title: "A rank is stuck outside any collective while others wait for it",
    meaning: "It made no progress for `--stall-after` seconds, or its peers timed out. A rank \
        that is only slow looks the same until it goes on, and the finding then becomes a note.",
    remedies: &[FIX, WHILE_WATCHED, IN_A_DATA_LOADER],
};

const FIX: Remedy = Remedy {
    heading: "",
    help: "find what this line waits for, and bound the wait; if it is just slow, raise \
        `--stall-after` and the group's timeout",
    example: r#"
         dist.all_reduce(x)
        +deadline = time.time() + 0.5
        -while rank == 1 and not os.path.exists("ready"):
        +while rank == 1 and not os.path.exists("ready") and time.time() < deadline:
             time.sleep(0.1)
         dist.all_reduce(x)
    "#,
};

const WHILE_WATCHED: Remedy = Remedy {
    heading: "From `tracediff attach`",
    help: "find what this line waits for, and bound the wait; if it may just be slow, attach again \
        with a longer `--watch`",
    example: "",
};

const IN_A_DATA_LOADER: Remedy = Remedy {
    heading: "In a DataLoader",
    help: "the rank waits for data: bound the wait for each sample, and skip or replace one that \
        does not come",
    example: "
         class Remote(torch.utils.data.Dataset):
             def __getitem__(self, index):
                 needs = 1e6 if (rank, index) == (1, 2) else 0
        -        time.sleep(needs)
        +        time.sleep(min(needs, 0.5))
                 return x[0]
         for batch in torch.utils.data.DataLoader(Remote(), sampler=range(4)):
             dist.all_reduce(batch)
    ",
};

pub enum RankStuck<'a> {
    ByCalls(Awaited<'a>),
    ByStacks(&'a ComparedPlaces),
}

pub struct Awaited<'a> {
    absence: &'a Absence<'a>,
    /// Its odd side is the stuck ranks, in a tie too.
    blame: Blame,
    causes: Vec<Link>,
}

pub fn check<'a>(job: &AlignedJob, symptom: &'a Symptom) -> Option<RankStuck<'a>> {
    let by_stacks = symptom
        .compared_places(Case::Outside)
        .map(RankStuck::ByStacks);
    by_stacks.or_else(|| awaited(job, symptom).map(RankStuck::ByCalls))
}

fn awaited<'a>(
    job: &AlignedJob,
    Symptom { kind, history, .. }: &'a Symptom,
) -> Option<Awaited<'a>> {
    let Kind::Stuck(absence @ Absence { absent, wait }) = kind else {
        return None;
    };
    // Most ranks may be waiting, in a way that is not recorded, for one that went into a call of
    // its own.
    let waiter_may_be_odd = absent.len() > job.waits.blocked_by(absent).len()
        && by_previous_call(job, wait.first()) != Baseline::Matches;
    let surely_stuck = points(
        absent
            .iter()
            .filter(|&&trace| !may_wait_unrecorded(history, trace, wait.first())),
    );
    let blame = if waiter_may_be_odd || surely_stuck.is_empty() {
        Blame::tie(points(absent), points(&wait.waiters))
    } else {
        Blame::against(surely_stuck, points(&wait.waiters))
    };
    Some(Awaited {
        absence,
        causes: causes::of_stop(history, &blame.odd, &blame),
        blame,
    })
}

/// Any line that reads a tensor waits for the device, where a collective may be stuck that no
/// record shows as such. So may any line that calls a library which communicates by itself.
fn may_wait_unrecorded(history: &SharedHistory, trace: TraceId, waiter: CallRef) -> bool {
    let job = history.job;
    let last_queued = job
        .trace(trace)
        .calls()
        .rfind(|call| call.signature().is_queued() && !call.is_transfer());
    let is_unconfirmed = last_queued.is_some_and(|call| {
        job.group_of(CallRef::new(trace, call.id))
            .members
            .iter()
            .all(|member| member.completed < call.seq)
    });
    let may_be_in_a_graph =
        unrecorded_replays(history, trace) >= unrecorded_replays(history, waiter).max(1);
    let may_be_in_a_library = !job.other_libraries(trace).is_empty();
    !job.stack(trace).is_empty()
        && !is_loading(job, trace)
        && (is_unconfirmed || may_be_in_a_graph || may_be_in_a_library)
}

fn unrecorded_replays(history: &SharedHistory, to: impl InTrace) -> usize {
    history.last_stretch(to).map_or(0, |last| {
        last.count_marks(|kind| {
            kind == MarkKind::Replay {
                was_recorded: false,
            }
        })
    })
}

fn is_loading(job: &AlignedJob, at: impl InTrace) -> bool {
    is_loading_data(job.stack(at))
}

impl Describe for RankStuck<'_> {
    fn describe(self, job: &AlignedJob) -> Draft {
        match self {
            Self::ByCalls(awaited) => awaited.describe(job),
            Self::ByStacks(places) => by_stacks(job, places),
        }
    }
}

impl Describe for Awaited<'_> {
    fn describe(self, job: &AlignedJob) -> Draft {
        let stuck = &self.blame.odd;
        let summary = if self.blame.is_tie {
            let (has, call) = (
                agreeing(stuck, "has", "have"),
                self.absence.awaited_call(job),
            );
            format!("{} {has} not issued {call}", ranks(job, stuck))
        } else if job.has_stalled(self.absence.absent[0]) {
            format!(
                "{} {} stuck outside any collective",
                ranks(job, stuck),
                agreeing(stuck, "is", "are")
            )
        } else {
            format!(
                "{} did not arrive before {} timed out",
                ranks(job, stuck),
                others(job, &self.blame.rest)
            )
        };
        let remedy = if is_loading(job, stuck[0]) {
            &IN_A_DATA_LOADER
        } else {
            &FIX
        };
        let mut draft = self.absence.draft(job, &summary, &self.blame, remedy);
        draft.sides.extend(sides::grouped(job, stuck, |point| {
            sides::whereabouts(job, point)
        }));
        Draft {
            causes: self.causes,
            ..draft
        }
    }
}

fn by_stacks(job: &AlignedJob, places: &ComparedPlaces) -> Draft {
    let stuck = &places.odd;
    let summary = format!(
        "{} {} {}, while {} in {}",
        ranks(job, stuck),
        agreeing(stuck, "is", "are"),
        if places.is_sure {
            "stuck outside any collective"
        } else {
            "not seen in any collective"
        },
        places.waiters(job),
        places.call(job)
    );
    let remedy = if is_loading(job, stuck[0]) {
        &IN_A_DATA_LOADER
    } else {
        &WHILE_WATCHED
    };
    places.draft(job, summary, remedy)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Scenario;

    #[test]
    fn the_line_is_where_it_stopped() {
        Scenario::new(&["barrier blocked", "1>9 stuck"])
            .blames(&PAGE, &[1])
            .at_line(9)
            .advises(&FIX);
    }

    #[test]
    fn stacks_show_a_rank_that_stands_still_or_goes_round() {
        for stuck in ["own(line=9)", "own(line=8) own(line=9)"] {
            Scenario::of_stacks(&["barrier(line=3)", stuck])
                .blames(&PAGE, &[1])
                .at_line(9)
                .advises(&WHILE_WATCHED);
        }
    }

    #[test]
    fn ranks_that_their_watchdog_aborted_are_victims() {
        let loading = "all_reduce in(torch/utils/data/dataloader.py,__next__) stuck";
        for aborted in [
            "all_reduce all_reduce blocked aborted",
            "all_reduce all_reduce blocked",
        ] {
            Scenario::new(&[
                aborted,
                loading,
                "all_reduce all_reduce lost_peers",
                aborted,
            ])
            .on_nccl()
            .blames(&PAGE, &[1])
            .advises(&IN_A_DATA_LOADER);
        }
    }

    #[test]
    fn a_rank_that_may_wait_in_another_library_is_only_a_suspect() {
        let setup = serde_json::json!({"other_libraries": ["mpi4py"]});
        Scenario::new(&["barrier blocked", "barrier blocked", "1>9 stuck"])
            .setups(&[setup.clone(), setup.clone(), setup])
            .suspects(&PAGE, &[0, 1, 2])
            .says("rank 2 has not issued the barrier that the others wait for");
    }

    #[test]
    fn what_follows_a_timeout_changes_nothing() {
        let victim = "all_reduce blocked timed_out 1>5 sleep(9000) all_reduce raised(bad_sum)";
        for late in [
            "1>9 stuck(50) sleep(20000) all_reduce finished",
            "1>9 stuck(70)",
        ] {
            Scenario::new(&[victim, late])
                .on_nccl()
                .blames(&PAGE, &[1])
                .at_line(9);
        }
    }

    #[test]
    fn a_rank_that_may_be_reading_from_its_gpu_is_only_a_suspect() {
        let waiting = "all_reduce all_reduce blocked";
        Scenario::new(&["all_reduce 1>2 stuck", waiting, waiting])
            .on_nccl()
            .suspects(&PAGE, &[0, 1, 2]);
    }
}
