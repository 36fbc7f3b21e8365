//! Phrases about weights and gradients, and what was checked of them.

use super::phrases::{listed, plural, ranks};
use crate::evidence::not_finite::Origin;
use crate::evidence::replicas::{self, Scope, Series};
use crate::evidence::samples;
use crate::evidence::{AlignedJob, pace};
use crate::model::{Round, Size, When};
use crate::thresholds::CHECKS_FOR_A_HABIT;

/// `after step 3`
pub fn moment(round: &Round) -> String {
    match round.step.checked_sub(1) {
        None => "before the first step".into(),
        Some(step) if round.when >= When::End => format!("at the end, after step {step}"),
        Some(step) => format!("after step {step}"),
    }
}

/// A share, to two digits.
pub fn percent(share: f64) -> String {
    match 100.0 * share {
        0.0 => "0%".into(),
        value if value < 1e-7 => "0.0000001%".into(),
        value => format!(
            "{value:.*}%",
            (1.0 - value.log10().floor()).max(0.0) as usize
        ),
    }
}

pub fn not_finite(is_nan: bool) -> &'static str {
    if is_nan { "NaN" } else { "infinity" }
}

pub fn origin(job: &AlignedJob, Origin { value, traces, .. }: &Origin) -> String {
    let place = value.parameter.as_ref().map_or("the loss".into(), |name| {
        format!("the backward pass, at the gradient of {name} or one before it,")
    });
    format!(
        "{} first arose in {place} on {} in step {}",
        not_finite(value.is_nan),
        ranks(job, traces),
        value.step
    )
}

/// For a verdict of `ok`. It is empty for files that cannot hold fingerprints.
pub fn checked(job: &AlignedJob) -> String {
    if job.trace_ids().all(|trace| job.log(trace).is_none()) {
        return String::new();
    }
    let mut parts = invariants(job);
    if pace::needs_kernel_times(job) {
        parts.push("finding a slow rank needs a profiler trace with the GPU's kernels".into());
    }
    parts.join("; ")
}

fn invariants(job: &AlignedJob) -> Vec<String> {
    let rounds = || {
        job.trace_ids()
            .flat_map(|trace| replicas::rounds(job, trace))
    };
    if rounds().all(|round| {
        round.tensors.iter().all(|own| own.size == Size::Unknown) && round.optimizer.is_some()
    }) {
        return vec!["no numbers checked, since no optimizer was seen to step".into()];
    }
    let are_replicas = |series: &&Series| {
        matches!(series.scope, Scope::Declared(_))
            || series.checks.iter().all(|check| !check.is_apart())
    };
    let checks = replicas::series(job)
        .iter()
        .filter(are_replicas)
        .map(|series| series.checks.len())
        .max();
    let peers = job.parallelism();
    let has_steps = rounds()
        .any(|round| round.when == When::Step && round.number as usize + 1 >= CHECKS_FOR_A_HABIT);
    let has_losses = job.trace_ids().any(|trace| {
        peers.data[trace].is_some()
            && job
                .log(trace)
                .is_some_and(|log| log.numbers.losses.len() >= CHECKS_FOR_A_HABIT)
    });
    // Losses that differ prove nothing where the batches were equal, since dropout parts them too.
    let has_losses = has_losses
        && samples::passes(job)
            .iter()
            .all(|pass| pass.common_batches.is_empty());
    let has_end = rounds().any(|round| round.when >= When::End);
    let all = [
        (
            checks.is_some(),
            checks.map_or("equal replicas".into(), |count| {
                format!("equal replicas ({})", plural(count, "time"))
            }),
        ),
        (
            has_steps && peers.model.iter().any(Option::is_some),
            "equal optimizer settings".into(),
        ),
        (
            has_steps && rounds().any(|round| round.tensors.iter().any(|own| own.hashes.is_none())),
            "a step for each gradient".into(),
        ),
        (has_losses, "different data by rank".into()),
        (
            true,
            if has_end {
                "finite weights"
            } else {
                "finite weights, but not at the end"
            }
            .into(),
        ),
    ];
    let part = |was_checked: bool, label: &str| {
        let names: Vec<&String> = all
            .iter()
            .filter(|own| own.0 == was_checked)
            .map(|own| &own.1)
            .collect();
        (!names.is_empty()).then(|| format!("{label} {}", listed(&names, all.len())))
    };
    part(true, "checked")
        .into_iter()
        .chain(part(false, "could not check"))
        .collect()
}
