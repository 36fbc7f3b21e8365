//! Members of a group made different calls at the same position.

use index_vec::{IndexVec, index_vec};

use super::{AccountedFor, Kind, Symptom};
use crate::align::{Mismatch, Presence};
use crate::diagnose::{Blame, causes};
use crate::evidence::chain::Link;
use crate::evidence::{AlignedJob, SharedHistory};
use crate::model::{
    CallId, CallRef, Difference, Op, Site, TraceId, difference, points, sorted, traces,
};
use crate::thresholds::{EVENTS_IN_A_HANDLER, MOST_FAULTS_OF_A_KIND, RECENT_AGREED_CALLS};

pub struct MismatchedCalls<'a> {
    pub aligned: &'a Mismatch,
    /// As `aligned` has it, but calls from unrelated lines differ in their op, whatever their
    /// arguments.
    pub difference: Difference,
    pub sides: Vec<Vec<CallRef>>,
    pub blame: Blame<CallRef>,
    /// Members that had not reached the call.
    pub absent: Vec<TraceId>,
}

impl MismatchedCalls<'_> {
    /// The call that the others are measured against.
    pub fn reference(&self) -> CallRef {
        self.blame.rest[0]
    }
}

/// What each rule for a mismatch needs.
pub struct Disagreement<'a> {
    pub calls: &'a MismatchedCalls<'a>,
    pub causes: Vec<Link>,
}

impl Symptom<'_> {
    /// If this is a mismatch in the given respect.
    pub fn disagreement_on(&self, difference: Difference) -> Option<Disagreement<'_>> {
        let Kind::Mismatch(calls) = &self.kind else {
            return None;
        };
        (calls.difference == difference).then(|| Disagreement {
            calls,
            causes: causes::between(&self.history, &calls.blame),
        })
    }
}

pub fn find<'a>(job: &'a AlignedJob, _: &AccountedFor) -> Vec<Symptom<'a>> {
    first_mismatches(job)
        .into_iter()
        .take(MOST_FAULTS_OF_A_KIND)
        .map(|mismatch| symptom(job, mismatch))
        .collect()
}

/// A rank's later mismatches follow from its first.
fn first_mismatches(job: &AlignedJob) -> Vec<&Mismatch> {
    let all = job.alignment.mismatches.iter();
    let real: Vec<&Mismatch> = all
        .filter(|mismatch| !mismatch.calls().any(|call| handles_an_error(job, call)))
        .collect();
    let mut first_call: IndexVec<TraceId, Option<CallId>> = index_vec![None; job.traces.len()];
    for CallRef { trace, call } in real.iter().flat_map(|mismatch| mismatch.calls()) {
        first_call[trace] = Some(first_call[trace].map_or(call, |first| first.min(call)));
    }
    let is_first = |mismatch: &&Mismatch| {
        mismatch
            .calls()
            .all(|call| first_call[call.trace] == Some(call.call))
    };
    let mut roots: Vec<&Mismatch> = real.iter().copied().filter(is_first).collect();
    if roots.is_empty() {
        roots.extend(real.first());
    }
    roots.sort_by_key(|mismatch| mismatch.calls().map(|call| (call.call, call.trace)).min());
    roots
}

/// Ranks that are clearing up after a peer's death make whatever calls their handlers hold.
fn handles_an_error(job: &AlignedJob, call: CallRef) -> bool {
    let Some(log) = job.log(call) else {
        return false;
    };
    let position = log.position(call.call);
    log.exceptions_in(position.saturating_sub(EVENTS_IN_A_HANDLER)..position)
        .any(|(_, exception)| exception.communication)
}

fn symptom<'a>(job: &'a AlignedJob, mismatch: &'a Mismatch) -> Symptom<'a> {
    let (group, first) = (
        &job.alignment.groups[mismatch.group],
        job.call(mismatch.first()),
    );
    let sides = if mismatch.difference == Difference::Splits {
        sides_of_splits(mismatch)
    } else {
        mismatch.sides.clone()
    };
    let history = SharedHistory::new(job, sides.concat());
    let (mut absent, mut unseen) = (Vec::new(), 0);
    for rank in group.ranks.iter().filter(|_| !first.is_transfer()) {
        match job.alignment.presence(job, group, rank, first.seq) {
            Presence::Absent(trace) => absent.push(trace),
            Presence::Unseen => unseen += 1,
            Presence::Issued(_) | Presence::Passed(_) => {}
        }
    }
    let blame = match mismatch.difference {
        Difference::Splits => blame_for_splits(mismatch, &sides),
        _ => Blame::decide(&history, &sides, unseen),
    };
    let of_arguments = (Difference::Root..=Difference::ReduceOp).contains(&mismatch.difference);
    let met_by_chance = of_arguments
        && !first.is_transfer()
        && (are_unrelated(&history, blame.odd[0], blame.rest[0])
            || mismatch.calls().any(|call| job.may_be_a_barrier(call)));
    let difference = if met_by_chance {
        Difference::Op
    } else {
        mismatch.difference
    };
    let comparable = sides
        .iter()
        .filter(|_| !first.is_transfer())
        .map(points)
        .collect();
    let calls = MismatchedCalls {
        aligned: mismatch,
        difference,
        sides,
        blame,
        absent,
    };
    if !is_certain(job, mismatch) {
        return Symptom::new(Kind::UncertainMismatch(calls), history, Vec::new());
    }
    let involved = if first.op() == Op::Send {
        traces(mismatch.calls())
    } else {
        group.members.iter().map(|member| member.trace).collect()
    };
    let later_failures = involved
        .iter()
        .copied()
        .filter(|&trace| job.outcome(trace).is_failure())
        .collect();
    Symptom {
        sides: comparable,
        later_failures,
        ..Symptom::new(Kind::Mismatch(calls), history, involved)
    }
}

/// Where a file does not say which group a call ran on, ranks may differ because their groups do.
/// No group explains a call that no other rank of the whole job ever made.
fn is_certain(job: &AlignedJob, mismatch: &Mismatch) -> bool {
    let group = &job.alignment.groups[mismatch.group];
    let may_be_out_of_order =
        |call: CallRef| !job.trace(call).shows().final_state && job.trace(call).limits.blind_spots;
    if mismatch.calls().any(may_be_out_of_order) {
        return false;
    }
    if !group.is_unnamed() {
        return true;
    }
    let only_timeouts_are_known = group.inferred && job.shows().only_failures;
    let stands_alone = match &mismatch.sides[..] {
        [most, odd] => most.len() > 1 && odd.len() == 1 && is_unique(job, odd[0]),
        _ => false,
    };
    !only_timeouts_are_known && job.world_size == Some(group.members.len() as u32) && stands_alone
}

fn is_unique(job: &AlignedJob, call: CallRef) -> bool {
    let others = job.trace_ids().filter(|&trace| trace != call.trace);
    let mut signatures = others.flat_map(|trace| &job.trace(trace).stream.signatures);
    signatures.all(|other| difference(job.call(call).signature(), other).is_some())
}

/// Whether two calls of one op met only because the ranks are at different places, so that their
/// arguments are not at fault. The two arms of `if rank == root` are different places too, but are
/// meant for each other.
fn are_unrelated(history: &SharedHistory, a: CallRef, b: CallRef) -> bool {
    let site = |call: CallRef| history.job.call(call).site();
    let (ours, theirs) = (site(a), site(b));
    let have_met = |x: &Site, y: &Site| {
        let recent = history.agreed.iter().take(RECENT_AGREED_CALLS);
        let mut pairs =
            recent.filter_map(|&agreed| history.call(a, agreed).zip(history.call(b, agreed)));
        pairs.any(|(first, second)| {
            site(first).has_same_user_frames(x) && site(second).has_same_user_frames(y)
        })
    };
    let are_partners =
        ours.has_same_user_frames(theirs) || have_met(ours, theirs) || have_met(theirs, ours);
    ours.user_frame().is_some()
        && theirs.user_frame().is_some()
        && !are_partners
        && (ours.is_by_wrapper() != theirs.is_by_wrapper()
            || have_met(ours, ours)
            || have_met(theirs, theirs))
}

/// The rank that is in most of the pairs that disagree, after the others in them.
fn sides_of_splits(mismatch: &Mismatch) -> Vec<Vec<CallRef>> {
    let mut involved: Vec<CallRef> = mismatch.calls().collect();
    involved.sort_unstable();
    let busiest = involved
        .chunk_by(|a, b| a == b)
        .max_by_key(|same| same.len())
        .map_or(involved[0], |same| same[0]);
    let others = sorted(involved.into_iter().filter(|&call| call != busiest));
    vec![
        if others.is_empty() {
            vec![busiest]
        } else {
            others
        },
        vec![busiest],
    ]
}

/// One disagreeing pair does not show which end is wrong; a rank that disagrees with several, or
/// with itself, does.
fn blame_for_splits(mismatch: &Mismatch, sides: &[Vec<CallRef>]) -> Blame<CallRef> {
    let (others, busiest) = (sides[0].clone(), sides[1].clone());
    let is_in_every_pair = mismatch.sides.chunks(2).all(|pair| pair.contains(&busiest));
    Blame {
        is_tie: !(is_in_every_pair && (others.len() > 1 || others == busiest)),
        odd: busiest,
        rest: others,
    }
}
