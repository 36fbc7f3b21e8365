//! Expands the table. One line there declares a rule's module, lists its page and runs it.

/// A rule's module has a `PAGE` and a function `check`, which returns values that implement
/// `Describe`:
///
/// - for a job, `check(&AlignedJob)` returns an `Option` or a `Vec` of them;
/// - for a symptom, `check(&AlignedJob, &Symptom)` returns an `Option`;
/// - for a baseline, `check(&AlignedJob, baseline: &AlignedJob)` returns an `Option`.
macro_rules! rule_table {
    (
        setup_rules: [$($setup_when:ident => $setup_rule:ident,)*],
        symptoms: [$($symptom_when:ident => $symptom:path,)*],
        symptom_rules: [$($symptom_rule:ident,)*],
        job_rules: [$($job_when:ident => $job_rule:ident,)*],
        baseline_rules: [$($baseline_rule:ident,)*],
    ) => {
        use $crate::diagnose::engine::{Diagnosis, SymptomRule, finding};
        use $crate::evidence::AlignedJob;
        use $crate::report::{Finding, Report};
        use $crate::diagnose::Describe;
        use $crate::wording::Page;

        #[path = "rules"]
        mod rules {
            $(pub mod $setup_rule;)*
            $(pub mod $symptom_rule;)*
            $(pub mod $job_rule;)*
            $(pub mod $baseline_rule;)*
        }

        /// The page of every kind of finding, in the order of the rules.
        pub const PAGES: &[&Page] = &[
            $(&rules::$setup_rule::PAGE,)*
            $(&rules::$symptom_rule::PAGE,)*
            $(&rules::$job_rule::PAGE,)*
            $(&rules::$baseline_rule::PAGE,)*
        ];

        const SYMPTOM_RULES: &[SymptomRule] = &[$((
            &rules::$symptom_rule::PAGE,
            |job, symptom| Some(rules::$symptom_rule::check(job, symptom)?.describe(job)),
        ),)*];

        pub fn diagnose(job: &AlignedJob) -> Report {
            let mut diagnosis = Diagnosis::new(job);
            $(diagnosis.run($setup_when, &rules::$setup_rule::PAGE, rules::$setup_rule::check);)*
            $(diagnosis.look_for($symptom_when, $symptom, SYMPTOM_RULES);)*
            $(diagnosis.run($job_when, &rules::$job_rule::PAGE, rules::$job_rule::check);)*
            diagnosis.into_report()
        }

        pub fn against_baseline(job: &AlignedJob, baseline: &AlignedJob) -> Vec<Finding> {
            let found = [$(rules::$baseline_rule::check(job, baseline).map(|found| {
                finding(job, &rules::$baseline_rule::PAGE, found.describe(job), Vec::new())
            }),)*];
            found.into_iter().flatten().collect()
        }
    };
}
