//! Works out from their calls how ranks share the training of a model.

use std::hash::BuildHasher;

use index_vec::{IndexVec, index_vec};
use petgraph::unionfind::UnionFind;
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

use super::AlignedJob;
use super::replicas::rounds;
use crate::model::{
    CallRef, Event, GroupId, Holders, MarkKind, Op, Role, Site, TensorRole, TraceId, sorted,
    total_elements,
};
use crate::thresholds::{GRADIENT_PARTS_FOR_AVERAGING, LARGEST_SCALAR};

/// The first steps show all that the later ones would.
const STEPS_READ: u32 = 4;

/// For each rank, a number that it shares with its peers of one kind, if it has any.
pub type Peers = IndexVec<TraceId, Option<usize>>;

pub struct Parallelism {
    /// They average their gradients.
    pub data: Peers,
    /// They exchange activations within a module, each having a part of it.
    pub layers: Peers,
    /// They do either, directly or through others.
    pub stage: Peers,
    /// They send to each other.
    pub pipeline: Peers,
    /// They do any of these.
    pub model: Peers,
    /// The rank exchanges tokens with others within a module, as it does with experts.
    pub routes: IndexVec<TraceId, bool>,
    /// Within its modules the rank does nothing but all-reduce, so it and its peers in `layers`
    /// must be given the same input.
    pub only_sums: IndexVec<TraceId, bool>,
}

/// What one rank uses its groups for.
#[derive(Default)]
struct Uses {
    gradients: FxHashSet<GroupId>,
    layers: FxHashSet<GroupId>,
    sends_to: FxHashSet<TraceId>,
    routes: bool,
    moves_inputs: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Origin {
    Wrapper,
    Module,
    Elsewhere,
}

fn origin(site: &Site) -> Origin {
    if site.is_by_wrapper() || site.is_within(Role::DdpBufferSync) || site.is_within(Role::Fsdp) {
        Origin::Wrapper
    } else if site.is_within(Role::ModuleCall) && site.autograd_node.is_empty() {
        Origin::Module
    } else {
        Origin::Elsewhere
    }
}

fn uses(job: &AlignedJob, trace: TraceId) -> Uses {
    let mut uses = Uses::default();
    let (Some(log), Some(first)) = (job.log(trace), rounds(job, trace).first()) else {
        return uses;
    };
    let origins: Vec<Origin> = job.trace(trace).stream.sites.iter().map(origin).collect();
    let elements = rounds(job, trace)
        .iter()
        .map(|round| round.elements)
        .max()
        .unwrap_or(0)
        .max(1);
    let mut totals: FxHashMap<GroupId, u64> = FxHashMap::default();
    let (mut is_after_backward, mut has_begun) = (false, false);
    for &event in &log.events {
        let call = match event {
            Event::Call(id) => job.trace(trace).call(id),
            Event::Mark(id) if log.marks[id].step > first.step.saturating_add(STEPS_READ) => break,
            Event::Mark(id) => {
                match log.marks[id].kind {
                    MarkKind::Backward(_) => (is_after_backward, has_begun) = (true, true),
                    MarkKind::Step { .. } => {
                        (is_after_backward, totals) = (false, FxHashMap::default());
                    }
                    _ => {}
                }
                continue;
            }
            _ => continue,
        };
        let (group, op) = (job.group_of(CallRef::new(trace, call.id)), call.op());
        let (size, origin) = (
            total_elements(call.signature().payload()),
            origins[call.site.index()],
        );
        let reduces = matches!(op, Op::AllReduce | Op::ReduceScatter | Op::Reduce);
        if op.is_transfer() {
            let peer = call.signature().root.and_then(|peer| group.ranks.get(peer));
            uses.sends_to
                .extend(peer.and_then(|rank| job.trace_of(rank)));
        } else if origin == Origin::Wrapper {
            uses.gradients.extend(reduces.then_some(group.id));
        } else if size <= LARGEST_SCALAR {
        } else if origin == Origin::Module {
            uses.routes |= op == Op::AllToAll;
            uses.moves_inputs |= op != Op::AllReduce;
            uses.layers
                .extend((reduces || op == Op::AllGather).then_some(group.id));
        } else if uses.layers.contains(&group.id) {
            // Ranks that split a layer also sum activations in backward.
            uses.moves_inputs |= !reduces;
        } else if reduces && is_after_backward {
            let sum = totals.entry(group.id).or_default();
            *sum = sum.saturating_add(size);
            if sum.saturating_mul(GRADIENT_PARTS_FOR_AVERAGING) >= elements {
                uses.gradients.insert(group.id);
            }
        } else {
            uses.moves_inputs |= has_begun && !reduces;
        }
    }
    uses
}

/// Equal on ranks whose models have the same names.
fn model_names(job: &AlignedJob, trace: TraceId) -> u64 {
    let tensors = rounds(job, trace)
        .first()
        .into_iter()
        .flat_map(|round| &round.tensors);
    FxBuildHasher.hash_one(sorted(
        tensors
            .filter(|own| own.role != TensorRole::Loose)
            .map(|own| &own.name),
    ))
}

/// Some matrix that no wrapper shards differed at the first check.
fn began_apart(job: &AlignedJob, pair: [TraceId; 2]) -> bool {
    let [Some(a), Some(b)] = pair.map(|trace| rounds(job, trace).first()) else {
        return false;
    };
    a.tensors.iter().zip(&b.tensors).any(|(a, b)| {
        a.role == TensorRole::Stepped
            && a.is_matrix
            && a.holders == Holders::Unknown
            && a.weights.hash() != b.weights.hash()
    })
}

impl Parallelism {
    pub fn of(job: &AlignedJob) -> Self {
        let all: IndexVec<TraceId, Uses> = job.trace_ids().map(|trace| uses(job, trace)).collect();
        let sends: Vec<_> = all
            .iter_enumerated()
            .flat_map(|(trace, own)| own.sends_to.iter().map(move |&peer| (trace, peer)))
            .collect();
        let pipeline = connect(job, &[&sends]);
        let names: IndexVec<TraceId, u64> = job
            .trace_ids()
            .map(|trace| model_names(job, trace))
            .collect();
        let pairs = |groups: Vec<GroupId>| {
            let mut pairs = Vec::new();
            for group in groups {
                let members = job.alignment.groups[group]
                    .members
                    .windows(2)
                    .map(|pair| (pair[0].trace, pair[1].trace));
                // Two stages that sum the gradient of a tied table are not copies of one model.
                let are_stages = |&(a, b): &(TraceId, TraceId)| {
                    pipeline[a].is_some() && pipeline[a] == pipeline[b] && names[a] != names[b]
                };
                pairs.extend(members.filter(|pair| !are_stages(pair)));
            }
            pairs
        };
        let layers = pairs(sorted(
            all.iter().flat_map(|own| own.layers.iter().copied()),
        ));
        let gradients = all.iter().flat_map(|own| own.gradients.iter().copied());
        let mut data = pairs(sorted(gradients));
        // The first stage and the last may have the same names for different layers.
        data.retain(|&(a, b)| {
            pipeline[a].is_none() || pipeline[a] != pipeline[b] || !began_apart(job, [a, b])
        });
        Self {
            data: connect(job, &[&data]),
            layers: connect(job, &[&layers]),
            stage: connect(job, &[&data, &layers]),
            model: connect(job, &[&data, &layers, &sends]),
            pipeline,
            routes: all.iter().map(|own| own.routes).collect(),
            only_sums: all.iter().map(|own| !own.moves_inputs).collect(),
        }
    }

    /// The ranks that share each number.
    pub fn sets(peers: &Peers) -> Vec<Vec<TraceId>> {
        let numbered = sorted(
            peers
                .iter_enumerated()
                .filter_map(|(trace, own)| Some(((*own)?, trace))),
        );
        let sets = numbered.chunk_by(|a, b| a.0 == b.0);
        sets.map(|set| set.iter().map(|&(_, trace)| trace).collect())
            .collect()
    }
}

fn connect(job: &AlignedJob, pairs: &[&[(TraceId, TraceId)]]) -> Peers {
    let mut sets = UnionFind::new(job.traces.len());
    let mut has_peer: IndexVec<TraceId, bool> = index_vec![false; job.traces.len()];
    for &(a, b) in pairs.iter().copied().flatten() {
        sets.union(a.index(), b.index());
        (has_peer[a], has_peer[b]) = (true, true);
    }
    job.trace_ids()
        .map(|trace| has_peer[trace].then(|| sets.find(trace.index())))
        .collect()
}
