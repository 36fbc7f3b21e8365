//! A sampler shuffles, and every epoch gets the same order.

use indexmap::IndexMap;

use crate::diagnose::{Describe, Draft, causes};
use crate::evidence::AlignedJob;
use crate::model::{Frame, LoaderPass, TraceId};
use crate::thresholds::SAMPLES_OF_A_SHUFFLE;
use crate::wording::{Page, Remedy};

pub const PAGE: Page = Page {
    kind: "repeated-shuffle",
    title: "Every epoch reads the samples in the same shuffled order",
    meaning: "Each rank then trains on the same batches in every epoch. This is a warning. A pass in \
        which no optimizer steps, such as one for validation, may repeat its order.",
    remedies: &[SET_EPOCH, SEED],
};

const SET_EPOCH: Remedy = Remedy {
    heading: "It is a DistributedSampler",
    help: "call `sampler.set_epoch(epoch)` before each epoch",
    example: "
         data = torch.arange(288.0).view(36, 8) / 100
         sampler, model = torch.utils.data.DistributedSampler(data), DDP(Net())
         optimizer = sgd(model)
         for epoch in range(2):
        +    sampler.set_epoch(epoch)
             for batch in torch.utils.data.DataLoader(data, 4, sampler=sampler):
                 sum(model(batch)).backward()
                 optimizer.step()
    ",
};

const SEED: Remedy = Remedy {
    heading: "It is another sampler",
    help: "seed the generator that it draws from once, and not before each epoch",
    example: "",
};

pub struct RepeatedShuffle<'a> {
    traces: Vec<TraceId>,
    pass: &'a LoaderPass,
    epochs: usize,
}

fn of_rank(job: &AlignedJob, trace: TraceId) -> Option<RepeatedShuffle<'_>> {
    let mut by_line: IndexMap<_, Vec<&LoaderPass>> = IndexMap::new();
    for pass in job
        .log(trace)?
        .passes
        .iter()
        .filter(|pass| !pass.steps.is_empty())
    {
        let line = job.trace(trace).stream.sites[pass.site].user_frame();
        by_line
            .entry((line, pass.dataset_length))
            .or_default()
            .push(pass);
    }
    // A job that trains one model after another, with one seed, repeats the order on purpose.
    let optimizer_at = |step: u32| {
        let rounds = crate::evidence::replicas::rounds(job, trace).iter();
        rounds
            .filter(|round| round.number == 0 && round.step <= step)
            .count()
    };
    by_line.into_values().find_map(|passes| {
        let (first, last) = (passes[0], passes[passes.len() - 1]);
        let shuffles = first.shuffle.is_some() || first.sampler == "RandomSampler";
        let repeats = |pass: &&LoaderPass| {
            let known = pass.indices.len().min(first.indices.len());
            known >= SAMPLES_OF_A_SHUFFLE && pass.indices[..known] == first.indices[..known]
        };
        let is_one_training = optimizer_at(first.steps.end - 1) == optimizer_at(last.steps.start);
        (shuffles && passes.len() > 1 && is_one_training && passes.iter().all(repeats)).then(|| {
            RepeatedShuffle {
                traces: vec![trace],
                pass: first,
                epochs: passes.len(),
            }
        })
    })
}

pub fn check(job: &AlignedJob) -> Option<RepeatedShuffle<'_>> {
    job.trace_ids()
        .filter_map(|trace| of_rank(job, trace))
        .reduce(|mut all, next| {
            all.traces.extend(next.traces);
            all
        })
}

impl Describe for RepeatedShuffle<'_> {
    fn describe(self, job: &AlignedJob) -> Draft {
        let sampler = self
            .pass
            .shuffle
            .as_ref()
            .and_then(|shuffle| shuffle.at.clone());
        let reading = job.trace(self.traces[0]).stream.sites[self.pass.site]
            .user_frame()
            .map(Frame::place);
        let summary = format!(
            "the sampler shuffles, and all {} epochs had the same order",
            self.epochs
        );
        Draft {
            suspects: job.ranks(&self.traces),
            causes: causes::of_lines([&reading, &sampler.or(self.pass.made_at.clone())]),
            ..Draft::warning(
                summary,
                if self.pass.shuffle.is_some() {
                    &SET_EPOCH
                } else {
                    &SEED
                },
            )
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Scenario;

    #[test]
    fn only_a_shuffled_order_that_comes_again_is_a_fault() {
        const ORDER: &str = "3,0,6,1,7,2,5,4";
        let job = |shuffle: &str, second: &str| {
            Scenario::new(&[format!(
                "pass(length=8,trains,{ORDER}) {shuffle} pass(length=8,trains,{second}) finished"
            )])
        };
        job("shuffle(seed=0,epoch=0)", ORDER).finds(&PAGE);
        job("shuffle(seed=0,epoch=0)", "4,5,2,7,1,6,0,3").is_ok_without(&PAGE);
        job("", ORDER).is_ok_without(&PAGE);
    }
}
