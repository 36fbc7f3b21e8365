//! The job has another number of ranks than was asked for.

use crate::diagnose::{Describe, Draft};
use crate::evidence::AlignedJob;
use crate::evidence::process_count::{Asked, ProcessCount, process_count};
use crate::model::Setting;
use crate::wording::phrases::{plural, setting};
use crate::wording::{Page, Remedy};

pub const PAGE: Page = Page {
    kind: "world-size-mismatch",
    title: "The job has another number of ranks than was asked for",
    meaning: "It compares `--expect-ranks`, the launcher's arguments and Accelerate's config with \
        the job that started.",
    remedies: &[FIX, TOO_FEW_GPU_IDS, DISTRIBUTION_IS_OFF],
};

const FIX: Remedy = Remedy {
    heading: "",
    help: "make the launcher's process count, times the number of nodes, equal the number that \
        you expect",
    example: "",
};

const TOO_FEW_GPU_IDS: Remedy = Remedy {
    heading: "Accelerate's gpu_ids names too few GPUs",
    help: "list one GPU for each process in `gpu_ids`, or set it to `all`; and set \
        `distributed_type: MULTI_GPU`",
    example: "",
};

const DISTRIBUTION_IS_OFF: Remedy = Remedy {
    heading: "Accelerate's distributed_type is NO",
    help: "set `distributed_type: MULTI_GPU` in the Accelerate config, or pass `--multi_gpu`",
    example: "",
};

pub struct WorldSizeMismatch<'a> {
    world_size: u32,
    asked: Vec<Asked<'a>>,
    too_few_gpus: Option<&'a Setting>,
    single_process: Option<&'a str>,
}

pub fn check(job: &AlignedJob) -> Option<WorldSizeMismatch<'_>> {
    let ProcessCount::OtherSize(asked) = process_count(job) else {
        return None;
    };
    let gpus = job.request().and_then(|request| request.gpus.as_ref());
    Some(WorldSizeMismatch {
        world_size: job.world_size?,
        too_few_gpus: gpus.filter(|gpus| gpus.count < asked[0].count()),
        single_process: job
            .request()
            .and_then(|request| request.single_process.as_deref()),
        asked,
    })
}

impl Describe for WorldSizeMismatch<'_> {
    fn describe(self, _: &AlignedJob) -> Draft {
        let summary = format!(
            "{} were asked for, but the job has {}",
            plural(self.asked[0].count(), "rank"),
            self.world_size
        );
        let mut details: Vec<String> = self
            .asked
            .iter()
            .map(|&asked| format!("asked for by {}", setting(asked)))
            .collect();
        details.extend(
            self.too_few_gpus
                .map(|gpus| format!("but {} leaves {}", gpus.text, plural(gpus.count, "GPU"))),
        );
        details.extend(
            self.single_process
                .map(|setting| format!("{setting} starts one process, whatever the count")),
        );
        let remedy = match (self.too_few_gpus, self.single_process) {
            (Some(_), _) => &TOO_FEW_GPU_IDS,
            (None, Some(_)) => &DISTRIBUTION_IS_OFF,
            (None, None) => &FIX,
        };
        Draft {
            details,
            ..Draft::error(summary, remedy)
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::Scenario;

    #[test]
    fn fewer_ranks_than_were_expected() {
        let job = Scenario::new(&["barrier finished"; 2]);
        job.clone().expect_ranks(2).is_ok_without(&PAGE);
        job.expect_ranks(4)
            .suspects(&PAGE, &[])
            .says("4 ranks were asked for, but the job has 2")
            .advises(&FIX);
    }

    #[test]
    fn the_setting_that_took_the_gpus_away_chooses_the_help() {
        let request = json!({
            "launcher": "accelerate",
            "processes": {"text": "num_processes: 4", "count": 4},
            "gpus": {"text": "gpu_ids: 0", "count": 1},
        });
        Scenario::new(&["step finished"])
            .launcher(&[json!({"fact": "launch", "request": request})])
            .suspects(&PAGE, &[])
            .advises(&TOO_FEW_GPU_IDS);
    }
}
