//! Pairs the ranks' fingerprints: which are copies of one tensor, and which were taken at one moment.

use std::collections::BTreeMap;
use std::ops::Range;

use indexmap::IndexMap;
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::{AlignedJob, Outcome, largest_first};
use crate::model::{
    Event, EventLog, Fingerprint, Holders, MarkKind, Purpose, Round, Size, TensorRole, TraceId,
    When, sorted,
};
use crate::thresholds::LAST_BITS;

/// More tensors that two stages began with alike come from one seed, and not from tying.
const MOST_TIED_TENSORS: usize = 1;

/// Why some ranks' tensors are compared. The number stands for those ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scope {
    Declared(u64),
    /// It was put into their DDP model too late.
    Added(u64),
    /// They average gradients, and their tensors have one name.
    DataParallel(usize),
    /// They split layers, and their tensors have one name.
    SplitLayers(usize),
    /// They are stages of a pipeline, and began with this one tensor alike.
    Tied(usize, u32),
}

/// One rank's tensor in one round.
#[derive(Clone, Copy)]
pub struct Replica<'a> {
    pub trace: TraceId,
    pub round: &'a Round,
    pub tensor: &'a Fingerprint,
}

/// The copies of one tensor at one moment.
#[derive(Clone, Default)]
pub struct Check<'a>(pub Vec<Replica<'a>>);

/// The checks of one tensor, earliest first.
pub struct Series<'a> {
    pub scope: Scope,
    pub checks: Vec<Check<'a>>,
}

/// Ranks can make different numbers of steps, as under DDP's `join`, or step optimizers of their own.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Moment {
    /// DDP's latest reduction, and the steps since.
    AfterReduction(u32, u32),
    /// Which of the optimizers that the tensor has had, and its step.
    OfOptimizer(usize, u32, When),
    End,
}

pub fn rounds(job: &AlignedJob, trace: TraceId) -> &[Round] {
    job.log(trace).map_or(&[], |log| &log.numbers.rounds)
}

impl<'a> Check<'a> {
    pub fn round(&self) -> &'a Round {
        self.0[0].round
    }

    pub fn tensor(&self) -> &'a Fingerprint {
        self.0[0].tensor
    }

    pub fn traces(&self) -> Vec<TraceId> {
        self.0.iter().map(|own| own.trace).collect()
    }

    /// How far the farthest copy is from the first, as a share of their size.
    pub fn spread(&self) -> f64 {
        let distances = self
            .0
            .iter()
            .map(|own| own.tensor.weights.relative_distance(&self.tensor().weights));
        distances.fold(0.0, f64::max)
    }

    pub fn is_apart(&self) -> bool {
        self.spread() > LAST_BITS
    }

    /// The same for the gradients, if each rank has one that could be read.
    pub fn gradient_spread(&self) -> Option<f64> {
        let known = |tensor: &Fingerprint| tensor.gradient.filter(crate::model::Summary::is_known);
        let first = known(self.tensor())?;
        self.0.iter().try_fold(0.0, |most: f64, own| {
            Some(most.max(known(own.tensor)?.relative_distance(&first)))
        })
    }

    /// The ranks that agree on something, most first.
    pub fn sides<K: Ord>(&self, of: impl Fn(&Replica<'a>) -> K) -> Vec<Vec<TraceId>> {
        let mut alike: BTreeMap<K, Vec<TraceId>> = BTreeMap::new();
        for own in &self.0 {
            alike.entry(of(own)).or_default().push(own.trace);
        }
        largest_first(sorted(alike.into_values()))
    }

    /// The ranks that have each version of the weights, most first.
    pub fn versions(&self) -> Vec<Vec<TraceId>> {
        self.sides(|own| {
            let is_alike = |other: &Replica| {
                other.tensor.weights.relative_distance(&own.tensor.weights) <= LAST_BITS
            };
            self.0.iter().position(is_alike)
        })
    }

    /// A rank's events from an earlier check's step up to this one's.
    pub fn events_since(
        &self,
        job: &AlignedJob,
        trace: TraceId,
        earlier: Option<&Self>,
    ) -> Range<usize> {
        let Some(log) = job.log(trace) else {
            return 0..0;
        };
        let steps = log.step_positions();
        let position = |check: &Self| {
            let own = check.0.iter().find(|own| own.trace == trace)?;
            steps.get(&own.round.taken_at).copied()
        };
        earlier.and_then(position).unwrap_or(0)..position(self).unwrap_or(log.events.len())
    }
}

/// For each optimizer step that follows a reduction of DDP's.
fn moments(job: &AlignedJob, trace: TraceId, log: &EventLog) -> FxHashMap<u32, Moment> {
    let wanted = sorted(log.numbers.rounds.iter().map(|round| round.taken_at));
    let (mut found, mut reduction, mut steps_since) = (FxHashMap::default(), None, 0);
    for &event in &log.events {
        match event {
            Event::Call(id) => {
                let call = job.trace(trace).call(id);
                if matches!(call.site().purpose, Some(Purpose::DdpBucket { .. })) {
                    (reduction, steps_since) = (Some(call.seq), 0);
                }
            }
            Event::Mark(id) if matches!(log.marks[id].kind, MarkKind::Step { .. }) => {
                let step = log.marks[id].step;
                if let (Some(seq), Ok(_)) = (reduction, wanted.binary_search(&step)) {
                    found.insert(step, Moment::AfterReduction(seq, steps_since));
                }
                steps_since += 1;
            }
            _ => {}
        }
    }
    found
}

/// The tensors of a rank's first round that no initialisation by a constant could have made.
fn distinctive(job: &AlignedJob, trace: TraceId) -> impl Iterator<Item = &Fingerprint> {
    let first = rounds(job, trace).first().filter(|round| round.number == 0);
    let all = first.into_iter().flat_map(|round| &round.tensors);
    all.filter(|own| !own.is_uniform && !own.role.is_buffer() && own.role != TensorRole::Loose)
}

/// Each tensor that some stages of a pipeline began with alike, while all their others differ.
fn tied(job: &AlignedJob) -> FxHashMap<(TraceId, u32), Scope> {
    let peers = job.parallelism();
    let mut holders: FxHashMap<(usize, u32), Vec<(TraceId, u32)>> = FxHashMap::default();
    for trace in job.trace_ids() {
        for own in distinctive(job, trace) {
            if let Some(pipeline) = peers.pipeline[trace] {
                holders
                    .entry((pipeline, own.weights.hash()))
                    .or_default()
                    .push((trace, own.track));
            }
        }
    }
    holders.retain(|_, all| all.iter().any(|own| own.0 != all[0].0));
    let mut shared: FxHashMap<TraceId, usize> = FxHashMap::default();
    for &(trace, _) in holders.values().flatten() {
        *shared.entry(trace).or_default() += 1;
    }
    let stands_alone = |&(trace, _): &(TraceId, u32)| {
        shared[&trace] <= MOST_TIED_TENSORS
            && distinctive(job, trace).count() > 2 * MOST_TIED_TENSORS
    };
    holders.retain(|_, all| all.iter().all(stands_alone));
    let scopes = holders.into_iter().flat_map(|((pipeline, hash), all)| {
        all.into_iter()
            .map(move |own| (own, Scope::Tied(pipeline, hash)))
    });
    scopes.collect()
}

fn scopes(job: &AlignedJob, trace: TraceId, own: &Fingerprint) -> [Option<Scope>; 2] {
    let peers = job.parallelism();
    match own.holders {
        Holders::Declared(replicas) => [Some(Scope::Declared(replicas)), None],
        Holders::Added(replicas) => [Some(Scope::Added(replicas)), None],
        Holders::Unknown => [
            peers.data[trace].map(Scope::DataParallel),
            peers.layers[trace].map(Scope::SplitLayers),
        ],
        Holders::Sharded | Holders::Excluded => [None, None],
    }
}

/// Every tensor that two ranks or more have a copy of.
pub fn series(job: &AlignedJob) -> Vec<Series<'_>> {
    // By scope, name and shape, and by how many such tensors the rank had before.
    type Key<'a> = (Scope, &'a str, u32, usize);
    let mut all: IndexMap<Key, BTreeMap<Moment, Check>, FxBuildHasher> = IndexMap::default();
    let tied = tied(job);
    for trace in job.trace_ids() {
        let Some(log) = job.log(trace).filter(|log| !log.numbers.rounds.is_empty()) else {
            continue;
        };
        let moments = moments(job, trace, log);
        let mut tracks: FxHashMap<(Scope, &str, u32), Vec<u32>> = FxHashMap::default();
        let mut optimizers: FxHashMap<u32, Vec<Option<u32>>> = FxHashMap::default();
        for round in &log.numbers.rounds {
            for tensor in round.tensors.iter().filter(|own| own.size != Size::Nan) {
                let optimizer =
                    place_in(optimizers.entry(tensor.track).or_default(), round.optimizer);
                let moment = match (round.when, moments.get(&round.taken_at)) {
                    (When::End | When::EditedEnd, _) if job.outcome(trace) != Outcome::Finished => {
                        continue;
                    }
                    (When::End | When::EditedEnd, _) => Moment::End,
                    (When::Step, Some(&moment)) => moment,
                    _ => Moment::OfOptimizer(optimizer, round.number, round.when),
                };
                let by_name = scopes(job, trace, tensor)
                    .into_iter()
                    .flatten()
                    .map(|scope| (scope, &*tensor.name));
                let by_content = tied.get(&(trace, tensor.track)).map(|&scope| (scope, ""));
                for (scope, name) in by_name.chain(by_content) {
                    let earlier = place_in(
                        tracks.entry((scope, name, tensor.shape)).or_default(),
                        tensor.track,
                    );
                    let check = all
                        .entry((scope, name, tensor.shape, earlier))
                        .or_default()
                        .entry(moment)
                        .or_default();
                    check.0.pop_if(|last| last.trace == trace);
                    check.0.push(Replica {
                        trace,
                        round,
                        tensor,
                    });
                }
            }
        }
    }
    let series = all.into_iter().map(|((scope, ..), checks)| {
        let mut checks: Vec<Check> = checks
            .into_values()
            .filter(|check| check.0.len() > 1)
            .collect();
        checks.sort_by_key(|check| (check.round().step, check.round().when));
        Series { scope, checks }
    });
    series.filter(|series| !series.checks.is_empty()).collect()
}

/// Adds the value if it is new.
fn place_in<T: PartialEq>(known: &mut Vec<T>, value: T) -> usize {
    known
        .iter()
        .position(|own| *own == value)
        .unwrap_or_else(|| {
            known.push(value);
            known.len() - 1
        })
}
