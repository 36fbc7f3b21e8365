//! The job is one process, or several that never joined.

use crate::diagnose::{Describe, Draft, causes};
use crate::evidence::AlignedJob;
use crate::evidence::chain::Link;
use crate::evidence::process_count::{Asked, ProcessCount, process_count};
use crate::model::Setup;
use crate::report::Severity;
use crate::wording::phrases::{listed, plural, setting};
use crate::wording::{Page, Remedy};

pub const PAGE: Page = Page {
    kind: "not-distributed",
    title: "The job is one process",
    meaning: "An error where more ranks were asked for; a warning where it spreads over GPUs in a \
        way that keeps one busy at a time; a note where it leaves GPUs idle. One process with one \
        device is no finding.",
    remedies: &[FIX, SPLIT_MODEL, DATA_PARALLEL, NO_GROUP],
};

const FIX: Remedy = Remedy {
    heading: "",
    help: "start it with torchrun or `accelerate launch`, so that each device gets a process",
    example: "",
};

const SPLIT_MODEL: Remedy = Remedy {
    heading: "A model split over devices",
    help: "`device_map=\"auto\"` splits one model so that it fits, and does not train in \
        parallel: drop it, and start it with torchrun or `accelerate launch`, so that each device \
        gets a process; use FSDP if the model does not fit one",
    example: "",
};

const DATA_PARALLEL: Remedy = Remedy {
    heading: "DataParallel",
    help: "DataParallel drives all GPUs from one Python process: start it with torchrun or \
        `accelerate launch`, so that each device gets a process, and use DDP",
    example: "",
};

const NO_GROUP: Remedy = Remedy {
    heading: "Several processes and no group",
    help: "call `init_process_group` and wrap the model in DDP, or each process trains a model of \
        its own",
    example: r#"
        -model = Net()
        +dist.init_process_group("gloo")
        +model = DDP(Net())
         sum(model(x)).backward()
         sgd(model).step()
    "#,
};

pub enum NotDistributed<'a> {
    EachAlone,
    OneProcess(OneProcess<'a>),
}

pub struct OneProcess<'a> {
    setup: &'a Setup,
    asked: Vec<Asked<'a>>,
    /// The GPUs that hold its parameters.
    gpus: Vec<&'a str>,
    first_use: Vec<Link>,
}

pub fn check(job: &AlignedJob) -> Option<NotDistributed<'_>> {
    match process_count(job) {
        ProcessCount::EachAlone => Some(NotDistributed::EachAlone),
        ProcessCount::One(asked) => one_process(job, asked).map(NotDistributed::OneProcess),
        ProcessCount::AsAsked | ProcessCount::OtherSize(_) => None,
    }
}

fn one_process<'a>(job: &'a AlignedJob, asked: Vec<Asked<'a>>) -> Option<OneProcess<'a>> {
    let trace = job.traces.first()?;
    let log = trace.log.as_ref()?;
    let devices = log.setup.parameter_devices.iter().map(String::as_str);
    let gpus: Vec<&str> = devices
        .filter(|device| !matches!(*device, "cpu" | "meta"))
        .collect();
    let leaves_gpus_idle = log.setup.visible_gpus > Some(1) && !gpus.is_empty();
    let matters =
        log.setup.data_parallel || gpus.len() > 1 || !asked.is_empty() || leaves_gpus_idle;
    let first_use = causes::of_frame(
        log.marks
            .iter()
            .find_map(|mark| trace.stream.sites[mark.site].user_frame()),
    );
    matters.then_some(OneProcess {
        setup: &log.setup,
        asked,
        gpus,
        first_use,
    })
}

impl Describe for NotDistributed<'_> {
    fn describe(self, job: &AlignedJob) -> Draft {
        match self {
            Self::EachAlone => Draft::warning(
                format!(
                    "{} processes trained, each alone: none called init_process_group",
                    job.traces.len()
                ),
                &NO_GROUP,
            ),
            Self::OneProcess(process) => process.describe(job),
        }
    }
}

impl Describe for OneProcess<'_> {
    fn describe(self, _: &AlignedJob) -> Draft {
        let (severity, remedy, instead) = if self.setup.data_parallel {
            (
                Severity::Warning,
                &DATA_PARALLEL,
                "drives its GPUs through DataParallel".into(),
            )
        } else if self.gpus.len() > 1 {
            (
                Severity::Warning,
                &SPLIT_MODEL,
                format!(
                    "holds a model split over {}, which work in turn",
                    listed(&self.gpus, 4)
                ),
            )
        } else {
            (
                Severity::Note,
                &FIX,
                format!(
                    "trains alone on {}",
                    self.gpus.first().unwrap_or(&"the CPU")
                ),
            )
        };
        let severity = if self.asked.is_empty() {
            severity
        } else {
            Severity::Error
        };
        let asked_for = |&asked: &Asked| {
            format!(
                "{} were asked for by {}",
                plural(asked.count(), "rank"),
                setting(asked)
            )
        };
        let mut details: Vec<String> = self.asked.iter().map(asked_for).collect();
        let visible = self.setup.visible_gpus.unwrap_or(0);
        if visible > 0 {
            details.push(format!("it can see {}", plural(visible, "GPU")));
        }
        let count = self
            .asked
            .first()
            .map_or(visible.max(self.gpus.len() as u32).max(2), |asked| {
                asked.count()
            });
        details.push(format!(
            "to run one process a device: torchrun --nproc-per-node {count} {}",
            self.setup.script
        ));
        Draft {
            details,
            causes: self.first_use,
            ..Draft::new(
                severity,
                format!("the job is not distributed: one process {instead}"),
                remedy,
            )
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::report::Status;
    use crate::testing::Scenario;

    #[test]
    fn a_lone_process_is_judged_by_its_devices() {
        let alone = |setup| Scenario::new(&["step finished"]).setups(&[setup]);
        let found = alone(json!({"visible_gpus": 8, "parameter_devices": ["cuda:0", "cuda:1"]}))
            .suspects(&PAGE, &[])
            .advises(&SPLIT_MODEL);
        assert!(found.finding.details[1].ends_with("torchrun --nproc-per-node 8 train.py"));
        alone(json!({"visible_gpus": 8, "data_parallel": true}))
            .suspects(&PAGE, &[])
            .advises(&DATA_PARALLEL);
        alone(json!({"visible_gpus": 8, "parameter_devices": ["cuda:0"]}))
            .finds(&PAGE)
            .rated(Severity::Note, Status::Ok);
        alone(json!({"visible_gpus": 1, "parameter_devices": ["cuda:0"]})).is_ok_without(&PAGE);
        alone(json!({}))
            .expect_ranks(2)
            .finds(&PAGE)
            .rated(Severity::Error, Status::Faulty);
    }
}
