//! A collective depends on a decision that each rank makes for itself, and that came out alike.

use crate::diagnose::{Describe, Draft, causes};
use crate::evidence::AlignedJob;
use crate::evidence::chain::latent::{self, Latent, Source, Stake};
use crate::evidence::chain::{Link, LinkKind};
use crate::syntax::{Jump, Kind};
use crate::wording::{Page, Remedy, values};

pub const PAGE: Page = Page {
    kind: "latent-divergence",
    title: "A collective depends on a decision that each rank makes for itself",
    meaning: "The run was healthy because the decision happened to come out alike. It reads a rank's \
        own data, loss, random numbers, clock, files, signals or exceptions, and its ways communicate \
        differently. This is a note. `tracediff check --latent` fails on it, and the comment \
        `# tracediff: ignore` on its line accepts it.",
    remedies: &[AGREE, DECIDE_ONCE, SEED, COUNT, SHARDS, PAD, KEEP, CATCH],
};

const AGREE: Remedy = Remedy {
    heading: "It reads a rank's own loss or data",
    help: "all-reduce the value before you test it, or have the ranks vote with \
        `dist.all_reduce(flag, op=dist.ReduceOp.MAX)`",
    example: "
         model = DDP(Net())
         optimizer = sgd(model)
         for step in range(3):
             loss = sum(model(x + rank))
             loss.backward()
             optimizer.step()
             tested = loss.detach().clone()
        +    dist.all_reduce(tested)
             if tested.abs() < 1e-9:
                 break
    ",
};

const DECIDE_ONCE: Remedy = Remedy {
    heading: "It reads a clock, a file or a signal",
    help: "decide on one rank and broadcast the answer; for a signal, which any rank may get first, \
        all-reduce the flag",
    example: "",
};

const SEED: Remedy = Remedy {
    heading: "It reads random numbers",
    help: "draw from a generator that has the same seed on every rank and serves only this decision",
    example: "",
};

const COUNT: Remedy = Remedy {
    heading: "It is a loop's length",
    help: "agree on the count first, with `dist.all_reduce(count, op=dist.ReduceOp.MAX)`, and pad the \
        ranks that have less",
    example: "",
};

const SHARDS: Remedy = Remedy {
    heading: "The shards are equal only by chance",
    help: "cut the data to a multiple of the number of ranks before you shard it, or use a \
        DistributedSampler, which pads",
    example: "",
};

const PAD: Remedy = Remedy {
    heading: "It is a tensor's size",
    help: "gather the sizes first and pad to the largest, or use `dist.all_gather_object`",
    example: "",
};

const KEEP: Remedy = Remedy {
    heading: "It keeps a module in the loss",
    help: "use the module in both cases, with a weight of zero where it is not wanted",
    example: "",
};

const CATCH: Remedy = Remedy {
    heading: "It is a caught exception",
    help: "let the exception end the job, or catch it only around work that does not communicate and \
        have the ranks vote on skipping the rest",
    example: "",
};

pub struct LatentDivergence(Latent);

pub fn check(job: &AlignedJob) -> Vec<LatentDivergence> {
    latent::find(job)
        .into_iter()
        .map(LatentDivergence)
        .collect()
}

fn source(source: &Source) -> String {
    match source {
        Source::Differs(name) => {
            return format!("`{name}`, which was seen to differ between the ranks");
        }
        Source::Batch => "the rank's own batch",
        Source::Row => "the rank's own part of an array",
        Source::Loss => "the rank's own loss",
        Source::Gradient => "gradients that have not yet been reduced",
        Source::Random | Source::Rank => "random numbers that each rank draws for itself",
        Source::Clock => "the rank's own clock",
        Source::File => "a file, which the ranks may see at different times",
        Source::Machine => "the state of the rank's own machine",
        Source::Signal => "a signal, which reaches the ranks at different times",
        Source::Exception => "an exception, which only one rank may get",
        Source::Shard => {
            "a shard, which is shorter on some ranks unless their number divides the data"
        }
    }
    .into()
}

impl Describe for LatentDivergence {
    fn describe(self, job: &AlignedJob) -> Draft {
        let Latent {
            at,
            kind,
            stake,
            origin,
            times,
            values,
        } = self.0;
        let own = stake.communication();
        let call = match own.call.map(|call| job.call(call)) {
            Some(call) if !call.site().autograd_node.is_empty() => "backward",
            Some(call) => call.op().name(),
            None => "a collective",
        };
        let place = if own.at.file == at.file {
            format!("line {}", own.at.line)
        } else {
            format!("{}:{}", own.at.file, own.at.line)
        };
        let waits = format!("the other ranks will wait in {call} at {place}");
        let (what, outcome) = match &stake {
            Stake::Skips {
                jump: Some(Jump::Break),
                ..
            } => ("whether to leave this loop".into(), waits),
            Stake::Skips {
                jump: Some(Jump::Continue),
                ..
            } => ("whether to skip the rest of this turn".into(), waits),
            Stake::Skips { jump: Some(_), .. } => ("whether to return here".into(), waits),
            Stake::Skips { .. } => ("whether to exit here".into(), waits),
            Stake::Guards(_) => (
                "whether to communicate here".into(),
                format!("only some ranks will reach {call} at {place}"),
            ),
            Stake::Repeats(_) => (
                "how often this loop runs".into(),
                format!("the ranks that go on will wait in {call} at {place}"),
            ),
            Stake::Caught { .. } => ("whether to go on after an exception".into(), waits),
            Stake::Sizes(_) => (
                format!("how large a tensor it gives to {call}"),
                "the sizes will not match".into(),
            ),
            Stake::Parameter { module, .. } => (
                format!("whether {module} is part of the loss"),
                format!("the other ranks will wait for its gradient at {place}"),
            ),
        };
        let remedy = match (&stake, &origin.source) {
            (_, Source::Shard) => &SHARDS,
            (Stake::Caught { .. }, _) => &CATCH,
            (Stake::Sizes(_), _) => &PAD,
            (Stake::Parameter { .. }, _) => &KEEP,
            (_, Source::Clock | Source::File | Source::Machine | Source::Signal) => &DECIDE_ONCE,
            (Stake::Repeats(_), _) => &COUNT,
            (_, Source::Random) if origin.at.as_ref() == Some(&at) => &SEED,
            _ => &AGREE,
        };
        let (link, so_far) = match (kind, &stake) {
            (_, Stake::Caught { .. }) => (
                LinkKind::Caught,
                "no rank has got one alone so far. When one does".into(),
            ),
            (Kind::Loop, _) | (_, Stake::Sizes(_)) => (
                LinkKind::Loop,
                "it was the same on all ranks. When it is not".into(),
            ),
            _ if times == 1 => (
                LinkKind::Branch,
                "it came out alike this time. When it does not".into(),
            ),
            _ => (
                LinkKind::Branch,
                format!("it came out alike all {times} times. When it does not"),
            ),
        };
        let from = origin
            .at
            .as_ref()
            .filter(|own| own.file == at.file && own.line != at.line);
        let depends = format!(
            "it depends on {}{}",
            source(&origin.source),
            from.map_or(String::new(), |own| format!(" (line {})", own.line))
        );
        let seen = values::each(job, &values);
        let mut links = vec![Link::new(at, link)];
        links.extend(causes::of_lines([&origin.at, &Some(own.at.clone())]));
        Draft {
            details: [depends]
                .into_iter()
                .chain(seen)
                .chain([format!("{so_far}, {outcome}")])
                .collect(),
            causes: links,
            is_chain_shown: false,
            ..Draft::note(format!("each rank decides for itself {what}"), remedy)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Scenario;

    #[test]
    fn a_note_needs_a_local_value_and_ways_that_communicate_differently() {
        let job = |source| Scenario::new(&["all_reduce 1>2 2>4 finished"; 2]).source(source);
        job("dist.all_reduce(x)\nif time.time() > end:\n    dist.barrier()\nsave()")
            .finds(&PAGE)
            .at_line(2);
        job("dist.all_reduce(x)\nif time.time() > end:\n    print(x)\nsave()").is_ok_without(&PAGE);
        job("dist.all_reduce(x)\nif x > end:\n    dist.barrier()\nsave()").is_ok_without(&PAGE);
    }
}
