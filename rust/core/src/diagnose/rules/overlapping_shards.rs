//! The ranks took their shards of a dataset from different shuffles of it.

use crate::diagnose::{Describe, Draft};
use crate::evidence::AlignedJob;
use crate::evidence::chain::{Link, LinkKind};
use crate::evidence::samples::{JointPass, Tally, passes};
use crate::model::Shuffle;
use crate::wording::phrases::plural;
use crate::wording::{Page, Remedy};

pub const PAGE: Page = Page {
    kind: "overlapping-shards",
    title: "The ranks' shards of the data overlap, because they shuffled differently",
    meaning: "A DistributedSampler takes each rank's shard from one shuffle, which every rank \
        works out from the seed and the epoch. If those differ, some samples are read several \
        times and others never. This is a warning.",
    remedies: &[SEED, EPOCH],
};

const SEED: Remedy = Remedy {
    heading: "The seeds differ",
    help: "give the DistributedSampler the same seed on every rank",
    example: "
         data = list(range(30))
        -sampler = torch.utils.data.DistributedSampler(data, seed=7 + rank)
        +sampler = torch.utils.data.DistributedSampler(data, seed=7)
         list(torch.utils.data.DataLoader(data, sampler=sampler))
         dist.barrier()
    ",
};

const EPOCH: Remedy = Remedy {
    heading: "The epochs differ",
    help: "call the sampler's `set_epoch` on every rank, with the same number",
    example: "",
};

pub struct OverlappingShards {
    pass: JointPass,
    tally: Tally,
    is_by_seed: bool,
}

pub fn check(job: &AlignedJob) -> Option<OverlappingShards> {
    passes(job).into_iter().find_map(|pass| {
        let tally = pass
            .tally
            .filter(|tally| tally.repeated > 0 && tally.dropped > 0)?;
        let differs = |of: fn(&Shuffle) -> u64| {
            pass.shuffles
                .windows(2)
                .any(|pair| of(&pair[0].1) != of(&pair[1].1))
        };
        let (is_by_seed, is_by_epoch) = (differs(|own| own.seed), differs(|own| own.epoch));
        (is_by_seed || is_by_epoch).then_some(OverlappingShards {
            pass,
            tally,
            is_by_seed,
        })
    })
}

impl Describe for OverlappingShards {
    fn describe(self, _: &AlignedJob) -> Draft {
        let (what, remedy) = if self.is_by_seed {
            ("seeds", &SEED)
        } else {
            ("epochs", &EPOCH)
        };
        let made_at = self.pass.shuffles[0]
            .1
            .at
            .clone()
            .filter(|_| self.is_by_seed);
        let lines = made_at.into_iter().chain(self.pass.place);
        Draft {
            suspects: self.pass.shuffles.iter().map(|&(rank, _)| rank).collect(),
            details: vec![format!(
                "in one pass, no rank read {}",
                plural(self.tally.dropped, "sample")
            )],
            causes: lines.map(|line| Link::new(line, LinkKind::Call)).collect(),
            ..Draft::warning(
                format!("the ranks' samplers have different {what}, so their shards overlap"),
                remedy,
            )
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Scenario;

    #[test]
    fn an_overlap_is_put_down_to_what_differs() {
        let job = |other: &str| {
            Scenario::new(
                &["seed=1,epoch=1", other]
                    .map(|how| format!("pass(length=4,0,1) shuffle({how}) finished")),
            )
        };
        job("seed=2,epoch=1")
            .suspects(&PAGE, &[0, 1])
            .advises(&SEED);
        job("seed=1,epoch=2").finds(&PAGE).advises(&EPOCH);
        job("seed=1,epoch=1").is_ok_without(&PAGE);
    }
}
