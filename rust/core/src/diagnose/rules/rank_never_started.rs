//! Ranks wait in `init_process_group` for others that never got there.

use crate::diagnose::symptoms::unseen::WaitsForUnseen;
use crate::diagnose::symptoms::{Kind, Symptom};
use crate::diagnose::{Describe, Draft};
use crate::evidence::AlignedJob;
use crate::model::Op;
use crate::wording::phrases::named;
use crate::wording::{Page, Remedy};

pub const PAGE: Page = Page {
    kind: "rank-never-started",
    title: "Ranks wait in init_process_group for others that never got there",
    meaning: "The missing ranks left no record, so they are suspects and not culprits.",
    remedies: &[FIX, WITH_NO_LAUNCHER],
};

const FIX: Remedy = Remedy {
    heading: "",
    help: "start as many processes as the world size says, or look in the missing ranks' output \
        for why they ended",
    example: "",
};

const WITH_NO_LAUNCHER: Remedy = Remedy {
    heading: "With no launcher",
    help: "WORLD_SIZE only announces processes, and starts none: use `torchrun --nproc-per-node \
        N`, or unset it to run alone",
    example: "",
};

pub struct RankNeverStarted<'a> {
    waiting: &'a WaitsForUnseen<'a>,
    world_size: u32,
    size_is_from_environment: bool,
}

pub fn check<'a>(job: &AlignedJob, symptom: &'a Symptom) -> Option<RankNeverStarted<'a>> {
    let Kind::WaitsForUnseen(waiting) = &symptom.kind else {
        return None;
    };
    let (call, world_size) = (waiting.wait.first(), job.world_size?);
    let variable = |name: &str| job.setup(call)?.number(name);
    // On one node there is nowhere else for the missing ranks to be.
    let has_one_node = variable("LOCAL_WORLD_SIZE").is_none_or(|local| local == world_size);
    let size_is_from_environment = variable("WORLD_SIZE") == Some(world_size);
    (job.call(call).op() == Op::Init && has_one_node).then_some(RankNeverStarted {
        waiting,
        world_size,
        size_is_from_environment,
    })
}

impl Describe for RankNeverStarted<'_> {
    fn describe(self, job: &AlignedJob) -> Draft {
        let world = self.world_size;
        let summary = format!(
            "the job expects {world} ranks, but {} never reached init_process_group",
            named(&self.waiting.unseen)
        );
        let setting = if self.size_is_from_environment {
            format!("WORLD_SIZE={world} in the environment")
        } else {
            format!("world_size={world} passed to init_process_group")
        };
        let mut details = vec![format!(
            "asked for by {setting}; {} started",
            job.traces.len()
        )];
        let processes = job.request().and_then(|request| request.processes.as_ref());
        details.extend(processes.map(|setting| format!("the launcher was given {}", setting.text)));
        let remedy = if job
            .request()
            .is_some_and(|request| request.launcher.is_empty())
        {
            &WITH_NO_LAUNCHER
        } else {
            &FIX
        };
        self.waiting.complete(
            job,
            Draft {
                details,
                ..Draft::error(summary, remedy)
            },
        )
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::report::{Severity, Status};
    use crate::testing::Scenario;

    const WAITING: &str = "init_process_group(pending) blocked";

    #[test]
    fn on_one_node_a_missing_rank_never_started() {
        Scenario::new(&[WAITING, WAITING, ""])
            .suspects(&PAGE, &[2])
            .rated(Severity::Error, Status::Faulty);
    }

    #[test]
    fn with_several_nodes_its_file_may_be_elsewhere() {
        let job = Scenario::new(&[WAITING, ""])
            .setups(&[json!({"environment": {"LOCAL_WORLD_SIZE": "1"}})]);
        assert_eq!(job.report().status, Status::Inconclusive);
    }
}
