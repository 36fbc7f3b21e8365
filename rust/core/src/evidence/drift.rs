//! Finds the parameters whose copies parted for good, and what shows that they should not have.

use rustc_hash::{FxHashMap, FxHashSet};

use super::AlignedJob;
use super::replicas::{self, Check, Scope, Series};
use crate::model::{Holders, Summary, TensorRole, When};
use crate::thresholds::{CHECKS_FOR_A_HABIT, LAST_BITS, ROUNDING_ERROR};

/// Why copies count as replicas, strongest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Proof {
    /// DDP or a DTensor says so.
    Declared,
    /// The job gave them one gradient.
    SameGradient,
    /// They had stayed equal through steps that changed them.
    KeptEqual,
    /// They began equal, on ranks that split the layers around them.
    BesideShards,
    /// They began equal on two stages that have nothing else in common.
    Tied,
    /// They began equal, in an optimizer whose other parameters are synchronised.
    BesideReplicas,
    /// They began equal, and that is all.
    None,
}

pub struct Drift<'a> {
    pub proof: Proof,
    /// The first check from which they stayed apart.
    pub check: Check<'a>,
    /// The one before it.
    pub agreed: Option<Check<'a>>,
    pub last: Check<'a>,
    /// This tensor, and the others that parted with it.
    pub names: Vec<&'a str>,
}

/// What all the tensors of one scope show together.
#[derive(Default)]
struct Around<'a> {
    stepped: usize,
    with_same_gradient: usize,
    /// The modules that hold a tensor which began different on each rank.
    modules_with_shards: FxHashSet<&'a str>,
    /// Ranks that should compute one gradient got it with different rounding.
    is_nondeterministic: bool,
    /// The size of an element of each gradient.
    gradient_sizes: Vec<f64>,
}

fn module_of(name: &str) -> &str {
    name.rsplit_once('.').map_or("", |(module, _)| module)
}

fn has_same_gradient(check: &Check) -> bool {
    let is_real = check
        .tensor()
        .gradient
        .is_some_and(|gradient| gradient.norm() > 0.0);
    is_real
        && check
            .gradient_spread()
            .is_some_and(|spread| spread <= LAST_BITS)
}

fn gradient_size(check: &Check) -> Option<f64> {
    let gradient = check.tensor().gradient.filter(Summary::is_known)?;
    Some(gradient.norm() / (check.tensor().elements.max(1) as f64).sqrt())
}

fn is_rounding(spread: f64) -> bool {
    0.0 < spread && spread < ROUNDING_ERROR
}

fn surroundings<'a>(all: &[Series<'a>]) -> FxHashMap<Scope, Around<'a>> {
    let mut found: FxHashMap<Scope, Around> = FxHashMap::default();
    for Series { scope, checks } in all {
        let (around, first) = (found.entry(*scope).or_default(), &checks[0]);
        if first.is_apart() {
            around
                .modules_with_shards
                .insert(module_of(&first.tensor().name));
        } else {
            around.is_nondeterministic |= first.gradient_spread().is_some_and(is_rounding);
        }
        around.stepped += usize::from(first.tensor().gradient.is_some());
        around.with_same_gradient += usize::from(checks.iter().any(has_same_gradient));
        around.gradient_sizes.extend(gradient_size(first));
    }
    for around in found.values_mut() {
        around.gradient_sizes.sort_by(f64::total_cmp);
    }
    found
}

/// The check from which the copies stayed apart to the end, unless they would have come together
/// again as they did before.
pub fn parted_at(checks: &[Check]) -> Option<usize> {
    let step = |index: usize| checks[index].round().step;
    let (mut since, mut reunions, mut longest, mut latest) = (None, 0, 0, 0);
    for (index, check) in checks.iter().enumerate() {
        if check.is_apart() {
            since = since.or(Some(index));
        } else if let Some(first) =
            since.take_if(|&mut first| check.0.len() >= checks[first].0.len())
        {
            (reunions, latest) = (reunions + 1, step(index));
            longest = longest.max(latest.saturating_sub(step(first)));
        }
    }
    // Later checks are sparse, and miss most of the times that a job brings its replicas together.
    let usual = if reunions > 1 {
        latest.max(longest)
    } else {
        longest
    };
    since.filter(|&first| {
        reunions == 0 || step(checks.len() - 1).saturating_sub(step(first)) > usual
    })
}

/// The gradients differed before the weights did, and never by more than rounding.
fn is_only_rounding(checks: &[Check], first_apart: usize, around: &Around) -> bool {
    let typical = around
        .gradient_sizes
        .get(around.gradient_sizes.len() / 2)
        .copied()
        .unwrap_or(0.0);
    // Adam makes whole steps of a gradient that is nothing but rounding.
    let is_noise = |check: &Check| {
        gradient_size(check).is_some_and(|size| 0.0 < size && size < ROUNDING_ERROR * typical)
    };
    if around.is_nondeterministic && is_noise(&checks[0]) {
        return first_apart > 0;
    }
    let moved = |check: &Check| {
        check
            .tensor()
            .weights
            .relative_distance(&checks[0].tensor().weights)
    };
    let stays_close = |check: &Check| {
        check
            .gradient_spread()
            .is_none_or(|spread| spread < ROUNDING_ERROR)
            && check.spread() < ROUNDING_ERROR.max(ROUNDING_ERROR.sqrt() * moved(check))
            && check.sides(|own| &own.round.settings).len() == 1
    };
    first_apart > 0
        && checks[..=first_apart]
            .iter()
            .any(|check| check.gradient_spread().is_some_and(is_rounding))
        && checks.iter().all(stays_close)
}

/// `None` for tensors that were never meant to be equal.
fn proof(job: &AlignedJob, series: &Series, first_apart: usize, around: &Around) -> Option<Proof> {
    let (before, first) = (&series.checks[..first_apart], &series.checks[0]);
    let (tensor, trace) = (first.tensor(), first.0[0].trace);
    let are_most_averaged = 2 * around.with_same_gradient > around.stepped;
    // A few elements may get the same gradient by chance.
    let shows_one_gradient = if first.is_apart() {
        are_most_averaged
            && series
                .checks
                .iter()
                .filter(|check| has_same_gradient(check))
                .count()
                > 1
    } else {
        (are_most_averaged || tensor.weights.has_waves()) && before.iter().any(has_same_gradient)
    };
    let moves = before.windows(2).filter(|pair| {
        !pair[1].is_apart() && pair[0].tensor().weights.hash() != pair[1].tensor().weights.hash()
    });
    // A sharded optimizer keeps the gradients to itself.
    let was_kept_equal = tensor.gradient.is_none_or(|own| !own.is_known())
        && moves.count() + 1 >= CHECKS_FOR_A_HABIT;
    let peers = job.parallelism();
    let is_beside_replicas = || {
        let is_synchronised = |holders| matches!(holders, Holders::Declared(_) | Holders::Sharded);
        let mut others = first
            .round()
            .tensors
            .iter()
            .filter(|own| own.role.is_stepped());
        are_most_averaged || others.any(|own| is_synchronised(own.holders))
    };
    match series.scope {
        Scope::Declared(_) => Some(Proof::Declared),
        Scope::Added(_) => tensor.gradient.map(|_| Proof::BesideReplicas),
        // Slices of one flat tensor get equal gradients by chance, and were never copies.
        _ if tensor.role == TensorRole::Loose && first.is_apart() => None,
        _ if shows_one_gradient => Some(Proof::SameGradient),
        _ if first.is_apart() || first.round().number > 0 => None,
        _ if was_kept_equal => Some(Proof::KeptEqual),
        Scope::Tied(..) => Some(Proof::Tied),
        // A shard of zeros or ones begins equal too, and so does a table of a rank's own samples.
        _ if tensor.is_uniform && tensor.is_matrix => None,
        Scope::SplitLayers(_)
            if tensor.is_uniform
                && around.modules_with_shards.contains(module_of(&tensor.name)) =>
        {
            None
        }
        _ if peers.routes[trace] && !tensor.is_uniform => Some(Proof::None),
        Scope::SplitLayers(_) if !around.modules_with_shards.is_empty() => {
            Some(Proof::BesideShards)
        }
        Scope::DataParallel(_) if tensor.role.is_stepped() && is_beside_replicas() => {
            Some(Proof::BesideReplicas)
        }
        _ => (!tensor.is_uniform).then_some(Proof::None),
    }
}

/// The earliest of each proof, strongest first.
pub fn all(job: &AlignedJob) -> Vec<Drift<'_>> {
    let mut series = replicas::series(job);
    series.retain(|series| !series.checks[0].tensor().role.is_buffer());
    let around = surroundings(&series);
    let drift = |series: &Series<'_>| {
        let (index, around) = (parted_at(&series.checks)?, &around[&series.scope]);
        let proof = proof(job, series, index, around)
            .filter(|_| !is_only_rounding(&series.checks, index, around))?;
        // A sharded optimizer gathers the weights of its last step only in the next forward pass.
        let is_at_end = series.checks[index].round().when >= When::End;
        (!is_at_end || proof != Proof::KeptEqual).then_some((
            proof,
            series.checks[index].round().step,
            index,
        ))
    };
    let mut found: Vec<_> = series
        .iter()
        .filter_map(|series| Some((drift(series)?, &series.checks)))
        .collect();
    found.sort_by_key(|&(order, _)| order);
    let of_one_proof = found.chunk_by(|a, b| a.0.0 == b.0.0).map(|alike| {
        let ((proof, step, index), checks) = alike[0];
        let together = alike.iter().filter(|((_, own, _), _)| *own == step);
        let names = together
            .flat_map(|(_, checks)| &checks[0].0)
            .map(|own| &*own.tensor.name);
        Drift {
            proof,
            check: checks[index].clone(),
            agreed: checks[..index].last().cloned(),
            last: checks[checks.len() - 1].clone(),
            names: names
                .collect::<indexmap::IndexSet<_>>()
                .into_iter()
                .collect(),
        }
    });
    of_one_proof.collect()
}

/// Whether replicas are proven to differ after a step.
pub fn drifted_after(job: &AlignedJob, step: u32) -> bool {
    let first = all(job).into_iter().next();
    first.is_some_and(|drift| drift.proof <= Proof::KeptEqual && drift.check.round().step >= step)
}

/// Whether replicas that parted after a step were equal again at their last check.
pub fn came_together_after(job: &AlignedJob, step: u32) -> bool {
    let series = replicas::series(job);
    let declared = series.iter().filter(|series| {
        matches!(series.scope, Scope::Declared(_)) && !series.checks[0].tensor().role.is_buffer()
    });
    let mut parted = declared
        .filter(|series| {
            series
                .checks
                .iter()
                .any(|check| check.round().step > step && check.is_apart())
        })
        .peekable();
    parted.peek().is_some() && parted.all(|series| parted_at(&series.checks).is_none())
}
