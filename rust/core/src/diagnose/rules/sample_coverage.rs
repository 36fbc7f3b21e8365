//! In a pass over a data loader, the ranks together did not read each sample once.

use std::mem::discriminant;

use crate::diagnose::{Describe, Draft};
use crate::evidence::AlignedJob;
use crate::evidence::chain::{Link, LinkKind};
use crate::evidence::samples::{JointPass, Tally, passes};
use crate::model::{CallRef, Line, Purpose};
use crate::wording::phrases::plural;
use crate::wording::{Page, Remedy};

pub const PAGE: Page = Page {
    kind: "sample-coverage",
    title: "In a pass over a DataLoader, the ranks together did not read each sample once",
    meaning: "Always a note: it rarely matters in training, but it skews a validation metric. \
        `tracediff show --samples` prints every pass.",
    remedies: &[REPEATED, DROPPED, UNSHARDED, UNSHARDED_STREAM],
};

const REPEATED: Remedy = Remedy {
    heading: "Samples are repeated",
    help: "the sampler pads so that all ranks get equally many; for an exact metric drop the \
        repeats (Accelerate's `gather_for_metrics` does), or shard without padding",
    example: "
         data = list(range(10))
        -sampler = torch.utils.data.DistributedSampler(data)
        +sampler = range(rank, len(data), world)
         list(torch.utils.data.DataLoader(data, sampler=sampler))
         dist.barrier()
    ",
};

const DROPPED: Remedy = Remedy {
    heading: "Samples are dropped",
    help: "`drop_last` leaves out what does not fill a batch on every rank; turn it off to \
        evaluate",
    example: "
         data = list(range(9))
         sampler = torch.utils.data.DistributedSampler(data)
        -list(torch.utils.data.DataLoader(data, 2, sampler=sampler, drop_last=True))
        +list(torch.utils.data.DataLoader(data, 2, sampler=sampler))
         dist.barrier()
    ",
};

const UNSHARDED: Remedy = Remedy {
    heading: "Every rank reads everything",
    help: "unless each rank's dataset is already its own shard, give the loader a \
        DistributedSampler, or pass it through `accelerator.prepare`",
    example: "
         data = list(range(9))
        -list(torch.utils.data.DataLoader(data))
        +list(torch.utils.data.DataLoader(data, sampler=torch.utils.data.DistributedSampler(data)))
         dist.barrier()
    ",
};

const UNSHARDED_STREAM: Remedy = Remedy {
    heading: "Every rank gets the same batches from a stream",
    help: "a sampler cannot shard an IterableDataset: have its `__iter__` take only its rank's \
        part, as well as its worker's",
    example: "
         class Stream(torch.utils.data.IterableDataset):
             def __iter__(self):
        -        return (x * index for index in range(12))
        +        return (x * index for index in range(rank, 12, world))
         model = DDP(Net())
         for batch in torch.utils.data.DataLoader(Stream()):
             sum(model(batch)).backward()
    ",
};

const MOST_NOTES: usize = 4;

pub struct SampleCoverage {
    place: Option<Line>,
    flaw: Flaw,
}

/// A `length` is that of the dataset.
enum Flaw {
    Unsharded { length: u64 },
    UnshardedStream { batches: usize },
    Repeated { count: u64, length: u64 },
    Dropped { count: u64, length: u64 },
}

/// Each flaw is reported once a line, however many epochs have it.
pub fn check(job: &AlignedJob) -> Vec<SampleCoverage> {
    let mut found: Vec<SampleCoverage> = Vec::new();
    for pass in passes(job) {
        let Some(flaw) = of_indices(&pass).or_else(|| of_stream(job, &pass)) else {
            continue;
        };
        let new = SampleCoverage {
            place: pass.place,
            flaw,
        };
        let is_known = found.iter().any(|old| {
            old.place == new.place && discriminant(&old.flaw) == discriminant(&new.flaw)
        });
        if !is_known && found.len() < MOST_NOTES {
            found.push(new);
        }
    }
    found
}

fn of_indices(pass: &JointPass) -> Option<Flaw> {
    let length = pass
        .dataset_length
        .filter(|&length| length > 0 && pass.samples.len() > 1)?;
    let is_shuffled_apart = pass
        .shuffles
        .windows(2)
        .any(|pair| (pair[0].1.seed, pair[0].1.epoch) != (pair[1].1.seed, pair[1].1.epoch));
    // Padding alone gives every rank the whole of a dataset that fits into one batch.
    let is_padded = pass
        .samples
        .iter()
        .all(|&(_, batches, samples)| batches == 1 && samples > Some(length));
    match pass.tally? {
        // Padding is not what repeated these.
        tally if is_shuffled_apart && tally.dropped > 0 => None,
        tally if tally.read_by_all == length && !is_padded => Some(Flaw::Unsharded { length }),
        Tally {
            repeated: count @ 1..,
            ..
        } => Some(Flaw::Repeated { count, length }),
        Tally {
            dropped: count @ 1..,
            ..
        } => Some(Flaw::Dropped { count, length }),
        _ => None,
    }
}

/// Ranks that split one model share their batches on purpose, and so does a test on constant data.
fn of_stream(job: &AlignedJob, pass: &JointPass) -> Option<Flaw> {
    let varies = pass
        .common_batches
        .windows(2)
        .any(|pair| pair[0] != pair[1]);
    let is_stream = pass.samples.iter().all(|(.., samples)| samples.is_none());
    let trace = job.trace_ids().next().filter(|_| varies && is_stream)?;
    let has_replicas = job.trace(trace).calls().any(|call| {
        matches!(call.site().purpose, Some(Purpose::DdpBucket { .. }))
            && job.group_of(CallRef::new(trace, call.id)).ranks.len() > 1
    });
    let batches = pass.common_batches.len();
    has_replicas.then_some(Flaw::UnshardedStream { batches })
}

impl Describe for SampleCoverage {
    /// It is only a note: padding and dropping are what samplers are meant to do, and a dataset may
    /// be a shard already.
    fn describe(self, _: &AlignedJob) -> Draft {
        let (what, remedy) = match self.flaw {
            Flaw::UnshardedStream { batches } => (
                format!("the first {batches} batches were the same on every rank"),
                &UNSHARDED_STREAM,
            ),
            Flaw::Unsharded { length } => (
                format!(
                    "every rank read all {}, unless each has a dataset of its own",
                    plural(length, "sample")
                ),
                &UNSHARDED,
            ),
            Flaw::Repeated { count, length } => (
                format!(
                    "the ranks read {} of {length} more than once",
                    plural(count, "sample")
                ),
                &REPEATED,
            ),
            Flaw::Dropped { count, length } => (
                format!("no rank read {} of {length}", plural(count, "sample")),
                &DROPPED,
            ),
        };
        let causes = Vec::from_iter(self.place.map(|line| Link::new(line, LinkKind::Call)));
        Draft {
            causes,
            ..Draft::note(format!("in a pass over a DataLoader, {what}"), remedy)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Scenario;

    #[test]
    fn each_flaw_has_its_help() {
        let reading = |samples: [&str; 2]| {
            Scenario::new(&samples.map(|samples| format!("pass(length=3,{samples}) finished")))
        };
        reading(["0,2", "1"]).is_ok_without(&PAGE);
        reading(["0,2", "1,0"]).finds(&PAGE).advises(&REPEATED);
        reading(["0", "1"]).finds(&PAGE).advises(&DROPPED);
        reading(["0,1,2", "2,1,0"]).finds(&PAGE).advises(&UNSHARDED);
        reading(["0,1,2,0", "1,2,0,1"])
            .finds(&PAGE)
            .advises(&REPEATED);
    }

    #[test]
    fn a_stream_is_unsharded_only_if_replicas_get_equal_batches_that_vary() {
        let reading = |hashes: [[u32; 2]; 2], call: &str| {
            let script = |[a, b]: [u32; 2]| format!("pass read({a}) read({b}) {call} finished");
            Scenario::new(&hashes.map(script))
        };
        let by_ddp = "all_reduce(bucket=0)";
        reading([[1, 2]; 2], by_ddp)
            .finds(&PAGE)
            .advises(&UNSHARDED_STREAM);
        reading([[1, 2], [1, 3]], by_ddp).is_ok_without(&PAGE);
        reading([[1, 1]; 2], by_ddp).is_ok_without(&PAGE);
        reading([[1, 2]; 2], "all_reduce").is_ok_without(&PAGE);
    }
}
