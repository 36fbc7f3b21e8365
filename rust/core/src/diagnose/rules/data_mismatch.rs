//! Ranks that average gradients train on the same data, or ranks that split a layer do not.

use crate::diagnose::{Describe, Draft, causes};
use crate::evidence::parallelism::Parallelism;
use crate::evidence::{AlignedJob, replicas};
use crate::model::{Frame, LoaderPass, Loss, TraceId, sorted};
use crate::report::Severity;
use crate::thresholds::{CHECKS_FOR_A_HABIT, LAST_BITS};
use crate::wording::phrases::ranks;
use crate::wording::{Page, Remedy};

pub const PAGE: Page = Page {
    kind: "data-mismatch",
    title: "The ranks' data does not fit the way that they share the model",
    meaning: "Ranks that average gradients must see different data, or all but one of them are \
        wasted. Ranks that each hold a part of a layer must see the same. This is a warning. With \
        no DataLoader, as in a test on random tensors, it is a note.",
    remedies: &[SAME, SAME_WITHOUT_LOADER, DIFFERENT],
};

const SAME: Remedy = Remedy {
    heading: "Every rank reads the same batches",
    help: "give each rank its own part of the data: with a DistributedSampler or \
        `accelerator.prepare`, or for an IterableDataset by taking only the rank's items in `__iter__`",
    example: "
         data = torch.arange(192.0).view(24, 8) / 100
        -loader = torch.utils.data.DataLoader(data, 2)
        +loader = torch.utils.data.DataLoader(data, 2, sampler=torch.utils.data.DistributedSampler(data))
         model = DDP(Net())
         optimizer = sgd(model)
         for batch in loader:
             sum(model(batch)).backward()
             optimizer.step()
    ",
};

const SAME_WITHOUT_LOADER: Remedy = Remedy {
    heading: "There is no loader",
    help: "unless this is a test, let the rank decide which data it takes, or the seed that it draws \
        its data with",
    example: "",
};

const DIFFERENT: Remedy = Remedy {
    heading: "Ranks that split a layer read different batches",
    help: "shard the data by the rank within the data-parallel group, and not by the global rank",
    example: "",
};

pub struct DataMismatch<'a> {
    traces: Vec<TraceId>,
    is_same: bool,
    pass: Option<&'a LoaderPass>,
    losses: usize,
}

fn losses(job: &AlignedJob, trace: TraceId) -> &[Loss] {
    job.log(trace).map_or(&[], |log| &log.numbers.losses)
}

/// The first pass during which the rank trained.
fn training_pass(job: &AlignedJob, trace: TraceId) -> Option<&LoaderPass> {
    job.log(trace)?
        .passes
        .iter()
        .find(|pass| !pass.steps.is_empty())
}

/// How many of the first losses two ranks both have, and how many of those are equal.
fn equal_losses(job: &AlignedJob, [a, b]: [TraceId; 2]) -> (usize, usize) {
    let pairs = losses(job, a)
        .iter()
        .zip(losses(job, b))
        .filter(|(a, b)| a.backward == b.backward);
    let equal = pairs
        .clone()
        .filter(|(a, b)| (a.size - b.size).abs() <= LAST_BITS * a.size);
    (pairs.count(), equal.count())
}

/// `None` if the recording cannot tell.
fn have_equal_batches(job: &AlignedJob, pair: [TraceId; 2]) -> Option<bool> {
    let [a, b] = pair.map(|trace| training_pass(job, trace));
    let (a, b) = a.zip(b)?;
    let known = a.first_batches.len().min(b.first_batches.len());
    let by_content = (known > 0).then(|| a.first_batches[..known] == b.first_batches[..known]);
    // Equal indices may be into different shards.
    by_content.or((a.indices.first() != b.indices.first()).then_some(false))
}

fn same_data(job: &AlignedJob, peers: Vec<TraceId>) -> Option<DataMismatch<'_>> {
    let (first, layers) = (peers[0], &job.parallelism().layers);
    let varies = sorted(losses(job, first).iter().map(|loss| loss.size.to_bits())).len()
        >= CHECKS_FOR_A_HABIT;
    let is_same = |&other: &TraceId| {
        let (known, equal) = equal_losses(job, [first, other]);
        // Ranks that gather each other's features compute one loss from different batches.
        let splits = layers[first].is_some() && layers[first] == layers[other];
        known == equal
            && known >= CHECKS_FOR_A_HABIT
            && !splits
            && have_equal_batches(job, [first, other]) != Some(false)
    };
    let pass = training_pass(job, first);
    let is_shown =
        have_equal_batches(job, [first, peers[1]]).is_some() || job.parallelism().only_sums[first];
    (varies && is_shown && peers[1..].iter().all(is_same)).then(|| DataMismatch {
        losses: equal_losses(job, [first, peers[1]]).0,
        traces: peers,
        is_same: true,
        pass,
    })
}

fn different_data(job: &AlignedJob, peers: Vec<TraceId>) -> Option<DataMismatch<'_>> {
    let (pair, parallelism) = ([peers[0], peers[1]], job.parallelism());
    let [a, b] = pair.map(|trace| replicas::rounds(job, trace).first());
    let mut tensors = a?.tensors.iter().zip(&b?.tensors);
    let has_shards = tensors.any(|(a, b)| {
        a.role.is_stepped() && a.name == b.name && a.weights.hash() != b.weights.hash()
    });
    let averages = parallelism.data[pair[0]].is_some()
        && parallelism.data[pair[0]] == parallelism.data[pair[1]];
    let (known, equal) = equal_losses(job, pair);
    let differs =
        have_equal_batches(job, pair) == Some(false) && known >= CHECKS_FOR_A_HABIT && equal == 0;
    (differs && has_shards && !averages && parallelism.only_sums[pair[0]]).then(|| DataMismatch {
        pass: training_pass(job, pair[0]),
        traces: peers,
        is_same: false,
        losses: known,
    })
}

pub fn check(job: &AlignedJob) -> Option<DataMismatch<'_>> {
    let same = Parallelism::sets(&job.parallelism().data)
        .into_iter()
        .find_map(|peers| same_data(job, peers));
    same.or_else(|| {
        Parallelism::sets(&job.parallelism().layers)
            .into_iter()
            .find_map(|peers| different_data(job, peers))
    })
}

impl Describe for DataMismatch<'_> {
    fn describe(self, job: &AlignedJob) -> Draft {
        let who = ranks(job, &self.traces);
        let (summary, detail) = if self.is_same {
            (
                format!("{who} average their gradients, and train on the same data"),
                "equal",
            )
        } else {
            (
                format!("{who} each hold a part of a layer, and give it different batches"),
                "different",
            )
        };
        let (severity, remedy) = match (self.is_same, self.pass) {
            (true, None) => (Severity::Note, &SAME_WITHOUT_LOADER),
            (true, Some(_)) => (Severity::Warning, &SAME),
            (false, _) => (Severity::Warning, &DIFFERENT),
        };
        let sites = &job.trace(self.traces[0]).stream.sites;
        let lines = self.pass.map(|pass| {
            [
                pass.made_at.clone(),
                sites[pass.site].user_frame().map(Frame::place),
            ]
        });
        Draft {
            suspects: job.ranks(&self.traces),
            details: vec![format!(
                "their losses were {detail} in each of the first {} backward passes",
                self.losses
            )],
            causes: causes::of_lines(lines.iter().flatten()),
            ..Draft::new(severity, summary, remedy)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::Status;
    use crate::testing::Scenario;

    #[test]
    fn equal_losses_are_a_warning_only_with_a_loader() {
        let job = |start: &str, offsets: [u32; 2]| {
            Scenario::new(&offsets.map(|offset| {
                let steps = (0..3).map(|step| {
                    format!("backward(w) loss(step={step},size={}) all_reduce(bucket=0) backward_end weights(step={step}) step read(7) ", 1 + step + offset)
                });
                format!("{start} {}finished", steps.collect::<String>())
            }))
        };
        job("pass", [0, 0])
            .finds(&PAGE)
            .rated(Severity::Warning, Status::Ok);
        job("", [0, 0])
            .finds(&PAGE)
            .rated(Severity::Note, Status::Ok);
        job("pass", [0, 5]).is_ok_without(&PAGE);
    }
}
