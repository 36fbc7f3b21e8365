//! Some ranks' backward pass left out what makes the others communicate.

use crate::diagnose::shared::subject;
use crate::diagnose::symptoms::{Kind, Symptom};
use crate::diagnose::{Blame, Describe, Draft, causes};
use crate::evidence::backward::{NodeCounts, Shortfall, shortfall};
use crate::evidence::chain::{Link, LinkKind};
use crate::evidence::{AlignedJob, SharedHistory, largest_first};
use crate::model::{CallRef, Point, Purpose, Role, points, sorted};
use crate::report::{BackwardDifference, NodeCount};
use crate::wording::phrases::{in_step, listed};
use crate::wording::{Page, Remedy, calls, sides};

pub const PAGE: Page = Page {
    kind: "autograd-divergence",
    title: "Some ranks ran a different backward graph",
    meaning: "Gradients are reduced from inside the backward pass, once they are ready. On a rank \
        whose loss does not reach a parameter they never are, so that rank goes on while the \
        others wait for it.",
    remedies: &[
        LEFT_OUT_OF_LOSS,
        UNDER_DDP,
        UNDER_ACCELERATE,
        UNDER_LIGHTNING,
        UNDER_TRAINER,
        UNDER_FSDP,
        UNDER_DEEPSPEED,
        CUT_OUT_OF_GRAPH,
    ],
};

const LEFT_OUT_OF_LOSS: Remedy = Remedy {
    heading: "An output is left out of the loss",
    help: "keep the output in the loss on every rank, with a weight of 0 where it does not apply: \
        `loss + 0.0 * unused.sum()`",
    example: "
         model = DDP(Net())
         for step in range(4):
             text_loss, image_loss = model(x)
             has_images = (rank, step) != (1, 3)
        -    loss = text_loss + image_loss if has_images else text_loss
        +    loss = text_loss + image_loss * (1.0 if has_images else 0.0)
             loss.backward()
             dist.barrier()
    ",
};

const UNDER_DDP: Remedy = Remedy {
    heading: "The forward pass skips a module, under DDP",
    help: "let every rank use the same parameters, or pass `find_unused_parameters=True` to DDP",
    example: "
        -model = DDP(Net())
        +model = DDP(Net(), find_unused_parameters=True)
         for step in range(4):
             sum(model(x, images=(rank, step) != (1, 3))).backward()
             dist.barrier()
    ",
};

const UNDER_ACCELERATE: Remedy = Remedy {
    heading: "The same under Accelerate",
    help: "let every rank use the same parameters, or give the Accelerator \
        `kwargs_handlers=[DistributedDataParallelKwargs(find_unused_parameters=True)]`",
    example: "
         from accelerate import Accelerator, DistributedDataParallelKwargs
        -handlers = []
        +handlers = [DistributedDataParallelKwargs(find_unused_parameters=True)]
         accelerator = Accelerator(cpu=True, kwargs_handlers=handlers)
         model = accelerator.prepare(Net())
         for step in range(4):
             accelerator.backward(sum(model(x, images=(rank, step) != (1, 3))))
             accelerator.wait_for_everyone()
    ",
};

const UNDER_LIGHTNING: Remedy = Remedy {
    heading: "The same under Lightning",
    help: "let every rank use the same parameters, or give the Trainer \
        `strategy=\"ddp_find_unused_parameters_true\"`",
    example: r#"
         import pytorch_lightning as pl
         class Module(Net, pl.LightningModule):
             def training_step(self, batch, step):
                 return sum(self(batch, images=(rank, step) != (1, 2)))
             def configure_optimizers(self):
                 return sgd(self)
        -strategy = "ddp"
        +strategy = "ddp_find_unused_parameters_true"
         trainer = pl.Trainer(accelerator="cpu", devices=world, strategy=strategy, max_epochs=1, barebones=True)
         trainer.fit(Module(), torch.utils.data.DataLoader(torch.ones(12, 8)))
    "#,
};

const UNDER_TRAINER: Remedy = Remedy {
    heading: "The same under the Transformers Trainer",
    help: "let every rank use the same parameters, or set `ddp_find_unused_parameters=True` in \
        TrainingArguments",
    example: r#"
         from transformers import Trainer, TrainingArguments
         class Model(Net):
             def forward(self, x):
                 return {"loss": sum(super().forward(x, images=(rank, trainer.state.global_step) != (1, 2)))}
        -unused = False
        +unused = True
         args = TrainingArguments("out", use_cpu=True, max_steps=4, ddp_find_unused_parameters=unused)
         trainer = Trainer(Model(), args, train_dataset=[{"x": x[0]}] * 96)
         trainer.train()
    "#,
};

const UNDER_FSDP: Remedy = Remedy {
    heading: "Under FSDP",
    help: "run every module on every rank in every step, on a dummy or empty input if need be, \
        and add its output to the loss with a weight of 0; where the unused parameters share a \
        unit with used ones, recent FSDP2 also has `model.set_reduce_scatter_unused_params(True)`",
    example: "
         from torch.distributed.fsdp import fully_shard
         model = fully_shard(Net())
         for step in range(4):
             has_images = (rank, step) != (1, 3)
        -    text_loss, image_loss = model(x, images=has_images)
        +    text_loss, image_loss = model(x)
             (text_loss + image_loss * has_images).backward()
    ",
};

const UNDER_DEEPSPEED: Remedy = Remedy {
    heading: "Under DeepSpeed",
    help: "run every module on every rank in every step, on a dummy or empty input if need be, \
        and add its output to the loss with a weight of 0; DeepSpeed reduces whichever gradients \
        arrive, so they must be the same on all ranks",
    example: r#"
         import deepspeed
         deepspeed.ops.__compatible_ops__.clear()  # Spares this example the compiling of an op.
         model = Net()
         zero = {"stage": 2, "reduce_bucket_size": 1000}
         config = {"train_batch_size": 12, "zero_optimization": zero, "zero_allow_untested_optimizer": True}
         engine, *_ = deepspeed.initialize(model=model, optimizer=sgd(model), config=config)
         for step in range(4):
             has_images = (rank, step) != (1, 3)
        -    text_loss, image_loss = engine(x, images=has_images)
        +    text_loss, image_loss = engine(x)
             engine.backward(text_loss + image_loss * has_images)
             engine.step()
    "#,
};

const CUT_OUT_OF_GRAPH: Remedy = Remedy {
    heading: "A collective of your own is cut out of the graph",
    help: "keep the collective in every rank's graph: compute from its result even where that is \
        empty, instead of replacing or detaching it",
    example: "
         from torch.distributed.nn.functional import all_reduce
         for step in range(4):
             shared = all_reduce(torch.ones(4, requires_grad=True))
             if (rank, step) == (1, 3):
        -        shared = torch.zeros(4, requires_grad=True)
        +        shared = shared * 0
             shared.sum().backward()
             dist.barrier()
    ",
};

const MOST_SIDES_COMPARED: usize = 8;

pub struct AutogradDivergence {
    /// The call that the full backward pass made, on each rank that made it.
    full: Vec<CallRef>,
    /// Where the ranks with the shorter pass stand.
    short: Vec<Point>,
    shortfall: Shortfall,
    /// DDP, FSDP or DeepSpeed made the call, and not an autograd function of the user's.
    by_wrapper: bool,
    blame: Blame,
    causes: Vec<Link>,
}

pub fn check(
    job: &AlignedJob,
    Symptom {
        kind,
        history,
        sides,
        ..
    }: &Symptom,
) -> Option<AutogradDivergence> {
    // A pass that waited for its call would not have finished.
    if matches!(kind, Kind::Unanswered(_)) {
        return None;
    }
    let (full_side, shortfall) = side_with_more(history, sides)?;
    let full: Vec<CallRef> = sides[full_side]
        .iter()
        .filter_map(|point| point.call())
        .collect();
    let others = [&sides[..full_side], &sides[full_side + 1..]]
        .concat()
        .concat();
    let short: Vec<Point> = others
        .into_iter()
        .filter(|&point| harmful_shortfall(history, point, full[0]).is_some())
        .collect();
    let by_wrapper = job.call(full[0]).site().is_by_wrapper();
    let is_mutual = || {
        short[0]
            .call()
            .is_some_and(|call| harmful_shortfall(history, Point::Call(full[0]), call).is_some())
    };
    // A wrapper needs a gradient for every parameter, so those who lack one are wrong however many
    // they are.
    let blame = if by_wrapper && !shortfall.parameters.is_empty() && !is_mutual() {
        Blame::against(short.clone(), points(&full))
    } else {
        Blame::decide(history, &largest_first([short.clone(), points(&full)]), 0)
    };
    let causes = causes::between(history, &blame);
    Some(AutogradDivergence {
        full,
        short,
        shortfall,
        by_wrapper,
        blame,
        causes,
    })
}

/// The first side whose backward pass has something that another side's lacks.
fn side_with_more(history: &SharedHistory, sides: &[Vec<Point>]) -> Option<(usize, Shortfall)> {
    let leaders = || sides.iter().take(MOST_SIDES_COMPARED).map(|side| side[0]);
    leaders().enumerate().find_map(|(index, full)| {
        let shortfall = leaders()
            .filter(|&other| other != full)
            .find_map(|other| harmful_shortfall(history, other, full.call()?))?;
        Some((index, shortfall))
    })
}

/// With `find_unused_parameters`, unreached parameters are allowed and explain nothing.
fn harmful_shortfall(history: &SharedHistory, short: Point, full: CallRef) -> Option<Shortfall> {
    let is_allowed = history.job.setup(short)?.find_unused_parameters
        && history.job.call(full).site().is_by_wrapper();
    if is_allowed {
        None
    } else {
        shortfall(history, short, full)
    }
}

impl Describe for AutogradDivergence {
    fn describe(self, job: &AlignedJob) -> Draft {
        let step = job.step(self.full[0]).map(|_| self.shortfall.step);
        let graphs = if self.blame.is_tie {
            "different backward graphs"
        } else {
            "a different backward graph"
        };
        let summary = format!(
            "{} ran {graphs}{}",
            subject(job, &self.blame),
            in_step(step)
        );
        let why = match &self.shortfall.parameters[..] {
            _ if !self.by_wrapper => format!(
                "its graph has no path to {}",
                job.call(self.full[0]).site().autograd_node
            ),
            [] => "its graph is smaller".into(),
            parameters => format!("{} got no gradient", listed(parameters, 4)),
        };
        let instead = match self.short[0] {
            Point::Call(call) => format!("went on to {}", calls::text(job, call)),
            Point::End(trace) => sides::ending(job, trace),
        };
        let count =
            |NodeCounts { name, short, full }: &NodeCounts| format!("{name} ({short}, not {full})");
        let counts: Vec<String> = self.shortfall.nodes.iter().map(count).collect();
        let draft = Draft::error(summary, self.remedy(job))
            .blaming(job, &self.blame)
            .at(job, self.full[0]);
        // Where a loop ran unequally often, no module need be unused.
        let is_of_loop = self
            .causes
            .first()
            .is_some_and(|link| link.kind == LinkKind::Loop)
            && self.shortfall.parameters.is_empty();
        let draft = Draft {
            step,
            sides: vec![
                sides::in_call(job, &self.full),
                sides::without_location(job.ranks(&self.short), format!("never issued it: {why}")),
                sides::side(job, &self.short, instead),
            ],
            details: Vec::from_iter(
                (!counts.is_empty())
                    .then(|| format!("autograd nodes that differ: {}", listed(&counts, 4))),
            ),
            backward: Some(self.difference()),
            causes: self.causes,
            ..draft
        };
        if is_of_loop {
            draft.with_help_from_chain(job)
        } else {
            draft
        }
    }
}

impl AutogradDivergence {
    /// It follows from what made the call. For DDP, a trainer on that call's stack owns the
    /// wrapper, and has a spelling of its own for the setting.
    fn remedy(&self, job: &AlignedJob) -> &'static Remedy {
        let site = job.call(self.full[0]).site();
        match () {
            () if matches!(site.purpose, Some(Purpose::FsdpUnit { .. }))
                || site.is_within(Role::Fsdp) =>
            {
                &UNDER_FSDP
            }
            () if site.is_within(Role::ZeroReduction) => &UNDER_DEEPSPEED,
            () if !self.by_wrapper => &CUT_OUT_OF_GRAPH,
            () if !self.shortfall.forward_was_shorter => &LEFT_OUT_OF_LOSS,
            () if site.is_within(Role::TransformersTrainer) => &UNDER_TRAINER,
            () if site.is_within(Role::Lightning) => &UNDER_LIGHTNING,
            () if site.is_within(Role::Accelerate) => &UNDER_ACCELERATE,
            () => &UNDER_DDP,
        }
    }

    fn difference(&self) -> BackwardDifference {
        let Shortfall {
            parameters, nodes, ..
        } = &self.shortfall;
        let culprit_is_short = self.blame.is_tie || self.blame.odd[0] == self.short[0];
        let count = |counts: &NodeCounts| {
            let (culprit, others) = if culprit_is_short {
                (counts.short, counts.full)
            } else {
                (counts.full, counts.short)
            };
            NodeCount {
                name: counts.name.clone(),
                culprit,
                others,
            }
        };
        BackwardDifference {
            parameters_without_gradient: parameters.clone(),
            modules: sorted(
                parameters
                    .iter()
                    .filter_map(|name| Some(name.rsplit_once('.')?.0.to_owned())),
            ),
            nodes: nodes.iter().map(count).collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::Scenario;

    const SOURCE: &str = "loss = text(x)\nif has_images:\n    loss += image(x)\nloss.backward()\n";
    const FULL: &str =
        "forward forward_end(2) 2>3 3>4 backward(text,image) all_reduce(bucket=0) blocked";

    #[test]
    fn the_ranks_without_a_gradient_are_wrong_even_in_the_majority() {
        let short = "forward forward_end(2) 2>4 backward(text) backward_end barrier blocked";
        let found = Scenario::new(&[FULL, short, short])
            .source(SOURCE)
            .blames(&PAGE, &[1, 2])
            .at_line(2)
            .advises(&LEFT_OUT_OF_LOSS);
        assert_eq!(
            found.finding.backward.unwrap().parameters_without_gradient,
            ["image"]
        );
    }

    #[test]
    fn a_shorter_forward_pass_gets_the_help_of_the_library_in_use() {
        let short = "forward forward_end(1) 2>4 backward(text) backward_end finished";
        Scenario::new(&[FULL, short])
            .blames(&PAGE, &[1])
            .advises(&UNDER_DDP);
        Scenario::new(&[
            &format!("in(accelerate/accelerator.py,backward) {FULL}"),
            short,
        ])
        .blames(&PAGE, &[1])
        .advises(&UNDER_ACCELERATE);
    }

    #[test]
    fn unused_parameters_that_are_allowed_explain_nothing() {
        let job = Scenario::new(&[
            FULL,
            FULL,
            "2>4 backward(text) backward_end barrier blocked",
        ]);
        let report = job
            .setups(&vec![json!({"find_unused_parameters": true}); 3])
            .report();
        assert_eq!(report.findings[0].kind, "op-mismatch");
    }
}
