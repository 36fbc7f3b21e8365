//! The one table that orders the rules and says which suppresses which. Each rule is
//! `rules/<name>.rs`.

use super::engine::When::{Always, AsNoteAfterError, MissingRanksNotNamedYet, NoErrorYet, StillOk};
use crate::diagnose::symptoms::{
    absence, cycle, disputed_group, failure, leftover, mismatch, places, unranked, unseen,
};

rule_table! {
    // How the job was started comes first, since a wrong set-up explains any hang.
    setup_rules: [
        Always => world_size_mismatch,
        Always => not_distributed,
        Always => shared_gpu,
    ],

    // Root causes first: each leaves alone the ranks that an earlier finding accounts for.
    symptoms: [
        Always => mismatch::find,
        Always => disputed_group::find,
        NoErrorYet => unranked::lost_host,
        NoErrorYet => unranked::failure,
        Always => failure::find,
        NoErrorYet => unranked::network,
        NoErrorYet => places::named_absent,
        Always => absence::device_stopped,
        Always => absence::finished,
        Always => absence::idle,
        Always => absence::stuck,
        Always => cycle::find,
        Always => unseen::waits,
        NoErrorYet => places::find,
        NoErrorYet => unseen::lost_contact,
        NoErrorYet => unranked::lost_contact,
        NoErrorYet => leftover::find,
    ],

    // Each symptom becomes one finding, by the first of these that has something to say about it.
    symptom_rules: [
        // Where the files cannot tell, nothing more may be claimed.
        unexplained_difference,
        // These two look behind a symptom, for what happened earlier.
        autograd_divergence,
        step_shift,
        op_mismatch,
        unit_mismatch,
        shape_mismatch,
        dtype_mismatch,
        root_mismatch,
        reduce_op_mismatch,
        split_mismatch,
        group_mismatch,
        host_lost,
        network_fault,
        no_backend,
        rank_raised,
        rank_exited,
        rank_killed,
        extra_collective,
        missing_collective,
        rank_stuck,
        device_stuck,
        deadlock,
        ranks_apart,
        collective_unfinished,
        rank_never_started,
        waits_for_unseen,
    ],

    // What goes wrong without a symptom, and then what the files could not show.
    job_rules: [
        Always => stall_ended,
        StillOk => job_stalled,
        StillOk => no_hang_seen,
        StillOk => job_cancelled,
        StillOk => interrupted,
        NoErrorYet => key_order,
        NoErrorYet => unawaited_result,
        NoErrorYet => layout_mismatch,
        NoErrorYet => unreduced_gradients,
        NoErrorYet => skipped_optimizer_step,
        AsNoteAfterError => not_finite,
        AsNoteAfterError => replica_drift,
        NoErrorYet => steps_skipped,
        NoErrorYet => settings_mismatch,
        NoErrorYet => unstepped_parameter,
        NoErrorYet => unsynchronised_parameter,
        NoErrorYet => buffer_drift,
        NoErrorYet => replicated_input,
        NoErrorYet => overlapping_shards,
        NoErrorYet => data_mismatch,
        NoErrorYet => repeated_shuffle,
        NoErrorYet => sample_coverage,
        NoErrorYet => straggler,
        StillOk => too_little_evidence,
        MissingRanksNotNamedYet => missing_ranks,
        StillOk => latent_divergence,
        Always => damaged_input,
        Always => partial_history,
        Always => restarted,
        Always => other_runs,
    ],

    // Only for `tracediff check --baseline`, and only for a run that passes otherwise.
    baseline_rules: [
        communication_changed,
    ],
}
