//! Compares the fingerprints of weights that should be equal, and finds where they first were not.

use std::collections::BTreeMap;
use std::ops::Range;

use index_vec::IndexVec;
use rustc_hash::FxHashMap;

use super::{AlignedJob, largest_first};
use crate::model::{
    CallRef, CallView, Event, EventLog, Fingerprint, GroupId, Holders, MarkKind, Op, Purpose, Role,
    Round, Size, TraceId, total_elements,
};
use crate::thresholds::{ELEMENTS_BESIDE_GRADIENTS, MODEL_PARTS_FOR_RESYNC, ROUNDING_ERROR};

/// Why some ranks should hold the same weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ReplicaKind {
    Declared(u64),
    /// They began with these weights, and the job reduces all their gradients on this group.
    ManuallyAveraged(u64, GroupId),
}

/// Ranks can make different numbers of steps, as under DDP's `join`. So a round is placed by DDP's
/// latest reduction, and by the steps since that.
type Moment = (Option<u32>, u32);

/// The rounds that some replicas took at one moment.
#[derive(Clone)]
pub struct Check<'a> {
    pub bond: ReplicaKind,
    pub rounds: Vec<(TraceId, &'a Round)>,
}

pub struct Drift<'a> {
    pub check: Check<'a>,
    /// The check before it, at which they were equal.
    pub agreed: Option<Check<'a>>,
    pub parameters: Vec<&'a str>,
}

impl<'a> Check<'a> {
    pub fn first(&self) -> &'a Round {
        self.rounds[0].1
    }

    /// The ranks that agree on something, most first.
    pub fn sides<K: Ord>(&self, of: impl Fn(&'a Round) -> K) -> Vec<Vec<TraceId>> {
        let mut alike: BTreeMap<K, Vec<TraceId>> = BTreeMap::new();
        for &(trace, round) in &self.rounds {
            alike.entry(of(round)).or_default().push(trace);
        }
        let mut sides: Vec<_> = alike.into_values().collect();
        sides.sort();
        largest_first(sides)
    }

    fn covers(&self, parameter: &Fingerprint) -> bool {
        match self.bond {
            ReplicaKind::Declared(replicas) => parameter.holders == Holders::Declared(replicas),
            ReplicaKind::ManuallyAveraged(..) => parameter.holders == Holders::Unknown,
        }
    }

    /// How far the weights and the gradients of each rank are from those of the first.
    fn distances(&self) -> impl Iterator<Item = f64> {
        let others = self.rounds[1..].iter();
        let pairs =
            others.flat_map(|(_, round)| round.parameters.iter().zip(&self.first().parameters));
        let sketches = pairs
            .filter(|(own, first)| own.name == first.name && self.covers(own))
            .filter_map(|(own, first)| own.sketches.zip(first.sketches));
        sketches
            .flat_map(|(own, first)| [0, 1].map(|part| own[part].relative_distance(first[part])))
    }

    /// The parameters whose hashes differ. NaN has many patterns of bits, so it is not compared.
    pub fn differing(&self, hash: impl Fn(&Fingerprint) -> Option<u32>) -> Vec<&'a str> {
        let differs = |&(index, own): &(usize, &Fingerprint)| {
            let all = self
                .rounds
                .iter()
                .filter_map(|(_, round)| round.parameters.get(index));
            let mut same = all.filter(|other| other.name == own.name && other.size != Size::Nan);
            let first = same.next().map(&hash);
            self.covers(own) && same.any(|other| Some(hash(other)) != first)
        };
        let all = self.first().parameters.iter().enumerate();
        all.filter(differs).map(|(_, own)| &*own.name).collect()
    }
}

pub fn rounds(job: &AlignedJob, trace: TraceId) -> &[Round] {
    job.log(trace).map_or(&[], |log| &log.numbers.rounds)
}

/// What a rank did on its way to one optimizer step.
#[derive(Default)]
struct Step {
    moment: Option<Moment>,
    /// The elements that the job itself reduced on each group, since backward began.
    reduced: FxHashMap<GroupId, u64>,
}

fn steps(job: &AlignedJob, trace: TraceId, log: &EventLog) -> FxHashMap<u32, Step> {
    let mut wanted: FxHashMap<u32, Step> = FxHashMap::default();
    wanted.extend(
        log.numbers
            .rounds
            .iter()
            .map(|round| (round.taken_at, Step::default())),
    );
    let (mut reduction, mut steps_since, mut is_reducing) = (None, 0, false);
    let mut reduced: FxHashMap<GroupId, u64> = FxHashMap::default();
    for &event in &log.events {
        match event {
            Event::Call(id) => {
                let call = job.trace(trace).call(id);
                if matches!(call.site().purpose, Some(Purpose::DdpBucket { .. })) {
                    (reduction, steps_since) = (Some(call.seq), 0);
                } else if is_reducing && call.op() == Op::AllReduce && !call.site().is_by_wrapper()
                {
                    let sum = reduced
                        .entry(job.group_of(CallRef::new(trace, id)).id)
                        .or_default();
                    *sum = sum.saturating_add(total_elements(call.signature().payload()));
                }
            }
            Event::Mark(id) => match log.marks[id].kind {
                MarkKind::Backward(_) => is_reducing = wanted.contains_key(&log.marks[id].step),
                MarkKind::Step { .. } => {
                    if let Some(step) = wanted.get_mut(&log.marks[id].step) {
                        step.moment = reduction.map(|_| (reduction, steps_since));
                        step.reduced = std::mem::take(&mut reduced);
                    }
                    (steps_since, is_reducing) = (steps_since + 1, false);
                }
                _ => {}
            },
            _ => {}
        }
    }
    wanted
}

/// The group on which most steps reduced just as many elements as had a gradient.
fn averaging_group(rounds: &[&Round], steps: &FxHashMap<u32, Step>) -> Option<GroupId> {
    let mut votes: BTreeMap<GroupId, usize> = BTreeMap::new();
    for round in rounds.iter().filter(|round| round.elements > 0) {
        let all = round.elements..=round.elements.saturating_add(ELEMENTS_BESIDE_GRADIENTS);
        for (&group, elements) in &steps[&round.taken_at].reduced {
            *votes.entry(group).or_default() += usize::from(all.contains(elements));
        }
    }
    let majority = votes
        .into_iter()
        .find(|&(_, count)| 2 * count > rounds.len());
    majority.map(|(group, _)| group)
}

/// Each series is of one optimizer's weights on one set of ranks, earliest first.
pub fn series(job: &AlignedJob) -> Vec<Vec<Check<'_>>> {
    let mut all: BTreeMap<(Option<u32>, ReplicaKind), BTreeMap<Moment, Check>> = BTreeMap::new();
    for trace in job.trace_ids() {
        // A communication hook may let replicas part on purpose.
        let is_compared = |log: &&EventLog| !log.setup.comm_hook && !log.numbers.rounds.is_empty();
        let Some(log) = job.log(trace).filter(is_compared) else {
            continue;
        };
        let steps = steps(job, trace, log);
        let mut by_optimizer: BTreeMap<Option<u32>, Vec<&Round>> = BTreeMap::new();
        for round in &log.numbers.rounds {
            by_optimizer.entry(round.optimizer).or_default().push(round);
        }
        for (optimizer, rounds) in by_optimizer {
            let group = averaging_group(&rounds, &steps);
            for round in rounds {
                let moment = steps[&round.taken_at].moment.unwrap_or((None, round.step));
                for bond in bonds(round, group) {
                    let checks = all.entry((optimizer, bond)).or_default();
                    let rounds = Vec::new();
                    let check = checks.entry(moment).or_insert(Check { bond, rounds });
                    if check.rounds.last().is_none_or(|&(last, _)| last != trace) {
                        check.rounds.push((trace, round));
                    }
                }
            }
        }
    }
    let mut series: Vec<Vec<Check>> = Vec::new();
    for checks in all.into_values() {
        let mut shared: Vec<_> = checks
            .into_values()
            .filter(|check| check.rounds.len() > 1)
            .collect();
        shared.sort_by_key(|check| check.first().step);
        series.extend(Some(shared).filter(|shared| !shared.is_empty()));
    }
    series
}

fn bonds(round: &Round, averaging_group: Option<GroupId>) -> Vec<ReplicaKind> {
    let bond = |parameter: &Fingerprint| match parameter.holders {
        Holders::Declared(replicas) => Some(ReplicaKind::Declared(replicas)),
        Holders::Unknown => Some(ReplicaKind::ManuallyAveraged(
            round.began?,
            averaging_group?,
        )),
        _ => None,
    };
    crate::model::sorted(round.parameters.iter().filter_map(bond))
}

/// The earliest divergence of replicas that the job did nothing to mend.
pub fn first_drift(job: &AlignedJob) -> Option<Drift<'_>> {
    let drifts = series(job)
        .into_iter()
        .filter_map(|checks| drift(job, &checks));
    drifts.min_by_key(|drift| drift.check.first().step)
}

/// Whether replicas are proven to differ after a step.
pub fn drifted_after(job: &AlignedJob, step: u32) -> bool {
    first_drift(job).is_some_and(|drift| drift.check.first().step >= step)
}

fn drift<'a>(job: &AlignedJob, checks: &[Check<'a>]) -> Option<Drift<'a>> {
    let differing = |check: &Check<'a>| check.differing(|parameter| Some(parameter.weights));
    let is_finite = |check: &&Check| {
        let mut all = check.rounds.iter().flat_map(|(_, round)| &round.parameters);
        all.all(|parameter| parameter.size != Size::Nan)
    };
    let checks: Vec<&Check> = checks.iter().take_while(is_finite).collect();
    let index = checks
        .iter()
        .position(|check| !differing(check).is_empty())?;
    let came_together = checks[index..]
        .iter()
        .any(|check| differing(check).is_empty());
    let is_harmless = came_together || is_only_rounding(&checks, index);
    (!is_harmless && !shares_weights(job, checks[index])).then(|| Drift {
        check: checks[index].clone(),
        agreed: index.checked_sub(1).map(|earlier| checks[earlier].clone()),
        parameters: differing(checks[index]),
    })
}

/// The gradients differed before the weights did, and neither ever differed by more than rounding.
fn is_only_rounding(checks: &[&Check], first_apart: usize) -> bool {
    let gradients_differ = |check: &&Check| !check.differing(|own| own.gradient).is_empty();
    let has_one_setting = |check: &&Check| check.sides(|round| &round.settings).len() == 1;
    let mut distances = checks.iter().flat_map(|check| check.distances()).peekable();
    first_apart > 0
        && checks[..=first_apart].iter().any(gradients_differ)
        && checks.iter().all(has_one_setting)
        && distances.peek().is_some()
        && distances.all(|distance| distance < ROUNDING_ERROR)
}

/// Local SGD lets replicas part, and between two later steps exchanges as much as the model holds.
fn shares_weights(job: &AlignedJob, check: &Check) -> bool {
    let (trace, round) = check.rounds[0];
    let Some(log) = job.log(trace) else {
        return false;
    };
    let (mut exchanged, mut elements, mut steps) = (0u64, round.elements, None);
    let mut is_for_gradients = false;
    for &event in &log.events {
        match event {
            Event::Mark(id) => match log.marks[id].kind {
                MarkKind::Backward(_) => {
                    is_for_gradients = matches!(check.bond, ReplicaKind::ManuallyAveraged(..))
                }
                MarkKind::Step {
                    replicated_elements,
                } => {
                    (exchanged, is_for_gradients) = (0, false);
                    (steps, elements) = (
                        Some(log.marks[id].step.saturating_add(1)),
                        elements.max(replicated_elements),
                    );
                }
                _ => {}
            },
            Event::Call(id) if steps >= Some(round.step) && !is_for_gradients => {
                exchanged = exchanged.saturating_add(shared_elements(job.trace(trace).call(id)));
                if exchanged > 0 && exchanged.saturating_mul(MODEL_PARTS_FOR_RESYNC) >= elements {
                    return true;
                }
            }
            _ => {}
        }
    }
    false
}

/// What a model exchanges within its own passes is activations, and not weights.
fn shared_elements(call: CallView) -> u64 {
    let site = call.site();
    let is_in_pass =
        !site.autograd_node.is_empty() || site.is_within(Role::ModuleCall) || site.is_by_wrapper();
    match call.op() {
        Op::AllReduce | Op::Broadcast if !is_in_pass => total_elements(call.signature().payload()),
        _ => 0,
    }
}

impl Check<'_> {
    /// For each of its ranks, the events from an earlier check's step up to this one's.
    pub fn events_since(&self, job: &AlignedJob, earlier: Option<&Self>) -> Windows {
        let mut windows: Windows = index_vec::index_vec![0..0; job.traces.len()];
        for &(trace, round) in &self.rounds {
            let Some(log) = job.log(trace) else { continue };
            let positions = log.step_positions();
            let mut before = earlier.iter().flat_map(|check| &check.rounds);
            let before = before.find(|&&(own, _)| own == trace);
            let start = before.and_then(|(_, round)| positions.get(&round.taken_at));
            let end = positions.get(&round.taken_at).copied();
            windows[trace] = start.copied().unwrap_or(0)..end.unwrap_or(log.events.len());
        }
        windows
    }
}

pub type Windows = IndexVec<TraceId, Range<usize>>;
