//! What the fingerprints of a job's weights showed.

use super::phrases::plural;
use crate::evidence::{AlignedJob, pace, replicas};
use crate::model::Size;

/// For a verdict of `ok`. It is empty for files that cannot hold fingerprints.
pub fn checked(job: &AlignedJob) -> String {
    let rounds = || {
        job.trace_ids()
            .flat_map(|trace| replicas::rounds(job, trace))
    };
    let mut sizes = rounds()
        .flat_map(|round| &round.parameters)
        .map(|own| own.size);
    let is_finite =
        sizes.clone().all(|size| size != Size::Nan) && sizes.any(|size| size != Size::Unknown);
    let checks = replicas::series(job).iter().map(Vec::len).max();
    let weights: String = match (is_finite, checks) {
        _ if job.trace_ids().all(|trace| job.log(trace).is_none()) => return String::new(),
        (true, Some(count)) => format!(
            "no NaN in the weights, and replicas compared {}",
            plural(count, "time")
        ),
        (false, Some(count)) => format!("replicas compared {}", plural(count, "time")),
        (true, None) => "no NaN in the weights, and no replicas compared".into(),
        (false, None) => "no weights checked".into(),
    };
    if pace::needs_kernel_times(job) {
        format!("{weights}; finding a slow rank needs a profiler trace with the GPU's kernels")
    } else {
        weights
    }
}
