//! Ranks wait, and the files show only where: by their stacks, or by the errors that they gave up
//! with. Nothing numbers their calls, so it is their places that are compared.

use indexmap::IndexMap;

use super::{AccountedFor, Kind, Symptom};
use crate::evidence::rank_state::RankState;
use crate::evidence::{AlignedJob, Outcome, SharedHistory, largest_first};
use crate::model::{Frame, Op, Rank, TraceId, Witness, is_loading_data, sorted};

pub struct ComparedPlaces {
    pub case: Case,
    /// The ranks that wait, by their place. The largest side comes first.
    pub waiting: Vec<Vec<TraceId>>,
    /// The ranks to look at.
    pub odd: Vec<TraceId>,
    /// The evidence singles them out.
    pub is_sure: bool,
    /// The ranks of which the files show neither a wait nor a stack.
    pub unseen: Vec<Rank>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Case {
    /// A peer says which ranks did not come.
    Named(Witness),
    Gone,
    Outside,
    Unseen,
    Apart,
    Together,
}

impl Symptom<'_> {
    pub fn compared_places(&self, case: Case) -> Option<&ComparedPlaces> {
        match &self.kind {
            Kind::ComparedPlaces(places) if places.case == case => Some(places),
            _ => None,
        }
    }
}

pub fn named_absent<'a>(job: &'a AlignedJob, _: &AccountedFor) -> Option<Symptom<'a>> {
    let odd = those(job, |trace| job.trace(trace).missed_by.is_some());
    let witness = job.trace(odd.first()?).missed_by?;
    let is_working = |&trace: &TraceId| job.rank_state(trace) == RankState::Working;
    // A recorded wait says more than NCCL's counts do.
    let is_recorded = job.log(odd[0]).is_some() && !job.waits.all.is_empty();
    if job.facts.succeeded || is_recorded || odd.iter().any(is_working) {
        return None;
    }
    let mut waiting = sides(job);
    for side in &mut waiting {
        side.retain(|trace| odd.binary_search(trace).is_err());
    }
    waiting.retain(|side| !side.is_empty());
    let places = ComparedPlaces {
        case: Case::Named(witness),
        is_sure: witness != Witness::Ncclras || odd.iter().all(|&trace| lags_by_itself(job, trace)),
        waiting,
        odd,
        unseen: Vec::new(),
    };
    Some(symptom(job, places))
}

/// Ranks that run are often a call apart, so it must have stood still. And it must not be held up
/// itself, in a transfer or a graph, which NCCL does not count.
fn lags_by_itself(job: &AlignedJob, trace: TraceId) -> bool {
    let is_held_up = match job.rank_state(trace) {
        RankState::Waits(op) => op.is_transfer(),
        state => state == RankState::WaitsForDevice,
    };
    let has_stalled = job.log(trace).is_some() && job.has_stalled(trace);
    (has_stalled || job.was_seen_still(trace)) && !is_held_up
}

pub fn find<'a>(job: &'a AlignedJob, _: &AccountedFor) -> Option<Symptom<'a>> {
    let state = |wanted: RankState| those(job, |trace| job.rank_state(trace) == wanted);
    let (waiting, outside) = (sides(job), state(RankState::BlockedOutsideCollective));
    let has_given_up = job.outcomes.contains(&Outcome::LostPeers);
    let was_ended =
        job.facts.cancelled.is_some() && !job.trace_ids().any(|trace| job.timed_out(trace));
    let is_recorded = job.trace_ids().any(|trace| job.log(trace).is_some());
    let has_only_places =
        job.shows().only_failures || job.traces.iter().any(|trace| trace.watch.is_some());
    // Ranks that all spin at one line may just as well be computing.
    let may_compute =
        waiting.len() == 1 && outside.is_empty() && waiting[0] == state(RankState::MayWait);
    let is_one_stack = job.traces.len() == 1 && !has_given_up && job.traces.raw[0].watch.is_none();
    if waiting.is_empty() || !state(RankState::Working).is_empty() {
        return None;
    }
    if is_recorded
        || !has_only_places
        || was_ended
        || may_compute
        || is_one_stack
        || job.facts.succeeded
    {
        return None;
    }
    let gone: Vec<TraceId> = job.traces_with(Outcome::Finished).collect();
    let silent = state(RankState::Unknown)
        .into_iter()
        .filter(|&trace| job.outcome(trace) != Outcome::Finished);
    let unseen = sorted(
        silent
            .map(|trace| job.rank(trace))
            .chain(job.missing_ranks()),
    );
    let waiters: usize = waiting.iter().map(Vec::len).sum();
    let (case, is_sure, odd) = if !gone.is_empty() {
        let is_joining = job.rank_state(waiting[0][0]) == RankState::Waits(Op::Init);
        if gone.len() < waiters || is_joining {
            (Case::Gone, true, gone)
        } else {
            let all = sorted(waiting.concat().into_iter().chain(gone));
            (Case::Gone, false, all)
        }
    } else if !outside.is_empty() {
        let is_seen_stuck = |&trace: &TraceId| {
            job.trace(trace).watch.is_some() || is_loading_data(job.stack(trace))
        };
        (
            Case::Outside,
            outside.len() <= waiters && outside.iter().all(is_seen_stuck),
            outside,
        )
    } else if !unseen.is_empty() && (has_given_up || waiting.len() == 1) {
        (Case::Unseen, false, Vec::new())
    } else if waiting.len() > 1 {
        let has_majority = 2 * waiting[0].len() > waiters;
        let odd = sorted(waiting[usize::from(has_majority)..].concat());
        (Case::Apart, stands_alone(job, &waiting, unseen.len()), odd)
    } else {
        (Case::Together, false, waiting[0].clone())
    };
    Some(symptom(
        job,
        ComparedPlaces {
            case,
            waiting,
            odd,
            is_sure,
            unseen,
        },
    ))
}

fn symptom(job: &AlignedJob, places: ComparedPlaces) -> Symptom<'_> {
    let all: Vec<TraceId> = job.trace_ids().collect();
    Symptom::new(
        Kind::ComparedPlaces(places),
        SharedHistory::new(job, &all),
        all,
    )
}

fn those(job: &AlignedJob, is_one: impl Fn(TraceId) -> bool) -> Vec<TraceId> {
    job.trace_ids().filter(|&trace| is_one(trace)).collect()
}

fn sides(job: &AlignedJob) -> Vec<Vec<TraceId>> {
    let mut sides: IndexMap<_, Vec<TraceId>> = IndexMap::new();
    // A traceback begins where its exception was caught, so some are only shorter.
    let raised = job
        .trace_ids()
        .filter(|&trace| job.trace(trace).ending.is_some());
    let depths = raised.map(|trace| job.stack(trace).iter().filter(|frame| frame.user).count());
    let depth = depths
        .filter(|&depth| depth > 0)
        .min()
        .unwrap_or(usize::MAX);
    for trace in job.trace_ids() {
        let op = match job.rank_state(trace) {
            RankState::Waits(op) => Some(op),
            RankState::WaitsForDevice | RankState::MayWait => None,
            _ => continue,
        };
        let place: Vec<&Frame> = job
            .stack(trace)
            .iter()
            .filter(|frame| frame.user)
            .take(depth)
            .collect();
        let payload = job
            .trace(trace)
            .calls()
            .next()
            .map(|call| call.signature().payload());
        sides.entry((op, place, payload)).or_default().push(trace);
    }
    largest_first(sides.into_values())
}

/// One rank against all the others is wrong only if all wait on one group. On another group, or in
/// a receive, it may be waiting for one of them that left a call out. And a call with a root can
/// let it go ahead.
fn stands_alone(job: &AlignedJob, sides: &[Vec<TraceId>], unseen: usize) -> bool {
    let awaited = |side: &Vec<TraceId>| match job.rank_state(side[0]) {
        RankState::Waits(op) => Some(op).filter(|op| !op.is_transfer()),
        _ => None,
    };
    let has_one_group = |&trace: &TraceId| {
        job.trace(trace)
            .watch
            .as_ref()
            .is_some_and(|watch| watch.groups == Some(1))
    };
    matches!(sides, [most, odd] if odd.len() == 1 && most.len() > 1 + unseen)
        && sides.iter().all(|side| awaited(side).is_some())
        && awaited(&sides[0]).is_some_and(|op| op.needs_everyone() || op == Op::Other)
        && sides.iter().flatten().all(has_one_group)
}
